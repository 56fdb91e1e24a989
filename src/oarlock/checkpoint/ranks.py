"""Steps that all ranks take together, so that one rank's error is every rank's and nobody is left waiting."""

import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from oarlock.errors import CheckpointError, OarlockError

Part = TypeVar("Part")
Answer = TypeVar("Answer")


@dataclass
class _Failure:
    message: str


class Channel(Protocol):
    def gather(self, part: Any) -> list[Any]:
        """Gives rank 0 every rank's part."""

    def scatter(self, answers: list[Any]) -> Any:
        """Gives each rank its entry in rank 0's list."""


class DefaultGroup:
    """Here a `save` that only some ranks call meets the others' next collective, and is reported."""

    def gather(self, part: Any) -> list[Any]:
        parts = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
        dist.gather_object(part, parts or None, dst=0)
        return parts

    def scatter(self, answers: list[Any]) -> Any:
        mine = [None]
        dist.scatter_object_list(mine, answers or None, src=0)
        return mine[0]


class SideChannel:
    """For the background. It is apart from the training's collectives, and outlives their groups."""

    def __init__(self, rank: int, size: int) -> None:
        assert dist.group.WORLD is not None
        token = [uuid.uuid4().hex]
        dist.broadcast_object_list(token, src=0)
        store = dist.PrefixStore(f"oarlock/checkpoint/{token[0]}", dist.group.WORLD.get_group_store())
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout)
        self._rank = rank
        self._others = range(1, size)

    def gather(self, part: Any) -> list[Any]:
        if self._rank == 0:
            return [part, *map(self._receive, self._others)]
        self._send(part, 0)
        return []

    def scatter(self, answers: list[Any]) -> Any:
        if self._rank != 0:
            return self._receive(0)
        for rank in self._others:
            self._send(answers[rank], rank)
        return answers[0]

    def _send(self, value: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.tensor([0], device="cpu")
        self._gloo.recv([size], rank, 0).wait()
        data = bytearray(int(size))
        self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    purpose: str
    """Such as "save to ckpt", for messages."""
    channel: Channel = field(default_factory=DefaultGroup)

    def ask(self, work: Callable[[], Part], answer: Callable[[list[Part]], Sequence[Answer]]) -> Answer:
        """Every rank does its `work`. Rank 0 then makes of all the results an `answer` for each rank."""
        part, cause = _attempt(work)
        parts: list[Any] = self.channel.gather(part) if self.size > 1 else [part]
        answers: Any = []
        if self.rank == 0:
            answers = self._first_failure(parts)
            if answers is None:
                answers, cause = _attempt(lambda: list(answer(parts)))
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
        mine: Answer = self.channel.scatter(answers) if self.size > 1 else answers[0]
        if isinstance(mine, _Failure):
            raise CheckpointError(f"cannot {self.purpose}: {mine.message}") from cause
        return mine

    def agree(self, work: Callable[[], Part], decide: Callable[[list[Part]], Answer]) -> Answer:
        """As `ask`, with one answer for all."""
        return self.ask(work, lambda parts: [decide(parts)] * self.size)

    def each(self, work: Callable[[], object]) -> None:
        self.agree(work, lambda _: None)

    def _first_failure(self, parts: list[Any]) -> _Failure | None:
        failed = defaultdict(list)
        for rank, part in enumerate(parts):
            if isinstance(part, _Failure):
                failed[part.message].append(rank)
        if not failed:
            return None
        message, ranks = next(iter(failed.items()))
        if len(ranks) == self.size:
            return _Failure(message)
        others = sum(map(len, failed.values())) - 1
        return _Failure(f"on rank {ranks[0]}{f' (and {others} more)' if others else ''}, {message}")


def _attempt(work: Callable[[], Part]) -> tuple[Part | _Failure, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        plain = isinstance(error, OarlockError | OSError)
        return _Failure(str(error) if plain else f"{type(error).__name__}: {error}"), error
