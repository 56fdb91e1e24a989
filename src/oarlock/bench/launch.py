"""Start-up, restart, memory and idle cost, beside torchrun and torch.multiprocessing.spawn."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import psutil

from oarlock.errors import OarlockError

_LAUNCHERS = {"oarlock": ("-m", "oarlock", "run"), "torchrun": ("-m", "torch.distributed.run")}
_CASES = ("start", "restart", "hold", "spawn")
_TIME_LIMIT = 600
_IDLE_SECONDS = 5
_WARM_CALLS = 10


@dataclass(frozen=True)
class Figure:
    """The medians of one measure, for which less is better."""

    name: str
    unit: str
    oarlock: float
    peer: float
    peer_name: str = "torchrun"

    @property
    def ratio(self) -> float | None:
        return self.peer / self.oarlock if self.oarlock and self.peer else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=_count, nargs="+", default=[2, 8], help="job sizes (default: 2 8)")
    parser.add_argument("--repeats", type=_count, default=3, help="runs of each case (default: 3)")
    parser.add_argument(
        "--only", choices=_CASES, nargs="+", default=_CASES, help="cases; `hold` is memory and idle load"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def run(args: argparse.Namespace) -> None:
    figures = []
    for figure in _figures(args.only, args.ranks, args.repeats):
        print(f"measured: {figure.name}", file=sys.stderr)
        figures.append(figure)
    if args.json:
        print(json.dumps([asdict(figure) | {"ratio": figure.ratio} for figure in figures], indent=2))
    else:
        _print_table(figures)


def _print_table(figures: list[Figure]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(title, justify="right") for title in ("Oarlock", "Peer", "Peer / Oarlock"))
    table = Table("", *numbers, "Peer is", box=None)
    for figure in figures:
        values = (
            f"{value:.{0 if value >= 100 else 2}f} {figure.unit}" for value in (figure.oarlock, figure.peer)
        )
        table.add_row(figure.name, *values, f"{figure.ratio:.1f}x" if figure.ratio else "", figure.peer_name)
    Console(width=None if sys.stdout.isatty() else 120).print(table)


def _figures(cases: list[str], sizes: list[int], repeats: int) -> Iterator[Figure]:
    if "start" in cases:
        for ranks in sizes:
            ((ours, peer),) = _medians(partial(_start_to_exit, ranks), repeats)
            yield Figure(f"start to exit, {ranks} ranks", "s", ours, peer)
    if "restart" in cases:
        ((ours, peer),) = _medians(_fault_to_next_step, repeats)
        yield Figure("fault to the next step, 2 ranks", "s", ours, peer)
    if "hold" in cases:
        memory, load = _medians(partial(_memory_and_idle_load, max(sizes)), repeats)
        yield Figure(f"total memory (PSS), {max(sizes)} ranks", "MB", *memory)
        yield Figure(f"idle launcher, {max(sizes)} ranks", "% of a core", *load)
    if "spawn" in cases:
        yield from _spawn_figures(repeats)


def _medians(measure: Callable[[str], list[float]], repeats: int) -> list[tuple[float, float]]:
    """Ours and torchrun's for each value that `measure` gives. They take turns, to share any noise."""
    runs = [[measure(launcher) for launcher in _LAUNCHERS] for _ in range(repeats)]
    ours, peers = (map(statistics.median, zip(*side, strict=True)) for side in zip(*runs, strict=True))
    return list(zip(ours, peers, strict=True))


@contextmanager
def _job(launcher: str, ranks: int, scenario: str, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the job, and on the way out waits for it to succeed."""
    script = shutil.copy(Path(__file__).with_name("launch_job.py"), folder)
    flags, environ = ["--standalone", f"--nproc-per-node={ranks}"], dict(os.environ)
    if scenario == "fault":
        flags.append("--max-restarts=1")
        if launcher == "torchrun":
            # Without this, most of torchrun's restarts meet stale keys in the store and never recover.
            environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [sys.executable, *_LAUNCHERS[launcher], *flags, str(script), scenario, str(folder)]
    log = folder / "log"
    with log.open("wb") as output:
        job = subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield job
        _wait(job)
    finally:
        job.terminate()
        job.wait()
    if job.returncode:
        raise OarlockError(f"the job failed under {launcher}:\n{log.read_text(errors='replace')[-2000:]}")


def _wait(job: subprocess.Popen[bytes]) -> None:
    # Popen.wait with a timeout polls up to 50 ms apart, which would show in the figures.
    limit = threading.Timer(_TIME_LIMIT, job.terminate)
    limit.start()
    try:
        job.wait()
    finally:
        limit.cancel()


def _start_to_exit(ranks: int, launcher: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with _job(launcher, ranks, "step", Path(folder)):
            pass
        return [time.perf_counter() - start]


def _fault_to_next_step(launcher: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        with _job(launcher, 2, "fault", Path(folder)):
            pass
        fault, recovered = (float(Path(folder, name).read_text()) for name in ("fault", "recovered"))
        return [recovered - fault]


def _memory_and_idle_load(ranks: int, launcher: str) -> list[float]:
    """The memory of the launcher and all below it, and the load of all that are not ranks."""
    with tempfile.TemporaryDirectory() as name, _job(launcher, ranks, "hold", folder := Path(name)) as job:
        deadline = time.monotonic() + _TIME_LIMIT
        while len(pids := {int(path.suffix[1:]) for path in folder.glob("rank.*")}) < ranks:
            if job.poll() is not None or time.monotonic() > deadline:
                raise OarlockError(f"the job did not start under {launcher}:\n{(folder / 'log').read_text()}")
            time.sleep(0.1)
        family = [root := psutil.Process(job.pid), *root.children(recursive=True)]
        usage = [process.memory_full_info() for process in family]
        memory = sum(getattr(one, "pss", one.uss) for one in usage) / 1e6  # Only Linux has PSS.

        def busy() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in family if process.pid not in pids)

        before = busy()
        time.sleep(_IDLE_SECONDS)
        load = 100 * (busy() - before) / _IDLE_SECONDS
        (folder / "measured").touch()
    return [memory, load]


def _spawn_figures(repeats: int) -> Iterator[Figure]:
    from torch.multiprocessing.spawn import spawn as torch_spawn

    from oarlock.bench.launch_job import add_ranks, join_and_add_ranks
    from oarlock.launch.spawn import spawn

    def milliseconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start)

    ours = partial(spawn, add_ranks, 2, timeout=_TIME_LIMIT)
    first, warm, peers = milliseconds(ours), [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            peers.append(milliseconds(partial(torch_spawn, join_and_add_ranks, (2, f"{folder}/store"), 2)))
        warm += [milliseconds(ours) for _ in range(_WARM_CALLS)]
    peer = statistics.median(peers), "torch.multiprocessing.spawn"
    yield Figure("spawn, first call, 2 ranks", "ms", first, *peer)
    yield Figure("spawn, warm, 2 ranks", "ms", statistics.median(warm), *peer)
