"""Runs split layers. Each keeps its own `forward`, which is shown its local weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock._torch_compat.modules import parameter_table
from oarlock.parallel.axes import Axis
from oarlock.parallel.local_view import local_views
from oarlock.parallel.slots import Slot
from oarlock.parallel.tensor import collectives
from oarlock.parallel.tensor.plan import SplitLayer

Forward = Callable[[Tensor], Tensor]


class SplitLayers:
    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.unsplit = False
        """Gathers each weight and computes what the unsplit layer would, for comparison."""
        self.observers: list[Callable[[SplitLayer, Tensor], None]] = []
        """Are shown every layer's output."""

    def run(
        self,
        split: SplitLayer,
        layer: nn.Module,
        slots: list[Slot],
        forward: Callable[..., Tensor],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if self.unsplit:
            table = parameter_table(layer)
            full = {key: each.full_tensor() for key, each in table.items() if isinstance(each, DTensor)}
            with _updated(table, full):
                output = forward(*args, **kwargs)
        else:
            x, *rest = args or [kwargs.pop(next(iter(kwargs)))]
            method = self._split_vocabulary if isinstance(layer, nn.Embedding) else self._split_input
            method = self._split_output if split.side == "output" else method
            with local_views(slots):
                output = method(split, layer, lambda x: forward(x, *rest, **kwargs), x)
        for observe in self.observers:
            observe(split, output)
        return output

    def run_summed(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        table = parameter_table(module)
        plain = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in table.items()}
        entered = {
            key: collectives.enter(each, self.axis.group) for key, each in plain.items() if each is not None
        }
        for key, each in entered.items():
            vars(each).update(vars(table[key]))
        with _updated(table, entered):
            return forward(*args, **kwargs)

    def _split_output(self, split: SplitLayer, layer: nn.Module, forward: Forward, x: Tensor) -> Tensor:
        # Conv1D shapes its output by an attribute.
        attributes = vars(layer)
        with _updated(attributes, {"nf": attributes["nf"] // self.axis.size} if "nf" in attributes else {}):
            output = forward(collectives.enter(x, self.axis.group))
        return collectives.gather(output, self.axis.group) if split.full else output

    def _split_input(self, split: SplitLayer, layer: nn.Module, forward: Forward, x: Tensor) -> Tensor:
        table, group = parameter_table(layer), self.axis.group
        if split.full:
            x = collectives.scatter(x, group)
        if (bias := table.get("bias")) is None:
            return collectives.add_up(forward(x), group)
        with _updated(table, {"bias": torch.zeros_like(bias)}):
            total = collectives.add_up(forward(x), group)
        return total.add(bias.to(total.dtype))

    def _split_vocabulary(self, split: SplitLayer, layer: nn.Module, forward: Forward, x: Tensor) -> Tensor:
        rows = split.width // self.axis.size
        first, attributes = rows * self.axis.index, vars(layer)
        # An id outside the vocabulary is nobody else's, so it fails the lookup as it should.
        elsewhere = (x // rows != self.axis.index) & (x >= 0) & (x < split.width)
        padding = attributes["padding_idx"]
        ours = padding is not None and first <= padding < first + rows
        with _updated(attributes, {"padding_idx": padding - first if ours else None}):
            found = forward((x - first).masked_fill(elsewhere, 0))
        return collectives.add_up(found.masked_fill(elsewhere.unsqueeze(-1), 0), self.axis.group)


@contextmanager
def _updated(table: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: table[key] for key in changes}
    table.update(changes)
    try:
        yield
    finally:
        table.update(before)
