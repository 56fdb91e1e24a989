"""The folder of numbered checkpoints, and their files. Only rank 0 makes and deletes checkpoints.

A checkpoint gets its name by a rename, when all of it is on disk, and loses it by a rename before any of it
is deleted. So whenever a job dies, what has the name is whole, and what has the suffix is debris.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from oarlock.checkpoint import format
from oarlock.checkpoint.format import MANIFEST_NAME, Damaged, Manifest, StoredFile, data_file_name
from oarlock.errors import CheckpointError

_PARTIAL = ".partial"
_NAME = re.compile(r"oarlock-([0-9]{6,})(\.partial)?")
_DATA_FILE = re.compile(r"rank-[0-9]{5,}\.bin")
_PIECE_BYTES = 1 << 20  # small enough to be still in the cache when its checksum is taken


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"save and load take the path first, not a {type(path).__name__}")
    if "://" in os.fspath(path):
        raise CheckpointError(f"{path} is a URL; checkpoints need a folder that every rank has mounted")
    return Path(path).expanduser()


def checkpoints(path: Path) -> list[Path]:
    """What to load from `path`, newest first: the checkpoints in it, or itself if it is one."""
    if _is_checkpoint(path):
        return [path]
    return [entry for entry in _entries(path) if entry.suffix != _PARTIAL]


def begin(folder: Path) -> str:
    """Clears the debris of earlier saves and makes the next checkpoint's folder. Returns its name."""
    if _is_checkpoint(folder):
        raise CheckpointError(f"it is a single checkpoint; save to the folder that holds it, {folder.parent}")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        _sync(path.parent)
    entries = _entries(folder)
    # Debris counts, so that a rank of a killed job that still writes cannot write into this checkpoint.
    name = f"oarlock-{_number(entries[0]) + 1 if entries else 1:06}{_PARTIAL}"
    (folder / name).mkdir()
    for entry in entries:
        if entry.suffix == _PARTIAL:
            discard(entry)
    return name


def write_file(path: Path, blocks: Iterable[memoryview]) -> StoredFile:
    size = crc = 0
    try:
        with open(path, "xb") as file:
            for block in blocks:
                crc = zlib.crc32(block, crc)
                size += file.write(block)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        hint = "; all ranks must save to one shared folder" if isinstance(error, FileNotFoundError) else ""
        raise OSError(f"{path}: {error.strerror}{hint}") from error
    return StoredFile(size, crc)


def commit(partial: Path, contents: Manifest) -> None:
    """Turns synced data files into a checkpoint."""
    if absent := contents.files.keys() - os.listdir(partial):
        raise CheckpointError(f"cannot see {partial / min(absent)}; all ranks must save to one shared folder")
    write_file(partial / MANIFEST_NAME, [memoryview(format.dumps(contents))])
    _sync(partial)
    partial.rename(partial.with_suffix(""))
    _sync(partial.parent)


def prune(folder: Path, keep: int, damaged: Collection[Path]) -> None:
    """Deletes all but the newest `keep` whole checkpoints. One that a user has added to or linked stays."""
    found = checkpoints(folder)
    kept = [path for path in found if path.resolve() not in damaged][:keep]
    for path in found:
        if path not in kept and not path.is_symlink() and all(map(_is_ours, os.listdir(path))):
            discard(path.rename(path.with_suffix(_PARTIAL)))


def discard(partial: Path) -> None:
    """Deletes our files in it, and then the folder if it is empty. What stays is tried again next time."""
    if partial.is_symlink():
        return
    with contextlib.suppress(OSError):
        for name in filter(_is_ours, os.listdir(partial)):
            (partial / name).unlink()
        partial.rmdir()


class Reader:
    """Reads one checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = format.read(path)

    def verify(self, name: str) -> None:
        path, expected = self.path / name, self.manifest.files[name]
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        if size != expected.size:
            raise Damaged(f"{path} has {size:,} bytes and should have {expected.size:,}")
        crc, piece = 0, memoryview(bytearray(_PIECE_BYTES))
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(piece):
                crc = zlib.crc32(piece[:count], crc)
        if crc != expected.crc32:
            raise Damaged(f"{path} has been altered: its checksum is wrong")

    def read_into(self, target: memoryview, name: str, start: int) -> None:
        with open(self.path / name, "rb") as file:
            file.seek(start)
            if file.readinto(target) != len(target):
                raise Damaged(f"{file.name} ends too early")


def _is_checkpoint(path: Path) -> bool:
    """Goes by the files as well as the name, since users copy a checkpoint to keep it."""
    return (path / data_file_name(0)).is_file() or (path.is_dir() and bool(_NAME.fullmatch(path.name)))


def _is_ours(name: str) -> bool:
    return name == MANIFEST_NAME or bool(_DATA_FILE.fullmatch(name))


def _entries(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    found = [folder / name for name in names if _NAME.fullmatch(name) and (folder / name).is_dir()]
    return sorted(found, key=_number, reverse=True)


def _number(entry: Path) -> int:
    return int(entry.stem.removeprefix("oarlock-"))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
