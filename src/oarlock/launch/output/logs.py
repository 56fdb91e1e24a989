"""Log files, laid out as torchrun lays them out."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from oarlock.errors import ConfigError
from oarlock.launch.output.lines import Lines
from oarlock.launch.output.sink import StdStream, write_all
from oarlock.monitor.state import RankState


@dataclass(frozen=True)
class Selection:
    """The value of `--redirects` or `--tee`: 1 for stdout plus 2 for stderr, for all ranks or for some."""

    for_all: int = 0
    by_rank: dict[int, int] = field(default_factory=dict)

    def has(self, local_rank: int, stream: StdStream) -> bool:
        return bool(self.by_rank.get(local_rank, self.for_all) & (1 if stream == "stdout" else 2))

    def __bool__(self) -> bool:
        return bool(self.for_all or any(self.by_rank.values()))


@dataclass(frozen=True)
class LogOptions:
    folder: str | None = None
    redirects: Selection = Selection()
    tee: Selection = Selection()
    shown_ranks: frozenset[int] | None = None
    filters: dict[StdStream, list[str]] = field(default_factory=dict)
    """Lines that contain one of these are also gathered in one file."""

    @property
    def wants_files(self) -> bool:
        return bool(self.redirects or self.tee or any(self.filters.values()))


class LogFiles:
    """`FOLDER/RUN_ID_xxxx/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}`. Methods may block."""

    def __init__(self, options: LogOptions, run_id: str) -> None:
        self._options = options
        is_null = options.folder == os.devnull
        self.is_kept = not is_null and bool(options.folder or options.wants_files)
        base = None if is_null else options.folder or None
        try:
            if base:
                os.makedirs(base, exist_ok=True)
            prefix = f"{run_id.replace(os.sep, '_')}_" if base else "oarlock_"
            self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=base)).absolute()
        except OSError as error:
            raise ConfigError(
                f"cannot keep logs in {base or 'a temporary folder'}: {error.strerror}"
            ) from None
        self._attempt = self.folder
        self._files: dict[tuple[int | None, StdStream], BinaryIO] = {}
        self._lines: dict[tuple[int, StdStream], Lines] = {}

    def begin_attempt(self, attempt: int, nproc: int) -> None:
        self._close_files()
        self._attempt = self.folder / f"attempt_{attempt}"
        for local_rank in range(nproc):
            (self._attempt / str(local_rank)).mkdir(parents=True)

    def error_file(self, attempt: int, local_rank: int) -> Path:
        return self.folder / f"attempt_{attempt}" / str(local_rank) / "error.json"

    def open(self, local_rank: int, stream: StdStream, prefix: bytes) -> None:
        options = self._options
        if not self.is_kept:
            return
        if options.redirects.has(local_rank, stream) or options.tee.has(local_rank, stream):
            self._files[local_rank, stream] = open(self._attempt / str(local_rank) / f"{stream}.log", "ab", 0)  # noqa: SIM115
        if options.filters.get(stream):
            if (None, stream) not in self._files:
                self._files[None, stream] = open(self._attempt / f"filtered_{stream}.log", "ab", 0)  # noqa: SIM115
            self._lines[local_rank, stream] = Lines(prefix)

    def write(self, local_rank: int, stream: StdStream, data: bytes) -> None:
        if file := self._files.get((local_rank, stream)):
            write_all(file.fileno(), data)
        if lines := self._lines.get((local_rank, stream)):
            wanted = [os.fsencode(text) for text in self._options.filters[stream]]
            for line in lines.feed(data).splitlines(keepends=True):
                if any(text in line[len(lines.prefix) :] for text in wanted):
                    write_all(self._files[None, stream].fileno(), line)

    def record(self, local_rank: int, state: RankState) -> None:
        """Keeps the traceback that the rank left to the launcher, where torchrun's users look for it."""
        ending = state.ending
        if not (self.is_kept and ending and ending.traceback):
            return
        self.write(local_rank, "stderr", ending.traceback.encode() + b"\n")
        if not (file := self._attempt / str(local_rank) / "error.json").exists():
            file.write_text(elastic_error(ending.summary, ending.traceback, ending.at))

    def close(self) -> None:
        self._close_files()
        if not self.is_kept:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _close_files(self) -> None:
        files, self._files, self._lines = self._files, {}, {}
        for file in files.values():
            file.close()


def elastic_error(message: str, details: str, at: float) -> str:
    """The contents of a TORCHELASTIC_ERROR_FILE."""
    extra = {"py_callstack": details, "timestamp": str(int(at))}
    return json.dumps({"message": {"message": message, "extraInfo": extra}})
