"""The engine for a pipeline: finds each task's route, and falls back safely when a microbatch leaves it."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.buffers import Snapshot, share
from oarlock.parallel.data import Replicated
from oarlock.parallel.fsdp import Sharded
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.executor import Executor
from oarlock.parallel.pipeline.intercept import NOT_CALLABLE, Interceptor
from oarlock.parallel.pipeline.loans import Loans, add_gradient
from oarlock.parallel.pipeline.route import Route
from oarlock.parallel.pipeline.split import Stages
from oarlock.parallel.pipeline.trace import trace
from oarlock.parallel.pipeline.wire import Wire
from oarlock.parallel.rehearsal import agree, rehearsal, rounding
from oarlock.parallel.streams import Streams
from oarlock.parallel.task import Task, checked_loss


class Pipeline:
    def __init__(
        self, stages: Stages, replicas: Replicated | Sharded, axes: Axes, streams: Streams, kind: str
    ) -> None:
        self._stages = stages
        self._replicas = replicas
        self._axis = axes.pipeline
        self._wire = Wire(self._axis)
        self._interceptor = Interceptor(stages, self._axis.index, streams)
        self._loans = Loans(stages, self._axis.index, self._wire)
        self._executor = Executor(kind, self._axis, self._wire, self._interceptor)
        self._own = [slot for slot, owner in stages.owner.items() if owner == self._axis.index]
        self._modules = list(stages.module.modules())
        self._routes: dict[Hashable, Route] = {}
        self._inference: tuple[Task | None, dict[Hashable, Route]] = None, {}

    def train(self, task: Task, microbatches: list[Microbatch]) -> list[Tensor]:
        with self._replicas.step():
            return self._run(self._routes, task, microbatches, train=True)

    def infer(self, task: Task, microbatches: list[Microbatch]) -> list[Any]:
        # A count of right answers would not show NaN, so routes last for one evaluation only.
        if self._inference[0] is not task:
            self._inference = task, {}
        with self._replicas.gathered() if isinstance(self._replicas, Sharded) else nullcontext():
            return self._run(self._inference[1], task, microbatches, train=False)

    def call(self, forward: Callable[[], Any]) -> NoReturn:
        raise ConfigError(NOT_CALLABLE)

    def _run(
        self, routes: dict[Hashable, Route], task: Task, microbatches: list[Microbatch], *, train: bool
    ) -> list[Any]:
        if not microbatches:
            return []
        # A lambda or a partial may be made anew for each step.
        fn = getattr(task.fn, "func", task.fn)
        code: Hashable = getattr(fn, "__code__", None) or id(type(fn))
        key = code, tuple(module.training for module in self._modules)
        if key not in routes:
            routes[key] = self._find_route(task, microbatches[0], train)
        known = routes[key]
        if (results := self._attempt(known, task, microbatches, train=train, trust=False)) is not None:
            return results
        # The data led a microbatch another way, or its result really is NaN. Each finds its own route.
        results = []
        for microbatch in microbatches:
            route = self._find_route(task, microbatch, train)
            routes[key] = routes[key].merged(route)
            if route.calls != known.calls:
                warnings.warn(
                    "the model calls different blocks for different microbatches; a step in which that "
                    "happens is repeated one microbatch at a time, which is exact but slow",
                    stacklevel=1,
                )
            alone = self._attempt(route, task, [microbatch], train=train, trust=True)
            if alone is None:
                raise ConfigError(_UNREPEATABLE)
            results += alone
        return results

    def _attempt(
        self, route: Route, task: Task, microbatches: list[Microbatch], *, train: bool, trust: bool
    ) -> list[Any] | None:
        """The results; or None on all stages, with nothing changed, if the route may not have served."""
        buffers = Snapshot(list(route.changing))
        parameters = [slot.value for slot in self._own] if train else []
        earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        with self._loans.lent(route.borrowers):
            results = self._executor.run(route, task, microbatches, train=train)
            doubtful = results is None or (not trust and _has_nan(results))
            # The last stage has the results, and has heard of every microbatch that strayed.
            failed = bool(self._axis.hand_out(torch.tensor(int(doubtful), device=self._axis.host)))
            if train and not failed:
                self._loans.repay(route.borrowers)
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if failed:
                parameter.grad = gradient
            elif gradient is not None:
                add_gradient(parameter, gradient)
        if failed:
            buffers.restore()
            return None
        for stage in range(self._axis.size):
            share([slot for slot in route.changing if route.last_writer(slot) == stage], self._axis, stage)
        return results

    def _find_route(self, task: Task, microbatch: Microbatch, train: bool) -> Route:
        """Traces the model, and proves the route by getting the same result from the stages."""
        route, expected = trace(self._stages, self._loans, self._interceptor, task, microbatch)
        if train:
            checked_loss(expected)
        with rehearsal(self._stages.module), self._loans.lent(route.borrowers):
            results = self._executor.run(route, task, [microbatch], train=False)
        dtypes = [slot.value.dtype for slot in self._stages.owner] + [torch.bfloat16] * task.setting.bf16
        tolerance = rounding(dtypes, self._axis.device)
        proven = results is not None and all(agree(expected, result, tolerance) for result in results)
        if self._axis.any([not proven])[0]:
            raise ConfigError(_UNREPEATABLE)
        return route


_UNREPEATABLE = (
    "the stages of the pipeline do not compute what the whole model does. Each stage runs loss_fn, and some "
    "run it more than once, so it must not keep state or use random generators of its own, and blocks must "
    "pass values on only by returning them; otherwise use --fsdp or --tp"
)


def _has_nan(results: list[Any]) -> bool:
    values = [
        value
        for result in results
        for value in (result.values() if isinstance(result, Mapping) else [result])
    ]
    return any(
        value != value if isinstance(value, float) else isinstance(value, Tensor) and value.isnan().any()
        for value in values
    )
