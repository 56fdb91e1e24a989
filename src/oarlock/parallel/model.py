"""The model that `parallelize` returns: one interface to every layout."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor, nn

from oarlock.data import Batches, every_sample
from oarlock.data.rows import count_rows
from oarlock.parallel import norm
from oarlock.parallel.buffers import Statistics
from oarlock.parallel.microbatches import Deal, Microbatch, compare, cut
from oarlock.parallel.state import gather_state
from oarlock.parallel.task import Engine, Setting, Task, checked_loss, differentiable
from oarlock.parallel.tensor.audit import Audit
from oarlock.parallel.totals import Totals
from oarlock.world.tree import map_tensors

_TRAINING, _EVALUATION, _DIRECT = range(3)


class ParallelModel:
    """A module under the world's layout. Every rank makes the same calls, in the same order."""

    def __init__(
        self,
        setting: Setting,
        engine: Engine,
        parameters: dict[str, nn.Parameter],
        microbatches: int,
        statistics: Statistics,
        audit: Audit | None,
    ) -> None:
        self._setting = setting
        self._axes = setting.axes
        self._engine = engine
        self._parameters = parameters
        self._microbatches = microbatches
        self._statistics = statistics
        self._audit = audit
        double = any(parameter.dtype == torch.float64 for parameter in setting.module.parameters())
        self._dtype = torch.float64 if double else torch.float32
        # Then a step is the plain loop's, without the bookkeeping that a tiny model would notice.
        self._is_plain = (
            self._axes.world.size == 1 and microbatches == 1 and not (setting.bf16 or statistics.inexact)
        )
        self._steps = 0
        self._inferences = count()

    def forward_backward(
        self, loss_fn: Callable[[Any, Any], Tensor], batch: Any, *, weight: Callable[[Any], Any] | None = None
    ) -> Tensor:
        """Adds the gradients of the global batch's mean loss, and returns that loss on every rank.

        `batch` is this rank's rows. `loss_fn(module, microbatch)` returns a microbatch's mean loss, and
        `weight(microbatch)` how many terms that mean has; by default, its rows.
        """
        if self._is_plain and weight is None and count_rows(batch):
            loss = differentiable(checked_loss(loss_fn(self._setting.module, self._to_device(batch))))
            torch.autograd.backward(loss)
            return loss.detach().to(self._dtype)
        task = Task(loss_fn, self._setting)
        microbatches, deal = self._deal(batch, weight, _TRAINING)
        self._setting.streams.step += 1
        if not deal.total_weight:
            return torch.full((), math.nan, dtype=self._dtype, device=self._axes.device)
        self._steps += 1
        # Checks that would slow every step run at steps 1, 2, 4, 8 and so on.
        closely = self._steps.bit_count() == 1
        with self._setting.streams.preserved():
            if self._audit:
                self._audit.check_forward(self._engine, task, microbatches[:1])
            with self._statistics.watched(closely=closely):
                losses = self._engine.train(task, microbatches)
        if self._audit and closely:
            self._audit.check_gradients(self._parameters)
        total = torch.zeros((), dtype=self._dtype, device=self._axes.device)
        if self._axes.reports:
            for loss, microbatch in zip(losses, microbatches, strict=True):
                total.add_(loss, alpha=microbatch.weight / deal.total_weight)
        return self._axes.add_up_reports(total)

    def evaluate(self, fn: Callable[[Any, Any], Any], batches: Iterable[Any]) -> Any:
        """The sum of `fn(module, microbatch)` over the data set, on every rank.

        `fn` returns a tensor, or a dict of them, summed over its rows. It runs in evaluation mode, without
        gradients. `batches` is a `Batches`, or any iterable of this replica's own rows.
        """
        task, totals = Task(fn, self._setting), Totals()
        source = iter(every_sample(batches) if isinstance(batches, Batches) else batches)
        repeated = self._axes.data.size > 1 and not isinstance(batches, Batches)
        modes = [(part, part.training) for part in self._setting.module.modules()]
        self.eval()
        try:
            for index in count():
                microbatches, deal = self._deal(next(source, None), None, _EVALUATION, index)
                if not deal.anyone_has_rows:
                    break
                repeated = repeated and not deal.replicas_differ
                # What FSDP and a pipeline make here may be kept for training, so not in inference mode.
                with self._setting.streams.preserved(), torch.inference_mode(False), torch.no_grad():
                    if self._audit and deal.total_weight:
                        self._audit.check_forward(self._engine, task, microbatches[:1])
                    results = self._engine.infer(task, microbatches)
                for result in results if self._axes.reports else ():
                    totals.add(result)
        finally:
            for part, training in modes:
                part.training = training
        result = totals.of_world(self._axes)
        if repeated:
            warnings.warn(
                f"evaluate was given the same batches on all {self._axes.data.size} replicas, and counted "
                "each sample that many times; pass oarlock.Batches, which gives each replica its share",
                stacklevel=2,
            )
        return result

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales the gradients to a 2-norm of at most `max_norm`. Returns the whole model's norm before."""
        return norm.clip(self.parameters(), max_norm, self._axes, self._dtype)

    def full_state_dict(self) -> dict[str, Any]:
        """Copies on the CPU, under the module's own keys, on rank 0. The other ranks get an empty dict."""
        return gather_state(self._setting.module, self._axes)

    def parameters(self) -> Iterator[nn.Parameter]:
        """What this rank's optimizer should update."""
        return iter(self._parameters.values())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._parameters.items())

    def train(self, mode: bool = True) -> Self:
        self._setting.module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module, unless it is pipelined. `backward` then averages the replicas' gradients."""
        if self._setting.busy:
            # A loss function has called this model instead of the module that it was given.
            return self._setting.module(*args, **kwargs)
        streams = self._setting.streams
        seed = None
        if torch.is_grad_enabled():
            seed = streams.seed_for(_DIRECT)
            streams.step += 1
        elif self._axes.tensor.size > 1 or self._setting.module.training:
            seed = streams.seed_for(_DIRECT, next(self._inferences))

        def forward(arguments: Any) -> Any:
            with self._setting.applied(seed):
                return self._setting.module(*arguments[0], **arguments[1])

        arguments = self._to_device((args, kwargs))
        with streams.preserved() if seed is not None else nullcontext():
            if self._audit and self._axes.pipeline.size == 1:
                self._audit.check_call(self._engine, forward, arguments)
            return self._engine.call(partial(forward, arguments))

    def __getattr__(self, name: str) -> Any:
        instead = {
            "state_dict": "full_state_dict(), or oarlock.save",
            "load_state_dict": "oarlock.load, or load the weights before parallelize",
            "zero_grad": "the optimizer's zero_grad()",
        }.get(name, "the module that you gave to parallelize")
        raise AttributeError(f"ParallelModel has no attribute {name!r}; use {instead}")

    def _deal(
        self, batch: Any, weight: Callable[[Any], Any] | None, *key: int
    ) -> tuple[list[Microbatch], Deal]:
        streams = self._setting.streams
        ended = batch is None and key[0] == _EVALUATION
        parts = [] if ended else cut(batch, self._microbatches, weight)
        deal = compare(
            batch, sum(terms for _, terms in parts), self._axes, streams, closely=key[0] == _EVALUATION
        )
        microbatches = [
            Microbatch(
                self._to_device(data),
                terms,
                streams.seed_for(*key, index),
                terms * self._axes.data.size / deal.total_weight,
            )
            for index, (data, terms) in enumerate(parts)
        ]
        return microbatches, deal

    def _to_device(self, data: Any) -> Any:
        device = self._axes.device
        if device.type == "cpu":
            return data
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), data)
