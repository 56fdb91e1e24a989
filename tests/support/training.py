"""A small training run with every kind of state that a checkpoint has to keep."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn

import oarlock


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(width, 12), nn.Linear(12, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh()))


class Net(nn.Module):
    """With tied, frozen, unused and scalar parameters, and sizes that do not divide evenly."""

    def __init__(self, width=7, depth=4, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 1)
        self.blocks[1].up.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("scale", torch.rand(width))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale) * self.gain


def loss_fn(model, rows):
    tokens = torch.stack([rows % 11, rows * 3 % 11, rows * rows % 11], 1)
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class Run:
    """An epoch is 22 samples, in 4 steps."""

    def __init__(self, seed=0, optimizer=torch.optim.AdamW, epochs=2, **net):
        torch.manual_seed(seed)
        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        self.model = oarlock.parallelize(Net(**net), tensor_plan=plan)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "lr": 0.01},
            {"params": [p for p in parameters if p.ndim <= 1], "lr": 0.02},
        ]
        self.optimizer = optimizer(groups)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6], 0.5)
        self.batches = oarlock.Batches(range(22), 6, epochs=epochs)
        self.objects = self.model, self.optimizer, self.scheduler, self.batches
        self.losses, self.seen = [], []

    def train(self, steps=None):
        for batch in islice(self.batches, steps):
            self.losses.append(self.model.forward_backward(loss_fn, batch).item())
            self.seen.append(batch.tolist())
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, path, **options):
        oarlock.save(path, *self.objects, **options)
        return self

    def load(self, path):
        assert oarlock.load(path, *self.objects)
        return self


class Holder:
    """Any object with a state."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
