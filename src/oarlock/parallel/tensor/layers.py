"""Splits layers. Each keeps its own `forward`, which is shown its local weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from oarlock._torch_compat.modules import parameter_table
from oarlock.parallel.blocks import wrap_forward
from oarlock.parallel.slots import Slot
from oarlock.parallel.tensor import exchanges
from oarlock.parallel.tensor.plan import Cut, Plan


class SplitLayers:
    """The forward passes of the layers in a plan."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._group = mesh.get_group()
        self.as_one_process = False
        """Gathers each weight and computes what the unsplit layer would, for comparison."""
        self.observe: Callable[[str, Tensor], None] | None = None
        """Is shown every output that is whole."""

    def run(self, cut: Cut, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        table = parameter_table(cut.layer)
        own = {key: table[key] for key in ("weight", "bias") if isinstance(table.get(key), DTensor)}
        if self.as_one_process:
            with _updated(table, {key: value.full_tensor() for key, value in own.items()}):
                output = forward(*args, **kwargs)
        else:
            x, *rest = args or [kwargs.pop(next(iter(kwargs)))]
            with _updated(table, {key: value.to_local() for key, value in own.items()}):
                split = self._split_output if cut.side == "output" else self._split_input
                if cut.side == "input" and isinstance(cut.layer, nn.Embedding):
                    split = self._split_vocabulary
                output = split(cut, lambda x: forward(x, *rest, **kwargs), x)
        if self.observe and (cut.whole or cut.side == "input"):
            self.observe(cut.name, output)
        return output

    def run_summed(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        table = parameter_table(module)
        plain = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in table.items()}
        entered = {key: exchanges.enter(each, self._group) for key, each in plain.items() if each is not None}
        with _updated(table, entered):
            return forward(*args, **kwargs)

    def _split_output(self, cut: Cut, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        # Conv1D shapes its output by an attribute.
        attributes = vars(cut.layer)
        with _updated(
            attributes, {"nf": attributes["nf"] // self._group.size()} if "nf" in attributes else {}
        ):
            output = forward(exchanges.enter(x, self._group))
        return exchanges.gather(output, self._group) if cut.whole else output

    def _split_input(self, cut: Cut, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        table = parameter_table(cut.layer)
        if cut.whole:
            x = exchanges.scatter(x, self._group)
        if (bias := table.get("bias")) is None:
            return exchanges.add_up(forward(x), self._group)
        with _updated(table, {"bias": torch.zeros_like(bias)}):
            total = exchanges.add_up(forward(x), self._group)
        return total.add(bias.to(total.dtype))

    def _split_vocabulary(self, cut: Cut, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        rows = len(parameter_table(cut.layer)["weight"])
        first, attributes = rows * self._group.rank(), vars(cut.layer)
        # An id outside the whole vocabulary is nobody else's, so it fails the lookup as it should.
        elsewhere = (x // rows != self._group.rank()) & (x >= 0) & (x < rows * self._group.size())
        padding = attributes["padding_idx"]
        ours = padding is not None and first <= padding < first + rows
        with _updated(attributes, {"padding_idx": padding - first if ours else None}):
            found = forward((x - first).masked_fill(elsewhere, 0))
        return exchanges.add_up(found.masked_fill(elsewhere.unsqueeze(-1), 0), self._group)


def shard_layers(plan: Plan, weights: list[Slot], mesh: DeviceMesh) -> SplitLayers:
    layers = SplitLayers(mesh)
    axes = {}
    for cut in plan.cuts:
        axes[id(cut.layer.weight)] = cut.axis
        if cut.side == "output" and getattr(cut.layer, "bias", None) is not None:
            axes[id(cut.layer.bias)] = 0
        wrap_forward(cut.layer, partial(layers.run, cut))
    for part in dict.fromkeys(part for module in plan.summed for part in module.modules()):
        wrap_forward(part, partial(layers.run_summed, part))
    for slot, axis in [(slot, axes.get(id(slot.value))) for slot in weights]:
        part_held = slot.value.detach()
        if axis is not None:
            part_held = part_held.chunk(mesh.size(), axis)[mesh.get_local_rank()]
            part_held = part_held.clone(memory_format=torch.contiguous_format)
        distributed = DTensor.from_local(
            part_held.contiguous(), mesh, [Replicate() if axis is None else Shard(axis)]
        )
        slot.value = nn.Parameter(distributed, slot.value.requires_grad)
    return layers


@contextmanager
def _updated(table: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: table[key] for key in changes}
    table.update(changes)
    try:
        yield
    finally:
        table.update(before)
