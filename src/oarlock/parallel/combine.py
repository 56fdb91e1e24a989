"""Rows that a function returned for microbatches, joined into those of the global batch on every rank."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.results import describe
from oarlock.world import tree


@dataclass
class _Layout:
    """What a microbatch's result is, but for its rows."""

    structure: Any
    forms: list[tuple[tuple[int, ...], torch.dtype]]

    @classmethod
    def of(cls, result: Any, rows: int) -> "_Layout":
        leaves = tree.leaves(result)
        for leaf in leaves or [result]:
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,):
                raise ConfigError(
                    f"with combine=, loss_fn returned {describe(leaf)} for a microbatch of {rows} samples; "
                    "it must return tensors with a row for each sample. combine can read the module's own "
                    "parameters, such as a temperature, from the module"
                )
        return cls(
            tree.map_tensors(lambda _: 0, result), [(tuple(each.shape[1:]), each.dtype) for each in leaves]
        )


class GlobalRows:
    def __init__(self, axes: Axes, differentiable: list[bool]) -> None:
        self.differentiable = differentiable
        """For each tensor, whether any pass with gradients has given it one."""
        self._axes = axes
        self._own: dict[int, list[Tensor]] = {}
        self._layouts: list[_Layout] = []
        self._problem: str | None = None
        self._structure: Any = None
        self._start = 0
        self.tensors: list[Tensor] = []
        """The rows of the global batch, outside autograd."""

    def add(self, index: int, result: Any, rows: int, *, keep_graph: bool) -> None:
        try:
            layout = _Layout.of(result, rows)
        except ConfigError as error:
            self._problem = str(error)
            return
        self._own[index] = [each if keep_graph else each.detach() for each in tree.tensors(result)]
        self._note([each.requires_grad for each in tree.tensors(result)])
        if layout not in self._layouts:
            self._layouts.append(layout)

    def gather(self) -> str | None:
        """Returns the problem that any rank has found, on all of them."""
        axes = self._axes
        count = sum(len(tensors[0]) for tensors in self._own.values())
        everyones = axes.world.gather((self._problem, self._layouts, count, self.differentiable))
        for *_, flags in everyones:
            self._note(flags)
        reports = [report[:3] for report in everyones]
        layouts = [layout for _, found, _ in reports for layout in found]
        if problem := next((problem for problem, _, _ in reports if problem), None):
            return str(problem)
        if other := next((layout for layout in layouts if layout != layouts[0]), None):
            return (
                f"with combine=, loss_fn returned rows of {layouts[0].forms} for one microbatch and of "
                f"{other.forms} for another; pad or pool them to one shape"
            )
        counts = [count for _, _, count in reports[axes.replica_size - 1 :: axes.replica_size]]
        self._structure, self._start = layouts[0].structure, sum(counts[: axes.data.index])
        for position, (shape, dtype) in enumerate(layouts[0].forms):
            joined = torch.zeros((sum(counts), *shape), dtype=dtype, device=axes.device)
            for index, tensors in self._own.items():
                joined[self.rows_of(index)] = tensors[position].detach()
            if axes.is_last_stage and axes.data.size > 1 and joined.numel():
                # Each byte is zero on all replicas but one, so their sum is exact for any dtype.
                dist.all_reduce(joined.view(-1).view(torch.uint8), group=axes.data.group)
            axes.pipeline.broadcast(joined, axes.pipeline.size - 1)
            self.tensors.append(joined)
        return None

    def rows_of(self, index: int) -> slice:
        start = self._start + sum(len(tensors[0]) for other, tensors in self._own.items() if other < index)
        return slice(start, start + len(self._own[index][0]))

    def structured(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return tree.map_leaves(lambda _: next(remaining), self._structure)

    def with_own_graph(self) -> Any:
        """The rows, of which this replica's one microbatch still leads back to the model."""
        if not self._own:
            return self.structured([leaf.clone() for leaf in self.leaves()])
        rows, joined = self.rows_of(0), []
        for full, own in zip(self.leaves(), self._own[0], strict=True):
            if own.requires_grad:
                own = own.view_as(own)
                # Only this replica has these rows' gradients, and the replicas' will be averaged.
                own.register_hook(lambda gradient: gradient * self._axes.data.size)
            joined.append(torch.cat([full[: rows.start], own.to(full.device), full[rows.stop :]]))
        return self.structured(joined)

    def leaves(self) -> list[Tensor]:
        return [
            each.detach().requires_grad_(flag and (each.is_floating_point() or each.is_complex()))
            for each, flag in zip(self.tensors, self.differentiable, strict=False)
        ]

    def _note(self, flags: list[bool]) -> None:
        self.differentiable[:] = map(any, zip_longest(self.differentiable, flags))
