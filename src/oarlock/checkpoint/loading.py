"""`load`: find the newest whole checkpoint, check that it fits on every rank, and only then overwrite."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.checkpoint import chunks, folder, manifest, streams
from oarlock.checkpoint.entry import Entry, Plan, Saved
from oarlock.checkpoint.manifest import Damaged, Manifest
from oarlock.checkpoint.objects import entries_of
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.session import layout_of, session_of
from oarlock.checkpoint.tensors import Incoming
from oarlock.errors import CheckpointError
from oarlock.world import World, current_world

_DIFFERENCES_SHOWN = 20


def load(path: str | os.PathLike[str], *objects: Any, missing_ok: bool = False) -> bool:
    """Restores `objects` and the random streams from the newest whole checkpoint. Every rank calls it.

    `path` is the folder given to `save`, or one checkpoint in it. Returns False if there is none and
    `missing_ok` is set. Checkpoints that are all damaged are an error even then.
    """
    world = current_world()
    session = session_of(world)
    session.wait()
    ranks = Ranks(world.rank, world.size, f"load {path}")
    job = _Load(world)
    in_step = ranks.agree(lambda: job.begin(objects), streams.in_step)
    found = newest_whole(folder.checked(path), ranks, session.damaged)
    if found is None:
        if missing_ok:
            return False
        raise CheckpointError(f"there is no checkpoint in {path}; pass missing_ok=True to start afresh")
    checkpoint, contents = found
    ranks = Ranks(world.rank, world.size, f"load {checkpoint}")
    incoming = Incoming(contents.tensors, world.device)
    ranks.agree(lambda: job.plan(contents, incoming, in_step), _refuse_differences)
    ranks.each(lambda: chunks.read(checkpoint, contents.tensors, incoming.targets))
    ranks.each(job.finish)
    if world.is_primary:
        for plan in job.plans.values():
            for message in plan.warnings:
                warnings.warn(message, stacklevel=2)
    return True


def newest_whole(path: Path, ranks: Ranks, damaged: set[Path]) -> tuple[Path, Manifest] | None:
    """The newest checkpoint whose checksums hold. Those that it passes over are added to `damaged`."""
    names = ranks.agree(list, lambda _: [found.relative_to(path) for found in folder.checkpoints(path)])
    faults: list[str] = []
    for checkpoint in (path / name for name in names):
        read: list[Manifest] = []
        fault = ranks.agree(lambda: _verify(checkpoint, ranks, read), _first)  # noqa: B023
        if fault is None:
            if faults and ranks.rank == 0:
                warnings.warn(f"{'; '.join(faults)}. Using the older {checkpoint}.", stacklevel=3)
            return checkpoint, read[0]
        faults.append(fault)
        damaged.add(checkpoint.resolve())
    if faults:
        raise CheckpointError(
            f"no checkpoint in {path} is whole: {'; '.join(faults)}. To start afresh, move them away."
        )
    return None


def _verify(checkpoint: Path, ranks: Ranks, read: list[Manifest]) -> str | None:
    """Checks this rank's share of the files, and returns what is wrong with them."""
    if not checkpoint.is_dir():
        raise CheckpointError(f"{checkpoint} is not there; all ranks must load from one shared folder")
    try:
        read.append(manifest.read(checkpoint))
        for name, file in list(read[0].files.items())[ranks.rank :: ranks.size]:
            chunks.verify(checkpoint / name, file)
    except Damaged as error:
        return str(error)
    return None


def _first(faults: list[str | None]) -> str | None:
    return next(filter(None, faults), None)


class _Fit(NamedTuple):
    differences: list[str]
    unclaimed: set[str]


class _Load:
    def __init__(self, world: World) -> None:
        self._world = world
        self.plans: dict[str, Plan] = {}

    def begin(self, objects: tuple[Any, ...]) -> dict[str, bytes]:
        self._entries, self._models = entries_of(objects)
        return streams.fingerprints(self._world.device)

    def plan(self, contents: Manifest, incoming: Incoming, in_step: set[str]) -> dict[str, _Fit]:
        held = [name for name in contents.objects if name != streams.StreamsEntry.name]
        entries: list[Entry] = list(self._entries)
        if absent := [entry.name for entry in entries if entry.name not in held]:
            raise CheckpointError(f"it has no {absent[0]}, only: {', '.join(held)}")
        # To take only the weights out of a checkpoint is to start a new run, with randomness of its own.
        if len(entries) > len(self._models) or len(entries) == len(held):
            entries.append(streams.StreamsEntry(self._models, self._world.device, in_step))
        same_layout = contents.layout == layout_of(self._world)
        for entry in entries:
            stored = contents.objects[entry.name]
            own = stored.state_of_rank[self._world.rank] if same_layout else None
            self.plans[entry.name] = entry.plan(Saved(stored, own), incoming)
        return {name: _Fit(plan.differences, plan.unclaimed) for name, plan in self.plans.items()}

    def finish(self) -> None:
        for plan in self.plans.values():
            plan.finish()


def _refuse_differences(of_ranks: list[dict[str, _Fit]]) -> None:
    for name in of_ranks[0]:
        fits = [of_rank[name] for of_rank in of_ranks]
        lines = list(dict.fromkeys(line for fit in fits for line in fit.differences))
        unclaimed = set.intersection(*(fit.unclaimed for fit in fits))
        lines += [f"{key} is only in the checkpoint" for key in sorted(unclaimed)]
        if len(lines) > _DIFFERENCES_SHOWN:
            lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"]
        if lines:
            raise CheckpointError("\n  ".join([f"the {name} differs, so nothing was loaded:", *lines]))
