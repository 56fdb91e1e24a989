"""`save`: the ranks agree on who writes what, each syncs its file, and rank 0 commits."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from oarlock.checkpoint import chunks, folder, shards
from oarlock.checkpoint.manifest import File, Manifest, StoredObject, data_file_name
from oarlock.checkpoint.objects import entries_of
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.session import layout_of, session_of
from oarlock.checkpoint.streams import StreamsEntry
from oarlock.checkpoint.tensors import Outgoing
from oarlock.errors import CheckpointError
from oarlock.world import World, current_world


def save(path: str | os.PathLike[str], *objects: Any, keep: int = 2, wait: bool = True) -> None:
    """Adds a checkpoint of `objects` and the random streams to the folder `path`. Every rank calls it.

    Once the new checkpoint is safe on disk, all but the newest `keep` are deleted. With `wait=False` it is
    written in the background from a copy; the next `save` or `load`, or the end of the job, waits for that
    and raises its error.
    """
    world = current_world()
    session = session_of(world)
    session.wait()
    if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
        raise CheckpointError(f"keep must be a whole number of at least 1, not {keep!r}")
    ranks = Ranks(world.rank, world.size, f"save to {path}")
    job = _Save(world, folder.checked(path).absolute(), keep, session.damaged)
    tensors = job.prepare(ranks, objects)
    if wait:
        job.write(ranks, map(chunks.bytes_of, tensors))
        return
    copy: list[memoryview] = []
    ranks.each(lambda: copy.append(session.snapshot.take(tensors)))
    in_background = Ranks(world.rank, world.size, f"save to {path} in the background", session.channel())
    session.start(lambda: job.write(in_background, copy))


class _Offer(NamedTuple):
    states: dict[str, tuple[str, bytes]]
    """For each object, its type and its state as JSON."""
    tensors: shards.Offer


class _Save:
    def __init__(self, world: World, path: Path, keep: int, damaged: set[Path]) -> None:
        self._world = world
        self._path = path
        self._keep = keep
        self._damaged = damaged
        self._partial = path
        self._manifest = Manifest(layout_of(world), {}, {}, {})  # only rank 0 fills it in

    @torch.no_grad()
    def prepare(self, ranks: Ranks, objects: tuple[Any, ...]) -> list[torch.Tensor]:
        """Returns the shards that this rank is to write, in order."""
        outgoing = Outgoing(alone=ranks.size == 1)
        name, mine = ranks.ask(lambda: self._offer(objects, outgoing), self._assign)
        self._partial = self._path / name
        return [chunks.local_part(outgoing.tensors[name]) for name in mine]

    def write(self, ranks: Ranks, blocks: Iterable[memoryview]) -> None:
        try:
            ranks.agree(
                lambda: chunks.write(self._partial / data_file_name(ranks.rank), blocks), self._commit
            )
        except CheckpointError:
            if ranks.rank == 0:
                folder.discard(self._partial)  # The disk may be full.
            raise

    def _offer(self, objects: tuple[Any, ...], outgoing: Outgoing) -> _Offer:
        entries, models = entries_of(objects)
        entries.append(StreamsEntry(models, self._world.device, set()))
        states = {entry.name: (entry.type, msgspec.json.encode(entry.encode(outgoing))) for entry in entries}
        return _Offer(states, shards.offer(outgoing.tensors, passing=outgoing.named_by_content))

    def _assign(self, offers: list[_Offer]) -> list[tuple[str, list[str]]]:
        for rank, offer in enumerate(offers):
            if offer.states.keys() != offers[0].states.keys():
                first, other = (", ".join([*o.states][:-1]) for o in (offers[0], offer))
                raise CheckpointError(f"rank 0 saves {first} but rank {rank} {other}; all must save the same")
        for name, (kind, _) in offers[0].states.items():
            distinct: dict[bytes, int] = {}
            indices = [distinct.setdefault(offer.states[name][1], len(distinct)) for offer in offers]
            self._manifest.objects[name] = StoredObject(kind, [*map(msgspec.Raw, distinct)], indices)
        shares, self._manifest.tensors = shards.assign([offer.tensors for offer in offers])
        name = folder.begin(self._path)
        return [(name, share) for share in shares]

    def _commit(self, files: list[File]) -> None:
        self._manifest.files = {data_file_name(rank): file for rank, file in enumerate(files)}
        folder.commit(self._partial, self._manifest)
        try:
            folder.prune(self._path, self._keep, self._damaged)
        except OSError as error:
            warnings.warn(f"the checkpoint is saved, but an older one stays: {error}", stacklevel=1)
