"""Carries out one stage's schedule."""

from typing import Any

from torch import Tensor

from oarlock.parallel.axes import Axis
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.chunk import Chunk, Parcel
from oarlock.parallel.pipeline.intercept import Interceptor
from oarlock.parallel.pipeline.route import Output, Route
from oarlock.parallel.pipeline.schedule import Pass, schedule
from oarlock.parallel.pipeline.wire import Wire
from oarlock.parallel.task import Task, checked_loss, differentiable


class Executor:
    def __init__(self, kind: str, axis: Axis, wire: Wire, interceptor: Interceptor) -> None:
        self._kind = kind
        self._axis = axis
        self._wire = wire
        self._interceptor = interceptor

    def run(
        self, route: Route, task: Task, microbatches: list[Microbatch], *, train: bool
    ) -> list[Any] | None:
        """The results, which only the last stage has; or None, if a microbatch has left the route."""
        axis, last = self._axis, len(route.ends) - 1
        laps = len(route.ends) // axis.size
        actions = schedule(self._kind, axis.size, laps, len(microbatches), backward=train)[axis.index]
        final = next(work for verb, work, _ in reversed(actions) if verb == "run")
        inbox: dict[Pass, Parcel] = {}
        live: dict[tuple[int, int], Chunk] = {}
        outgoing, results, strayed = Parcel(), [], False
        for verb, work, peer in actions:
            microbatch = microbatches[work.microbatch]
            if verb == "receive":
                inbox[work] = self._receive(peer)
            elif verb == "send":
                self._send(peer, outgoing)
            elif work.direction == "forward":
                chunk = Chunk(route, work.chunk, inbox.pop(work, Parcel()), axis.device)
                outgoing = chunk.forward(self._interceptor, task, microbatch)
                strayed = strayed or outgoing.strayed
                if train:
                    live[work.chunk, work.microbatch] = chunk
                if work.chunk == last and not strayed:
                    results.append(checked_loss(chunk.result).detach() if train else chunk.result)
            else:
                chunk = live.pop((work.chunk, work.microbatch))
                loss = _scaled(chunk.result, microbatch) if work.chunk == last and not strayed else None
                # After its last pass a stage is idle, while the one before it waits for that pass's result.
                hurry = work == final and route.worth_hurrying[work.chunk] and not task.setting.recomputes
                outgoing = chunk.backward(inbox.pop(work, Parcel()).tensors, loss, hurry=hurry)
        self._wire.flush()
        if train:
            chunk.catch_up()
        return None if strayed else results

    def _send(self, stage: int, parcel: Parcel) -> None:
        keys = [(*key, tensor.requires_grad) for key, tensor in parcel.tensors.items()]
        self._wire.send(stage, (keys, parcel.forms, parcel.strayed), list(parcel.tensors.values()))

    def _receive(self, stage: int) -> Parcel:
        (keys, forms, strayed), tensors = self._wire.receive(stage)
        received = {
            Output(call, position): tensor.requires_grad_(tracked)
            for (call, position, tracked), tensor in zip(keys, tensors, strict=True)
        }
        return Parcel(received, forms, strayed)


def _scaled(loss: Tensor, microbatch: Microbatch) -> Tensor | None:
    # A loss that is NaN because something was not sent may well lack a gradient too.
    return None if not loss.requires_grad and loss.isnan() else differentiable(loss) * microbatch.scale
