"""The choices from which `test_drawn.py` puts a training script together."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import odd_models as odd
from support.habits import Habit
from torch import nn


def in_place_stem(net, x):
    x += 1
    x[:, 0] = 0
    return odd.in_turn(net, x.relu_()) + x


def collected(net, x):
    hidden = [x]
    for block in net.blocks:
        hidden.append(block(hidden[-1]))
    return torch.stack(hidden[::2]).mean(0)


class Stashing(odd.Block):
    def forward(self, x):
        self.size = self.norm(x).abs().mean(1)
        return super().forward(x)


def freeze_first_half(net):
    for part in (net.stem, *net.blocks[:2]):
        part.requires_grad_(False)


def tie_ends(net):
    net.label = nn.Linear(6, 3)
    net.label.weight = net.head.weight
    net.stem.register_forward_hook(lambda _, args, x: x + net.label(x).sum(1, keepdim=True))


BATCHES = {
    "pair": (lambda x, y: (x, y), lambda batch: batch),
    "dict": (
        lambda x, y: {"scale": torch.tensor(2.0), "name": ["row"] * len(x), "y": y, "x": x},
        lambda batch: (batch["x"] * batch["scale"], batch["y"]),
    ),
    "broadcast": (
        lambda x, y: [torch.ones(1, 4), x, y.argmax(1)],
        lambda b: (b[0] + b[1], F.one_hot(b[2], 3).float()),
    ),
    "lists": (
        lambda x, y: ([row.expand(8 + index, 4) for index, row in enumerate(x)], y),
        lambda batch: (torch.stack([rows.mean(0) for rows in batch[0]]), batch[1]),
    ),
}


def with_penalty(module, x, y):
    loss = F.mse_loss(module(x), y)
    return loss + sum(getattr(block, "size", x.new_zeros(())).mean() for block in module.blocks)


def with_own_targets(module, x, y):
    with torch.no_grad():
        target = module(x.flip(1)).argmax(1)
    return F.cross_entropy(module(x), target)


LOSSES = {
    "mean": lambda module, x, y: F.mse_loss(module(x), y),
    "penalty": with_penalty,
    "own targets": with_own_targets,
    "two views": lambda module, x, y: (module(x) - module(x * 0.5)).square().mean(),
    "masked": lambda module, x, y: (
        (module(x) - y)[y < y.amax(1, keepdim=True) + (y[:, :1] > 0)].square().mean()
    ),
    "combined": lambda module, x, y: (module(x), y),
}
CHOICES = {
    "body": {
        "in turn": odd.in_turn,
        "in-place stem": in_place_stem,
        "collected": collected,
        "residual outside": odd.residual_outside,
        "long skips": odd.long_skips,
        "backwards": odd.backwards,
        "routed": odd.routed,
    },
    "block": {"plain": odd.Block, "gated": odd.Gated, "stashing": Stashing},
    "change": {"none": lambda net: None, "frozen": freeze_first_half, "tied": odd.tie, "tied ends": tie_ends},
    "form": BATCHES,
    "objective": LOSSES,
    "loop": ["plain", "accumulating", "hooked", "through data", "unfreezing"],
}


@dataclass
class Drawn(Habit):
    body: str
    block: str
    change: str
    form: str
    objective: str
    loop: str
    rows: tuple = ()
    tolerance = 1e-4

    def build(self):
        # Which rows a block's stashed value is of would depend on the cut.
        block = "plain" if (self.body, self.block) == ("routed", "stashing") else self.block
        net = odd.Net(CHOICES["body"][self.body], CHOICES["block"][block])
        CHOICES["change"][self.change](net)
        return net

    def start(self):
        super().start()
        if self.objective == "combined":
            self.combine = lambda rows: (rows[0] @ rows[1].T).logsumexp(1).mean()
        for parameter in self.model.parameters():
            if self.loop == "hooked" and parameter.requires_grad:
                parameter.register_hook(torch.tanh)

    def batch(self, rows):
        return BATCHES[self.form][0](*odd.points(rows, self.step))

    def loss(self, module, batch):
        return LOSSES[self.objective](module, *BATCHES[self.form][1](batch))

    def count(self, batch):
        y = BATCHES[self.form][1](batch)[1]
        return (y < y.amax(1, keepdim=True) + (y[:, :1] > 0)).sum()

    def update(self, batch):
        self.weight = self.count if self.objective == "masked" else None
        if self.loop == "unfreezing":
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(self.step > 1 or "stem" not in name)
        loss = self.backward(batch)
        if self.loop == "through data":
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.data = parameter.data - 0.05 * parameter.grad
        elif self.loop == "accumulating" and self.step % 2 == 0:
            return loss
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss
