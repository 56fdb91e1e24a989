"""Small models that each do something which a layout could get wrong."""

import copy

import torch
import torch.nn.functional as F
from support.parity import Case
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock

WIDTH = 6
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    """`body(net, x)` says what happens between the stem and the head."""

    def __init__(self, body=None, block=Block):
        super().__init__()
        self.body = body or in_turn
        self.stem = nn.Linear(4, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.body(self, self.stem(x)))


def in_turn(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def points(rows, _):
    return torch.randn(rows, 4), torch.randn(rows, 3)


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def case(name, body=None, block=Block, loss_fn=squared_error, change=None, **options):
    def build():
        net = Net(body, block)
        if change:
            change(net)
        return net

    return Case(name, build, loss_fn, points, **{"plan": PLAN, **options})


def residual_outside(net, x):
    for block in net.blocks:
        x = x.clone()
        x += 0.3 * block(x.tanh()).mul_(2)
    return x


def long_skips(net, x):
    a = net.blocks[0](x)
    b = net.blocks[1](a)
    return net.blocks[3](net.blocks[2](b) + a.detach()) + x * (a > 0)


def backwards(net, x):
    return net.blocks[0](net.blocks[1](net.blocks[3](x)))


def routed(net, x):
    """Each row picks a block, so ranks and microbatches call different ones."""
    choice, y = x[:, :4].argmax(1), torch.zeros_like(x)
    for index, block in enumerate(net.blocks):
        if (rows := choice == index).any():
            y[rows] = block(x[rows])
    return y


def rare_skip(net, x):
    """The first batch gives no sign that the first block's output is ever needed at the end."""
    a = net.blocks[0](x)
    y = net.blocks[3](net.blocks[2](net.blocks[1](a)))
    return y + a * net.flags if net.flags.any() else y


def with_flags(model, batch):
    model.flags = batch[2]
    return squared_error(model, batch)


def with_teacher(model, batch):
    with torch.no_grad():
        target = model(batch[0] * 2)
    return F.mse_loss(model(batch[0]), batch[1] + target)


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 5)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x):
        gates = self.router(x).softmax(1)
        y = super().forward(x)
        for index, expert in enumerate(self.experts):
            if len(rows := (gates.argmax(1) == index).nonzero()[:, 0]):
                y = y.index_add(0, rows, expert(x[rows]) * gates[rows, index, None])
        return {"y": y, "choice": gates.argmax(1), "penalty": gates.square().mean()}


def returned_penalties(net, x):
    net.penalty = 0
    for block in net.blocks:
        output = block(x)
        x, net.penalty = output["y"], net.penalty + output["penalty"] + output["choice"].float().mean()
    return x


class Stashing(Block):
    def forward(self, x):
        self.penalty = 1e-9 * x.square().mean()
        return super().forward(x)


class Sharing(Block):
    def forward(self, x, shared):
        return super().forward(x + shared.setdefault("first", self.norm(x)))


def through_a_dict(net, x):
    shared = {}
    for block in net.blocks:
        x = block(x, shared)
    return x


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(0.5))
        self.first, self.second = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x):
        return self.gate * super().forward(x) * (self.first + self.second) / 2 + self.offset


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.mix(self.gru(super().forward(x)[:, None].repeat(1, 2, 1))[0][:, -1])


def own_checkpointing(reentrant):
    def body(net, x):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return body


def idle_and_frozen(net):
    net.spare = nn.Linear(2, 2)
    net.blocks[1].spare = nn.Linear(2, 2)
    for part in (net.stem, net.blocks[0], net.blocks[2].up):
        part.requires_grad_(False)


def tie(net):
    net.blocks[3].up.weight = net.blocks[0].up.weight
    net.blocks[2].norm = net.blocks[1].norm


def compile_blocks(net):
    if torch.distributed.is_initialized():
        net.blocks[0] = torch.compile(net.blocks[0], backend="eager")
        net.blocks[3].compile(backend="eager")


def add_extras(net):
    net.temperature = nn.Parameter(torch.tensor(1.5))
    net.label = nn.Linear(3, 4)
    net.smoothing = 0.5


def reads_the_model(model, batch):
    x, y = batch
    prediction = model(x + model.label(y)) / model.temperature
    return F.mse_loss(prediction, y) + model.smoothing * model.stem.weight.square().sum()


def penalized(model, batch):
    return squared_error(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())


PLAIN = case("plain")
ODD = [
    PLAIN,
    case("residual_outside", residual_outside),
    case("long_skips", long_skips),
    case("all_outputs", lambda net, x: torch.stack([x := block(x) for block in net.blocks]).mean(0)),
    case("twice", lambda net, x: in_turn(net, in_turn(net, x))),
    case("backwards", backwards),
    case("routed", routed),
    Case(
        "rare_skip",
        lambda: Net(rare_skip),
        with_flags,
        lambda rows, step: (*points(rows, step), (torch.arange(rows)[:, None] % 6 == 0).float() * (step > 0)),
        plan=PLAN,
    ),
    case("teacher", loss_fn=with_teacher),
    case(
        "experts",
        returned_penalties,
        Experts,
        lambda model, batch: squared_error(model, batch) + model.penalty,
    ),
    case("scalars_and_buffers", block=Gated),
    case("recurrent", block=Recurrent),
    case("own_checkpointing", own_checkpointing(reentrant=False)),
    case("reentrant", own_checkpointing(reentrant=True)),
    case("idle_and_frozen", change=idle_and_frozen),
    case("tied_across_blocks", change=tie),
    case("reads_the_model", loss_fn=reads_the_model, change=add_extras),
    case(
        "stashed_penalty",
        block=Stashing,
        loss_fn=lambda m, batch: squared_error(m, batch) + m.blocks[0].penalty,
    ),
    case(
        "compiled", change=compile_blocks, plan={"blocks.[12].up": "colwise", "blocks.[12].down": "rowwise"}
    ),
    case("shared_dict", through_a_dict, Sharing),
    case("weight_penalty", loss_fn=penalized),
]


def with_reference(net):
    torch.manual_seed(0)
    module = net()
    return copy.deepcopy(module), oarlock.parallelize(module, tensor_plan=PLAN)
