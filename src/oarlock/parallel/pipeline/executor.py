"""Carries out one stage's schedule."""

from typing import Any

from oarlock.config.schedule import Pass, schedule
from oarlock.parallel.axes import Axis
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.chunk import Chunk, Parcel
from oarlock.parallel.pipeline.intercept import Interceptor
from oarlock.parallel.pipeline.route import Output, Route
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
        """The results on the last stage, or None there if a microbatch left the route; elsewhere, none."""
        axis, last = self._axis, len(route.ends) - 1
        actions = schedule(
            self._kind, axis.size, len(route.ends) // axis.size, len(microbatches), backward=train
        )
        inbox: dict[Pass, Parcel] = {}
        live: dict[tuple[int, int], Chunk] = {}
        outgoing, results, strayed = Parcel(), [], False
        for verb, work, peer in actions[axis.index]:
            microbatch = microbatches[work.microbatch]
            if verb == "receive":
                inbox[work] = self._receive(peer)
            elif verb == "send":
                self._send(peer, outgoing)
            elif work.direction == "forward":
                chunk = Chunk(route, work.chunk, inbox.pop(work, Parcel()), axis.device)
                outgoing = chunk.forward(self._interceptor, task, microbatch)
                if train:
                    live[work.chunk, work.microbatch] = chunk
                if work.chunk == last:
                    strayed = strayed or chunk.strayed
                    results.append(
                        checked_loss(chunk.result).detach() if train and not strayed else chunk.result
                    )
            else:
                chunk, loss = live.pop((work.chunk, work.microbatch)), None
                # A loss that is NaN because something was not sent may well lack a gradient too.
                if (
                    work.chunk == last
                    and not strayed
                    and (chunk.result.requires_grad or not chunk.result.isnan())
                ):
                    loss = differentiable(chunk.result) * microbatch.scale
                outgoing = chunk.backward(inbox.pop(work, Parcel()).tensors, loss)
        self._wire.flush()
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
