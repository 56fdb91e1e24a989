"""Puts the pipeline between a model and the calls of its blocks."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from oarlock._torch_compat.modules import in_backward
from oarlock.errors import ConfigError
from oarlock.parallel.blocks import Block, wrap_forward
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.task import Task

Visitor = Callable[[Block, Callable[[], Any]], Any]

NOT_CALLABLE = (
    "a pipelined model cannot be called directly, since no rank holds all of it; use forward_backward to "
    "train, evaluate to measure, or load full_state_dict() into a plain module"
)


class Interceptor:
    def __init__(self, blocks: list[Block]) -> None:
        self._visit: Visitor | None = None
        self._inside = False
        for block in blocks:
            wrap_forward(block.module, partial(self._call, block))

    def run(self, task: Task, microbatch: Microbatch, visit: Visitor) -> Any:
        """Runs the task, in which `visit(block, run)` stands for each call of a block."""
        calls = count()

        def visit_and_reseed(block: Block, run: Callable[[], Any]) -> Any:
            output = visit(block, run)
            # What comes next draws the same numbers whether the block ran here or was skipped.
            task.setting.streams.reseed(hash((microbatch.seed, next(calls))))
            return output

        self._visit = visit_and_reseed
        try:
            return task(microbatch)
        finally:
            self._visit = None

    def _call(self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside or (self._visit is None and in_backward()):
            return forward(*args, **kwargs)
        if self._visit is None:
            raise ConfigError(NOT_CALLABLE)
        self._inside = True
        try:
            return self._visit(block, partial(forward, *args, **kwargs))
        finally:
            self._inside = False
