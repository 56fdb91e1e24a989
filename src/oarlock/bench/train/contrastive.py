"""Two towers with a loss over the whole batch: `combine=`, beside an all-gather written by hand."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.bench.train.models import WORKLOADS, Batch
from oarlock.parallel.model import parallelize
from oarlock.world import World

_WARM_UP = 4


class _Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = WORKLOADS["gpt"].build(), WORKLOADS["gpt"].build()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return F.normalize(self.left(batch[0]).mean(1)), F.normalize(self.right(batch[1]).mean(1))

    def loss(self, rows: tuple[Tensor, Tensor]) -> Tensor:
        logits = rows[0] @ rows[1].T * self.log_scale.exp()
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def _by_hand(world: World) -> tuple[Any, Callable[[Batch], Tensor]]:
    net = _Towers().to(world.device)
    wrapped = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)

    def gathered(own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(world.size)]
        dist.all_gather(parts, own.detach())
        own.register_hook(lambda gradient: gradient * world.size)
        parts[world.rank] = own
        return torch.cat(parts)

    def step(batch: Batch) -> Tensor:
        left, right = wrapped(batch)
        torch.autograd.backward(loss := net.loss((gathered(left), gathered(right))))
        return loss.detach()

    return net.parameters(), step


def _ours(*, combines: bool) -> tuple[Any, Callable[[Batch], Tensor]]:
    model = parallelize(net := _Towers())
    if combines:
        return model.parameters(), lambda batch: model.forward_backward(
            _Towers.__call__, batch, combine=net.loss
        )
    return model.parameters(), lambda batch: model.forward_backward(
        lambda _, part: net.loss(net(part)), batch
    )


def time_contrastive(world: World, rows: int, steps: int) -> dict[str, dict[str, float]]:
    """The peer is the hand-written step for one microbatch, and a loss for each microbatch for several."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    peer = _by_hand(world) if world.config.microbatches == 1 else _ours(combines=False)
    contenders = {"peer": peer, "oarlock": _ours(combines=True)}
    optimizers = {
        name: WORKLOADS["gpt"].optimizer(parameters) for name, (parameters, _) in contenders.items()
    }
    left, right = (
        each.chunk(world.size)[world.rank].to(world.device) for each in WORKLOADS["gpt"].batch(rows)
    )
    times: dict[str, list[float]] = {name: [] for name in contenders}
    losses = {}
    for _ in range(_WARM_UP + steps):
        for name, (_, step) in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            optimizers[name].zero_grad()
            loss = step((left, right))
            optimizers[name].step()
            losses[name] = loss.item()
            times[name].append(time.perf_counter() - start)
    return {name: {"step": statistics.median(times[name][_WARM_UP:]), "loss": losses[name]} for name in times}
