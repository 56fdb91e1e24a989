"""Ordinary training code gets one process's result."""

import random

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import real_models
from support.habits import LAYOUTS, Habit, assert_all_exact, labelled, token_loss
from support.odd_models import Block, Net, in_turn, squared_error
from support.parity import layout
from torch import nn

import oarlock


class Sequences(Habit):
    """Inputs of different sizes, with a list of labels for each."""

    def batch(self, rows):
        labels = [[0, 2][: 1 + index % 2] for index in range(rows)]
        return {
            "x": [torch.randn(9 + index, 4) for index in range(rows)],
            "labels": labels,
            "id": torch.arange(rows),
        }

    def loss(self, module, batch):
        scores = module(torch.stack([x.mean(0) for x in batch["x"]])).log_softmax(1)
        return sum(-row[labels].mean() for row, labels in zip(scores, batch["labels"], strict=True)) / len(
            scores
        )


class Padded(Habit):
    def batch(self, rows):
        return labelled(rows)

    def loss(self, module, batch):
        return token_loss(module, batch)

    def weight(self, batch):
        return (batch[1] != -100).sum()


class ClampingHooks(Habit):
    """A hook that is not linear tells the global gradient from its parts."""

    def build(self):
        net = Net()
        net.stem.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return net

    def start(self):
        super().start()
        for name, parameter in self.model.named_parameters():
            if "up.weight" in name:
                parameter.register_hook(
                    lambda gradient: gradient * torch.ones(10, 6).tril() / gradient.norm()
                )


class OptimizerInBackward(Habit):
    def start(self):
        def step(parameter):
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None

        for parameter in self.model.parameters():
            parameter.register_post_accumulate_grad_hook(step)

    def update(self, batch):
        return self.backward(batch)


class Sharpness(Habit):
    """SAM: steps uphill through `.data`, and puts the old tensors back."""

    def update(self, batch):
        self.backward(batch)
        plain = self.model is self.net
        norm = (
            nn.utils.get_total_norm([p.grad for p in self.net.parameters()])
            if plain
            else self.model.grad_norm()
        )
        old = [parameter.data for parameter in self.model.parameters()]
        for parameter in self.model.parameters():
            parameter.data = parameter.data + 0.1 * parameter.grad / norm
        self.optimizer.zero_grad()
        loss = self.backward(batch)
        for parameter, data in zip(self.model.parameters(), old, strict=True):
            parameter.data = data
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class Resets(Habit):
    def update(self, batch):
        if self.step == 2:
            for layer in (self.net.blocks[0].up, self.net.blocks[3].down, self.net.head):
                layer.reset_parameters()
        return super().update(batch)


class Slices(Habit):
    """Writes to rows, which are on one rank or another, of weights and of gradients."""

    def update(self, batch):
        loss = self.backward(batch)
        for name, parameter in self.model.named_parameters():
            if "up.weight" in name:
                parameter.grad[:1] = 0
                parameter.grad[4:7] *= 2
                parameter.data[3].zero_()
                parameter.data.chunk(5)[4][1, :2].fill_(0.5)
                parameter.data[torch.tensor([0, 8]), 1] = torch.tensor([0.1, 0.2])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class LoadsFullWeights(Habit):
    def update(self, batch):
        if self.step == 1:
            self.net.load_state_dict(Net().state_dict())
        return super().update(batch)


class Attributes(Habit):
    def build(self):
        class Scaled(Block):
            def forward(self, x):
                return super().forward(x) / self.up.weight.width / self.norm.bias.width

        net = Net(block=Scaled)
        for parameter in net.parameters():
            parameter.width = 1.1
        return net


class Switches(Habit):
    """Freezes a part and changes the mode inside the loss, and undoes both by hand."""

    def build(self):
        return Net(lambda net, x: in_turn(net, x) * (2 if net.training else 1))

    def loss(self, module, batch):
        module.eval().requires_grad_(False)
        target = module(batch[0] / 2)
        module.train().requires_grad_(True)
        return F.mse_loss(module(batch[0]), batch[1] + target)


class MixedDtypes(Habit):
    def build(self):
        class Spectral(Block):
            def __init__(self):
                super().__init__()
                self.norm.double()
                self.filter = nn.Parameter(torch.randn(6, dtype=torch.cfloat))

            def forward(self, x):
                x = torch.fft.ifft(torch.fft.fft(x) * self.filter).real
                return x + self.down(self.up(self.norm(x.double()).float()))

        return Net(block=Spectral)


class LateUses(Habit):
    """Only later steps read an early output and an early weight, in ways that would swallow a NaN."""

    def build(self):
        def body(net, x):
            net.hidden = [x := block(x) for block in net.blocks]
            return x

        return Net(body)

    def loss(self, module, batch):
        out = module(batch[0])
        loss = F.mse_loss(out, batch[1])
        if self.step > 1:
            loss = loss + F.cross_entropy(out, module.hidden[0][:, :3].argmax(1))
        if self.step > 2:
            loss = loss + torch.where(module.stem.bias[:3] > 0, out, 0).mean()
        return loss


class SideChannels(Habit):
    """Hooks, a list that blocks add to and take from, and a global of the script's."""

    def build(self):
        terms = self.terms = []

        class Skipping(Block):
            def forward(self, x, skips):
                x = super().forward(x)
                terms.append(self.norm(x).square().mean())
                if self.goes_down:
                    skips.append(x)
                    return x
                return x + skips.pop()

        def body(net, x):
            skips = []
            for index, block in enumerate(net.blocks):
                block.goes_down = index % 2 == 0 if self.step % 2 else index < 2
                x = block(x, skips)
            return x

        net = Net(body, Skipping)
        net.blocks[0].down.register_forward_hook(lambda _, args, out: terms.append(out.abs().mean()))
        return net

    def loss(self, module, batch):
        self.terms.clear()
        return squared_error(module, batch) + 0.1 * sum(self.terms)


class Overflow(Habit):
    """The second step overflows in the first block alone."""

    def start(self):
        super().start()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for name, parameter in self.model.named_parameters():
            if name == "blocks.0.up.bias":
                parameter.register_hook(lambda gradient: gradient / (self.step != 1))

    def update(self, batch):
        scale = self.scaler.get_scale()
        loss = self.backward(batch, lambda module, part: self.scaler.scale(self.loss(module, part)))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss / scale


class CountsOverAllRanks(Habit):
    """A collective of the script's own, in steps that leave a replica without rows too."""

    def start(self):
        super().start()
        self.counts = self.world and self.world.config.microbatches == 1

    def loss(self, module, batch):
        rows = torch.tensor(float(len(batch[0])))
        if self.counts:
            dist.all_reduce(rows, group=self.world.mesh.get_group("data"))
            assert rows == self.rows[self.step]
        return squared_error(module, batch)


class Dpo(Habit):
    """LoRA, with the adapter switched off inside the loss for the reference."""

    plan, rows = None, (4, 3, 1)

    def build(self):
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
        return peft.get_peft_model(real_models.llama(initializer_range=0.1), lora)

    def batch(self, rows):
        return torch.randint(50, (rows, 2, 5))

    def loss(self, module, pairs):
        def margin():
            ids = pairs.flatten(0, 1)
            scores = (
                module(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))
            )
            return scores[::2] - scores[1::2]

        with torch.no_grad(), module.disable_adapter():
            reference = margin()
        return -F.logsigmoid(0.1 * (margin() - reference)).mean()


EXACT = [
    Sequences,
    Padded,
    ClampingHooks,
    OptimizerInBackward,
    Sharpness,
    Resets,
    Slices,
    LoadsFullWeights,
    Attributes,
    Switches,
    MixedDtypes,
    LateUses,
    SideChannels,
    Overflow,
    CountsOverAllRanks,
    Dpo,
]
QUICK = ("ddp", "fsdp", "tensor", "pipeline")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.heavy) for name in LAYOUTS]
)
def test_habits_are_exact(name):
    # A block that is run again cannot take from its caller's list again.
    recomputes = LAYOUTS[name][1].get("activation_checkpointing")
    assert_all_exact(name, [habit() for habit in EXACT if not (recomputes and habit is SideChannels)])


@pytest.mark.ranks(2)
def test_models_and_replicas_draw_independently(world):
    torch.manual_seed(0), np.random.seed(0)
    models, seen = [oarlock.parallelize(nn.Linear(2, 2)) for _ in range(2)], []

    def loss_fn(module, x):
        seen.extend([torch.rand(()).item(), np.random.rand(), random.random()])
        return module(x).mean()

    for model in models * 2:
        model.forward_backward(loss_fn, torch.ones(2, 2))
    everyones = [None, None]
    dist.all_gather_object(everyones, seen)
    assert len({*everyones[0], *everyones[1]}) == 2 * 4 * 3


@pytest.mark.ranks(2, config=layout(tp=2))
def test_dropout_differs_between_split_features_and_agrees_on_full_ones(world):
    masks = {}

    class Noisy(Block):
        def forward(self, x):
            masks["split"] = F.dropout(torch.ones_like(inner := self.up(x)))
            masks["full"] = F.dropout(torch.ones_like(x))
            return self.down(inner * masks["split"]) + x * masks["full"]

    oarlock.parallelize(Net(block=Noisy), tensor_plan=Habit.plan).forward_backward(
        squared_error, (torch.ones(99, 4), torch.ones(99, 3))
    )
    everyones = [None, None]
    dist.all_gather_object(everyones, masks)
    first, second = everyones
    assert torch.equal(first["full"], second["full"])
    assert 0.4 < (first["split"] == second["split"]).float().mean() < 0.6


def calls_seen(world):
    torch.manual_seed(0)
    net, seen, hooked = real_models.llama(), [], []
    net.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, args, out: hooked.append(len(out)))
    model = oarlock.parallelize(net)

    def loss_fn(module, ids):
        loss = module(input_ids=ids, labels=ids, use_cache=False).loss
        seen.append(len(ids))
        return loss

    ids = torch.randint(50, (12, 5))
    model.forward_backward(loss_fn, ids)
    model.evaluate(loss_fn, oarlock.Batches(ids, 4))
    return sum(seen), sum(hooked)


def test_the_checks_show_the_script_no_row_twice():
    assert oarlock.spawn(calls_seen, 2, config=layout(tp=2), timeout=120) == [(24, 24)] * 2
    assert oarlock.spawn(calls_seen, 2, config=layout(pp=2, microbatches=3), timeout=120) == [
        (0, 24),
        (24, 0),
    ]
