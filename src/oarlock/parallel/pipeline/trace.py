"""Finds a microbatch's route, by running the whole model once on every stage.

Each block's parameters are lent to all for the length of its call, so no stage ever holds the whole model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pickle import PicklingError
from typing import Any

from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.parallel.blocks import Block
from oarlock.parallel.buffers import Snapshot
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.flow import Flow, Sources
from oarlock.parallel.pipeline.intercept import Interceptor
from oarlock.parallel.pipeline.loans import Loans
from oarlock.parallel.pipeline.route import Interior, Output, Route, plan_route
from oarlock.parallel.pipeline.split import Stages, stand_in
from oarlock.parallel.rehearsal import rehearsal
from oarlock.parallel.slots import Slot, buffer_slots, swapped
from oarlock.parallel.task import Task
from oarlock.world.tree import flatten, map_tensors, unflatten


@dataclass(frozen=True)
class _Absent:
    slot: Slot


def trace(
    stages: Stages, loans: Loans, interceptor: Interceptor, task: Task, microbatch: Microbatch
) -> tuple[Route, Any]:
    """The route, and what the task returns for the whole model. All stages learn the same."""
    resident = set(stages.outer)
    while True:
        with rehearsal(stages.module):
            buffers = Snapshot(buffer_slots(stages.module))
            tracer = _Tracer(stages, loans, resident)
            result = tracer.run(interceptor, task, microbatch)
            changing = buffers.changed()
        # A block's parameter was read outside the block, so the pass must be repeated with it at hand.
        absent = {source.slot for reads in tracer.reads for source in reads if isinstance(source, _Absent)}
        if not absent:
            return plan_route(stages, tracer.calls, tracer.reads, changing), result
        resident |= absent


class _Tracer:
    def __init__(self, stages: Stages, loans: Loans, resident: set[Slot]) -> None:
        self.calls: list[Block] = []
        self.reads: list[Sources] = []
        self._stages = stages
        self._loans = loans
        self._resident = resident
        self._held = {slot: slot.value for slot in stages.owner}
        self._flow = Flow()

    def run(self, interceptor: Interceptor, task: Task, microbatch: Microbatch) -> Any:
        values = [(slot, self._fetch(slot)) for slot in self._held if slot in self._resident]
        for slot, parameter in self._held.items():
            if slot not in self._resident:
                # On its owner too, so that all stages take the same path.
                values.append((slot, stand_in(parameter, task.setting.axes.device)))
                self._flow.label(values[-1][1], _Absent(slot))
        for slot in buffer_slots(self._stages.module):
            self._flow.watch(slot.value, slot.name)
        microbatch = microbatch.copy()
        map_tensors(lambda tensor: self._flow.label(tensor, "batch"), microbatch.data)
        with swapped(values), self._flow:
            result = interceptor.run(task, microbatch, self._visit)
        self._flow.read(flatten(result)[1])
        self.reads.append(self._flow.take_reads())
        return result

    def _visit(self, block: Block, run: Callable[[], Any]) -> Any:
        flow, call = self._flow, len(self.calls)
        self.calls.append(block)
        flow.paused = True
        with swapped([(slot, self._fetch(slot)) for slot in block.weights if slot not in self._resident]):
            flow.paused, flow.inside = False, Interior(call)
            output = run()
        flow.paused, flow.inside = True, None
        try:
            skeleton, tensors = flatten(output)
        except (TypeError, PicklingError) as error:
            raise ConfigError(
                f"block {block.name!r} returns something that cannot be sent to another stage ({error}); "
                "return tensors, or name other blocks with blocks="
            ) from error
        flow.read(tensors)
        self.reads.append(flow.take_reads())
        tensors = [tensor.clone() for tensor in tensors]
        for position, tensor in enumerate(tensors):
            flow.label(tensor, Output(call, position))
        flow.paused = False
        return unflatten(skeleton, tensors)

    def _fetch(self, slot: Slot) -> Tensor:
        parameter = self._loans.fetch(slot, self._held[slot], list(range(self._stages.count)))
        self._flow.label(parameter, slot)
        return parameter
