"""The folder of numbered checkpoints, and their files. Only rank 0 makes and deletes checkpoints.

A checkpoint gets its name by a rename, when all of it is on disk, and loses it by a rename before any of it
is deleted. So whenever a job dies, what has the name is whole, and what has the suffix is debris.
"""

import contextlib
import fcntl
import os
import re
import resource
import zlib
from collections.abc import Hashable, Iterable
from io import BufferedReader
from pathlib import Path

from oarlock.checkpoint import format
from oarlock.checkpoint.format import MANIFEST_NAME, Damaged, Manifest, StoredFile, data_file_name
from oarlock.checkpoint.ranks import Ranks
from oarlock.errors import CheckpointError
from oarlock.system.files import sync_folder

_PARTIAL = ".partial"
_NAME = re.compile(r"oarlock-([0-9]{6,})(\.partial)?")
_DATA_FILE = re.compile(r"rank-[0-9]{5,}\.bin")
_PIECE_BYTES = 1 << 20  # small enough to be still in the cache when its checksum is taken


Rejected = dict[Hashable, bool]
"""Checkpoints that `load` passed over, by `identity`. True if one is damaged, and not merely unreadable."""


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
        sync_folder(path.parent)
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
    sync_folder(partial)
    partial.rename(partial.with_suffix(""))
    sync_folder(partial.parent)


def identity(checkpoint: Path) -> Hashable:
    """Changes when its files do. A path would not: once a checkpoint is removed, the next gets its name."""
    with contextlib.suppress(OSError):
        files = {name: (checkpoint / name).stat() for name in os.listdir(checkpoint) if _is_ours(name)}
        return frozenset((name, file.st_ino, file.st_size, file.st_mtime_ns) for name, file in files.items())
    return None


def prune(newest: Path, keep: int, rejected: Rejected) -> None:
    """Leaves `newest` and enough earlier whole ones to make `keep`. One that a user has added to stays."""
    kept = 1
    for path in checkpoints(newest.parent):
        if _number(path) >= _number(newest):
            continue
        is_damaged = rejected.get(identity(path)) if rejected else None
        if kept < keep and not is_damaged:
            kept += is_damaged is None
        elif not path.is_symlink() and all(map(_is_ours, os.listdir(path))):
            _delete_unless_read(path)


def _delete_unless_read(checkpoint: Path) -> None:
    with contextlib.ExitStack() as stack:
        try:
            manifest = stack.enter_context(open(checkpoint / MANIFEST_NAME, "r+b"))  # NFS needs it writable
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # The next save tries again.
        except OSError:
            pass  # There is no manifest, or this file system has no locks.
        partial = checkpoint.rename(checkpoint.with_suffix(_PARTIAL))
    discard(partial)


def discard(partial: Path) -> None:
    """Deletes our files in it, and then the folder if it is empty. What stays is tried again next time."""
    if partial.is_symlink():
        return
    with contextlib.suppress(OSError):
        for name in filter(_is_ours, os.listdir(partial)):
            (partial / name).unlink()
        partial.rmdir()


class CheckpointReader:
    """Holds one checkpoint, so that another job's `save` cannot take it away in the middle of a load.

    A shared lock on the manifest keeps `prune` off it. Where there are no locks, and against `rm`, the open
    files do, except on NFS.
    """

    manifest: Manifest

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, BufferedReader] = {}
        self._most_open = max(2, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def verify(self, ranks: Ranks) -> None:
        """Reads the manifest, and checks this rank's share of the data files."""
        with contextlib.suppress(OSError):
            fcntl.flock(self.open(MANIFEST_NAME), fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.manifest = format.loads(self.open(MANIFEST_NAME).read(), self.path)
        piece = memoryview(bytearray(_PIECE_BYTES))
        share = list(self.manifest.files.items())[ranks.rank :: ranks.size]
        progress = ranks.progress(f"verifying {self.path}", sum(expected.size for _, expected in share))
        for name, expected in share:
            file, crc = self.open(name), 0
            if (actual := os.fstat(file.fileno()).st_size) != expected.size:
                raise Damaged(f"{file.name} has {actual:,} bytes and should have {expected.size:,}")
            while count := file.readinto(piece):
                crc = zlib.crc32(piece[:count], crc)
                progress(count)
            if crc != expected.crc32:
                raise Damaged(f"{file.name} has been altered: its checksum is wrong")

    def open(self, name: str) -> BufferedReader:
        if name not in self._files:
            if len(self._files) >= self._most_open:
                self._files.popitem()[1].close()
            try:
                self._files[name] = (self.path / name).open("rb")
            except FileNotFoundError:
                raise Damaged(f"{self.path / name} is missing") from None
        return self._files[name]

    def read_into(self, target: memoryview, name: str, start: int) -> None:
        file = self.open(name)
        file.seek(start)
        if file.readinto(target) != len(target):
            raise Damaged(f"{file.name} ends too early")

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _is_checkpoint(path: Path) -> bool:
    """Goes by the files as well as the name, since users copy a checkpoint to keep it."""
    return (path / data_file_name(0)).is_file() or (path.is_dir() and bool(_NAME.fullmatch(path.name)))


def _is_ours(name: str) -> bool:
    return name == MANIFEST_NAME or bool(_DATA_FILE.fullmatch(name))


def _entries(folder: Path) -> list[Path]:
    # The listing itself says what is a folder. A second look could miss both the old and the new checkpoint.
    try:
        with os.scandir(folder) as entries:
            found = [
                folder / entry.name for entry in entries if _NAME.fullmatch(entry.name) and entry.is_dir()
            ]
    except FileNotFoundError:
        return []
    return sorted(found, key=_number, reverse=True)


def _number(entry: Path) -> int:
    return int(entry.stem.removeprefix("oarlock-"))
