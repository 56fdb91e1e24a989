"""How the ranks of a new group find out who shares a host, and agree on it.

1. Each rank posts an offer in the store, before Gloo connects. Gloo needs every rank, so once it is
   connected a missing offer means a rank that will not take part, and no offer is left from an earlier group.
2. The first rank of each host makes a segment and delivers it to its neighbours.
3. Each rank posts whether it has attached. One failure sends the whole group to Gloo.
"""

import json
import os
import secrets
from typing import Any

import torch.distributed as dist

from oarlock import __version__
from oarlock._torch_compat.c10d import GroupRequest
from oarlock.monitor.wording import numbered
from oarlock.shm import segment
from oarlock.shm.calls import MAX_RANKS
from oarlock.shm.segment import FdReceiver, Segment


class CannotShare(Exception):
    """Every rank of the group raises this, or none does."""


class Handshake:
    """A rank's part in attaching. Make it before the Gloo group, and close it in the end."""

    def __init__(self, request: GroupRequest) -> None:
        self._request = request
        self._store = dist.PrefixStore(f"{request.name}/oarlock", request.store)
        self._receiver: FdReceiver | None = None
        self._nonce = ""
        offer = {"release": __version__, "nonce": secrets.token_hex(8), "problem": segment.UNAVAILABLE}
        if not segment.UNAVAILABLE:
            try:
                self._receiver = FdReceiver()
                offer |= {"host": segment.host_id(), "receiver": self._receiver.address}
            except OSError as error:
                offer["problem"] = str(error)
        self._store.set(f"offer/{request.rank}", json.dumps(offer))

    def close(self) -> None:
        if self._receiver:
            self._receiver.close()

    def attach(self) -> tuple[Segment, list[list[int]]]:
        """Returns this host's segment, and the group ranks on each host."""
        offers = self._read_offers()
        by_host: dict[str, list[int]] = {}
        for rank, offer in enumerate(offers):
            by_host.setdefault(offer["host"], []).append(rank)
        # A host with more ranks than a segment holds counts as several.
        hosts = [
            ranks[at : at + MAX_RANKS] for ranks in by_host.values() for at in range(0, len(ranks), MAX_RANKS)
        ]
        rank = self._request.rank
        neighbours = next(ranks for ranks in hosts if rank in ranks)
        self._nonce = offers[0]["nonce"]
        keys = [f"{self._nonce}/attached/{other}" for other in range(len(offers))]

        ours, problem = None, ""
        try:
            if rank == neighbours[0]:
                ours = Segment.create(len(neighbours))
                for other in neighbours[1:]:
                    ours.deliver(offers[other]["receiver"])
            elif self._receiver and not self._read([keys[neighbours[0]]])[0]:
                ours = Segment(self._receiver.collect(), neighbours.index(rank), len(neighbours))
        except (OSError, ValueError) as error:
            problem = f"it could not attach ({error})"
        try:
            self._store.set(keys[rank], json.dumps(problem))
            self._refuse(self._read(keys))
        except BaseException:
            if ours:
                ours.close()
            raise
        assert ours is not None  # else this rank or its host's first would have posted a problem
        return ours, hosts

    def fresh_store(self) -> dist.Store:
        """A part of the store that no earlier group of this name has used. Call it after `attach`."""
        return dist.PrefixStore(self._nonce, self._store)

    def _read(self, keys: list[str]) -> list[Any]:
        self._store.wait(keys, self._request.timeout)
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def _read_offers(self) -> list[Any]:
        keys = [f"offer/{rank}" for rank in range(len(self._request.members))]
        connects_lazily = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
        if not connects_lazily and not self._store.check(keys):
            absent = "it has OARLOCK_COLLECTIVES=gloo, or has not called oarlock.use_shared_memory()"
            self._refuse(["" if self._store.check([key]) else absent for key in keys])
        offers = self._read(keys)
        self._refuse([offer["problem"] for offer in offers])
        first = offers[0]["release"]
        self._refuse(
            [
                offer["release"] != first and f"it runs Oarlock {offer['release']}, not {first}"
                for offer in offers
            ]
        )
        return offers

    def _refuse(self, problems: list[Any]) -> None:
        """Raises for the first problem that any rank has."""
        if first := next(filter(None, problems), None):
            members = self._request.members
            ranks = [rank for rank, problem in zip(members, problems, strict=True) if problem == first]
            raise CannotShare(
                first if len(ranks) == len(members) else f"on {numbered('rank', ranks)}, {first}"
            )
