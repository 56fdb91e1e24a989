"""Slurm's host lists, and the rendezvous of a job step."""

import itertools
import re
from collections.abc import Iterator, Mapping

from oarlock.config.tables import excerpt
from oarlock.errors import ConfigError

# Step ids from here up stand for the batch script and salloc's shell, which are not one task of many.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_task(environ: Mapping[str, str]) -> bool:
    """Whether srun started this process. A batch script also has SLURM_PROCID and SLURM_NTASKS."""
    if "SLURM_PROCID" not in environ or "SLURM_PTY_PORT" in environ:
        return False
    step = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID")
    if step is None:
        return environ["SLURM_PROCID"] != "0"
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def expand_hosts(hosts: str) -> list[str]:
    """The names in a list such as "gpu[01-03,07],rack[1-2]n[1-2]", in order."""
    entry = r"(?:[^,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    if not re.fullmatch(f"{entry}(?:,{entry})*", hosts):
        raise ConfigError(
            f"{excerpt(repr(hosts))} is not a Slurm host list; set MASTER_ADDR to the first node"
        )
    names: list[str] = []
    for pattern in re.findall(entry, hosts):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [list(_numbers(piece)) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        names.extend(map("".join, itertools.product(*choices)))
    return names


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def tasks_on_node(environ: Mapping[str, str]) -> int | None:
    """This node's entry in a list of task counts such as "2(x3),1"."""
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    nodes = [
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
        for _ in range(int(times or 1))
    ]
    node = environ.get("SLURM_NODEID", "")
    return nodes[int(node)] if node.isdecimal() and int(node) < len(nodes) else None


def rendezvous_endpoint(environ: Mapping[str, str]) -> tuple[str, int] | None:
    """The step's first node, and a port that differs between the jobs and steps which may share it."""
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    hosts = next((expand_hosts(environ[name]) for name in lists if environ.get(name)), None)
    if not hosts:
        return None
    job, step = (
        int(text) if (text := environ.get(name, "")).isdecimal() else 0
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    # Below the ports that Linux hands out by itself, and below PyTorch's customary 29400 and 29500.
    return hosts[0], 20000 + (job * 97 + step) % 9000
