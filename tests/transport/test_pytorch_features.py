"""What runs on Gloo runs on shared memory, with the same result."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from oarlock.transport import transport_of


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def train(model, steps=3, optimizer=None, rank=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(dist.get_rank() if rank is None else rank)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8, generator=generator)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p.detach() for p in model.parameters()]


def ddp(group, **options):
    return DistributedDataParallel(network(), process_group=group, **options)


def with_hook(group, state, hook):
    model = ddp(group)
    model.register_comm_hook(state, hook)
    return train(model, steps=4)


def joined(group):
    model = ddp(group)
    with Join([model]):
        weights = train(model, steps=2 + 2 * dist.get_rank())
    return weights


def reentrant(group, index):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                recomputed = layer is self[index]
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=True) if recomputed else layer(x)
            return x

    model = Checkpointed(*network())
    return train(DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-5))


def zero(group):
    model = ddp(group)
    return train(
        model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1)
    )


def tensor_parallel(group):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(network(), DeviceMesh.from_group(group, "cpu"), plan), rank=0)


def redistributed(group):
    tensor = distribute_tensor(torch.arange(15.0).view(5, 3), DeviceMesh.from_group(group, "cpu"), [Shard(0)])
    return tensor.redistribute(placements=[Shard(1)]).redistribute(placements=[Replicate()]).to_local()


def functionals(group):
    ours = torch.arange(4.0) + dist.get_rank()
    pending = functional.all_reduce(ours, "sum", group)
    dist.all_reduce(pending, group=group)
    results = [
        pending,
        functional.broadcast(ours, 1, group),
        functional.all_to_all_single(ours, None, None, group),
        *functional.all_reduce_coalesced([ours, ours * 2], "max", group),
    ]
    return [result + 0 for result in results]


def compiled(group):
    @torch.compile(backend="aot_eager")
    def with_a_graph_break(x):
        x = x * 2
        dist.all_reduce(x, group=group, async_op=True).wait()
        return x + 1

    @torch.compile(backend="aot_eager", fullgraph=True)
    def traced(x):
        x = x * 2
        dist.all_reduce(x, group=group)
        return x + 1

    ours = torch.ones(3) + dist.get_rank()
    return [with_a_graph_break(ours), traced(ours), *train(torch.compile(ddp(group), backend="aot_eager"))]


def pipelined(group):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    part = network()[:2] if rank == 0 else network()[2:]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    data = torch.arange(64.0).view(8, 8) / 64
    schedule.step(data) if rank == 0 else schedule.step(target=data)
    return [parameter.grad for parameter in part.parameters()]


def sparse(group):
    tensor = torch.eye(3)[dist.get_rank()].to_sparse()
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    return tensor.to_dense()


def power_sgd(group):
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0)
    return with_hook(group, state, powerSGD_hook.powerSGD_hook)


FEATURES = {
    "ddp": lambda group: train(ddp(group, bucket_cap_mb=1e-5, gradient_as_bucket_view=True)),
    "ddp with unused parameters": lambda group: train(ddp(group, find_unused_parameters=True)),
    "ddp with a static graph": lambda group: train(ddp(group, static_graph=True)),
    "ddp that ends in a nested backward": lambda group: reentrant(group, 0),
    "ddp that begins in a nested backward": lambda group: reentrant(group, 2),
    "fp16 hook": lambda group: with_hook(group, group, default_hooks.fp16_compress_hook),
    "fsdp": lambda group: train(fully_shard(network(), mesh=DeviceMesh.from_group(group, "cpu"))),
    **{
        feature.__name__: feature
        for feature in (power_sgd, joined, zero, tensor_parallel, redistributed, functionals)
    },
    **{feature.__name__: feature for feature in (compiled, pipelined, sparse)},
}


@pytest.mark.ranks(2, timeout=120)
def test_features_match_gloo(world):
    ours = dist.new_group()
    os.environ["OARLOCK_COLLECTIVES"] = "gloo"
    gloo = dist.new_group()
    assert (transport_of(ours), transport_of(gloo), dist.get_backend(ours)) == ("shm", "gloo", "gloo")
    for name, feature in FEATURES.items():
        torch.testing.assert_close(
            feature(ours), feature(gloo), msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.ranks(2)
def test_distributed_checkpoint_saves_from_a_thread(world, tmp_path):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    values = torch.arange(12.0).view(4, 3)
    dcp.async_save({"x": distribute_tensor(values, mesh, [Shard(0)])}, checkpoint_id=tmp_path).result()
    state = {"x": distribute_tensor(values * 0, mesh, [Shard(1)])}
    dcp.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["x"].full_tensor(), values)


@pytest.mark.ranks(2)
def test_calls_show_in_the_profiler(world):
    tensor = torch.ones(3)
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
        (dist.send if world.rank == 0 else dist.recv)(tensor, 1 - world.rank)
    events = {event.name: event for event in profile.events()}
    assert {"oarlock:all_reduce", "oarlock:broadcast"} <= set(events)
    message = events["gloo:send" if world.rank == 0 else "gloo:recv"]
    assert (message.is_async, message.input_shapes) == (True, [[3]])


@pytest.mark.ranks(2)
def test_fake_tensors_wait_for_nobody(world):
    if world.rank == 0:
        with torch._subclasses.FakeTensorMode():
            dist.all_reduce(torch.ones(3))
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor == 2


@pytest.mark.ranks(2)
def test_a_hook_whose_callbacks_start_collectives_keeps_their_order(world):
    torch.manual_seed(0)
    model = DistributedDataParallel(
        nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))), bucket_cap_mb=1e-5
    )
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    model.register_forward_hook(lambda *_: time.sleep(0.02 * world.rank))
    weights = torch.stack(train(model, steps=5))
    first = weights.clone()
    dist.broadcast(first, 0)
    assert torch.equal(weights, first)
