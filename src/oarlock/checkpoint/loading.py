"""`load`: find the newest whole checkpoint, check that it fits on every rank, and only then overwrite."""

import os
import warnings
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from oarlock.checkpoint import rng, storage
from oarlock.checkpoint.background import session_of
from oarlock.checkpoint.format import Damaged, Manifest, StoredLayout
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.state import Entry, LoadPlan, Saved, entries_of
from oarlock.checkpoint.storage import Reader
from oarlock.checkpoint.tensors import TensorsToLoad
from oarlock.errors import CheckpointError
from oarlock.world import World, current_world

_DIFFERENCES_SHOWN = 20


def load(path: str | os.PathLike[str], *objects: Any, missing_ok: bool = False) -> bool:
    """Restores `objects` and the RNG state from the newest whole checkpoint. Every rank calls it.

    `path` is the folder given to `save`, or one checkpoint in it. Returns False if there is none and
    `missing_ok` is set. Checkpoints that are all damaged are an error even then.
    """
    world = current_world()
    session = session_of(world)
    session.wait()
    ranks = Ranks(world.rank, world.size, f"load {path}")
    entries, models = ranks.each(lambda: entries_of(objects))
    in_sync = ranks.agree(lambda: rng.fingerprints(world.device), rng.in_sync)
    reader = newest_whole(storage.checked_path(path), ranks, session.damaged)
    if reader is None:
        if missing_ok:
            return False
        raise CheckpointError(f"there is no checkpoint in {path}; pass missing_ok=True to start afresh")
    ranks = Ranks(world.rank, world.size, f"load {reader.path}")
    incoming = TensorsToLoad(reader.manifest.tensors, world.device)
    held = [name for name in reader.manifest.objects if name != rng.RngEntry.name]
    # To take only the weights out of a checkpoint is to start a new run, with randomness of its own.
    if len(entries) > len(models) or len(entries) == len(held):
        entries.append(rng.RngEntry(models, world.device, in_sync))
    plans = ranks.each(
        lambda: {entry.name: _plan(entry, reader.manifest, incoming, world) for entry in entries}
    )
    ranks.agree(
        lambda: {name: (p.differences, p.unclaimed) for name, p in plans.items()}, _refuse_differences
    )
    ranks.each(lambda: [read.run(reader) for read in incoming.reads])
    ranks.each(lambda: [plan.finish() for plan in plans.values()])
    for plan in plans.values() if world.is_primary else ():
        for message in plan.warnings:
            warnings.warn(message, stacklevel=2)
    return True


def newest_whole(path: Path, ranks: Ranks, damaged: set[Path]) -> Reader | None:
    """The newest checkpoint whose checksums hold. Those that it passes over are added to `damaged`."""
    names = ranks.agree(list, lambda _: [found.relative_to(path) for found in storage.checkpoints(path)])
    faults: list[str] = []
    for checkpoint in (path / name for name in names):
        read: list[Reader] = []
        fault = ranks.agree(
            partial(_verify, checkpoint, ranks, read), lambda faults: next(filter(None, faults), None)
        )
        if fault is None:
            if faults and ranks.rank == 0:
                warnings.warn(f"{'; '.join(faults)}. Using the older {checkpoint}.", stacklevel=3)
            return read[0]
        faults.append(fault)
        damaged.add(checkpoint.resolve())
    if faults:
        raise CheckpointError(
            f"no checkpoint in {path} is whole: {'; '.join(faults)}. To start afresh, move them away."
        )
    return None


def _verify(checkpoint: Path, ranks: Ranks, read: list[Reader]) -> str | None:
    """Checks this rank's share of the files, and returns what is wrong with them."""
    if not checkpoint.is_dir():
        raise CheckpointError(f"{checkpoint} is not there; all ranks must load from one shared folder")
    try:
        read.append(Reader(checkpoint))
        for name in list(read[0].manifest.files)[ranks.rank :: ranks.size]:
            read[0].verify(name)
    except Damaged as error:
        return str(error)
    return None


def _plan(entry: Entry, manifest: Manifest, incoming: TensorsToLoad, world: World) -> LoadPlan:
    if (stored := manifest.objects.get(entry.name)) is None:
        held = [name for name in manifest.objects if name != rng.RngEntry.name]
        raise CheckpointError(f"it has no {entry.name}, only: {', '.join(held)}")
    own = stored.state_of_rank[world.rank] if manifest.layout == StoredLayout.of(world.runtime) else None
    return entry.plan(Saved(stored, own), incoming)


def _refuse_differences(of_ranks: list[dict[str, tuple[list[str], set[str]]]]) -> None:
    for name in of_ranks[0]:
        differences, unclaimed = zip(*(of_rank[name] for of_rank in of_ranks), strict=True)
        lines = list(dict.fromkeys(chain(*differences)))
        lines += [f"{key} is only in the checkpoint" for key in sorted(set.intersection(*unclaimed))]
        if len(lines) > _DIFFERENCES_SHOWN:
            lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN} more"]
        if lines:
            raise CheckpointError("\n  ".join([f"the {name} differs, so nothing was loaded:", *lines]))
