"""Puts the pipeline between a model and the calls of its blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from oarlock._torch_compat.modules import in_backward, in_custom_function
from oarlock.errors import ConfigError
from oarlock.parallel.blocks import Block, wrap_forward
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.split import Stages
from oarlock.parallel.streams import Streams
from oarlock.parallel.task import Task

Visitor = Callable[[Block, Callable[[], Any]], Any]

NOT_CALLABLE = (
    "a pipelined model cannot be called directly, since no rank holds all of it; use forward_backward to "
    "train, evaluate to measure, or load full_state_dict() into a plain module"
)


class Interceptor:
    def __init__(self, stages: Stages, stage: int, streams: Streams) -> None:
        self._foreign = {block for block, runner in stages.runner.items() if runner != stage}
        self._streams = streams
        self._visit: Visitor | None = None
        self._inside = False
        for block in stages.blocks:
            wrap_forward(block.module, partial(self._call, block))

    def run(self, task: Task, microbatch: Microbatch, visit: Visitor) -> Any:
        """Runs the task, in which `visit(block, run)` stands for each call of a block."""
        self._visit = visit
        try:
            return task(microbatch)
        finally:
            self._visit = None

    def _call(self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        if self._visit is None and not in_backward():
            raise ConfigError(NOT_CALLABLE)
        if in_custom_function() or (self._visit is None and block in self._foreign):
            raise ConfigError(
                f"the model's own checkpointing around {block.name!r} is reentrant or spans stages; turn it "
                "off, and set parallel.activation_checkpointing = true"
            )
        run, seed = partial(forward, *args, **kwargs), torch.initial_seed()
        self._inside = True
        try:
            return self._visit(block, run) if self._visit else run()
        finally:
            self._inside = False
            # What comes next draws the same numbers, whether the block ran, was skipped or was recomputed.
            self._streams.reseed(hash((seed,)))
