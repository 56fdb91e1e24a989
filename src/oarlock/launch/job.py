"""What to run, and where this node's ranks stand among all of them."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from oarlock.errors import ConfigError

FAILURE_GRACE = 5.0


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    stall_after: float = 60.0
    wait: float = math.inf
    """For one wait of one rank."""
    total: float = math.inf
    """For the whole of an attempt."""
    grace_after_signal: float = 30.0
    grace_after_failure: float = FAILURE_GRACE


@dataclass(frozen=True)
class Job:
    target: Callable[[int], Callable[..., object] | list[str]]
    """Gives each local rank's work: a picklable callable, or the command line of a program."""
    nproc: int
    env: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    cwd: str = field(default_factory=os.getcwd)
    path_first: Sequence[str] = ()
    """Folders to put first on the ranks' `sys.path`."""
    fresh: bool = False
    """Each rank is a new interpreter."""
    title: Sequence[str] = ()
    """Names the job in `ps` and `oarlock status`."""
    limits: Limits = Limits()
    run_id: str = "none"
    role: str = "default"
    max_restarts: int = 0
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    share_stdin: bool = False
    files: Callable[[int], Sequence[int]] = lambda local_rank: ()
    """Descriptors for each local rank, which its callable gets as arguments."""


class Placement(Struct, frozen=True):
    world_size: int
    master_addr: str
    master_port: int
    first_rank: int = 0
    node_rank: int = 0
    node_count: int = 1
    restarts: int = 0


def with_thread_default(env: dict[str, str], nproc: int) -> dict[str, str]:
    """As under torchrun, several ranks get one thread each unless the user says otherwise.

    `init()` sees from the second variable that it may share out the cores.
    """
    if nproc > 1 and "OMP_NUM_THREADS" not in env:
        return env | {"OMP_NUM_THREADS": "1", "OARLOCK_DEFAULT_THREADS": "1"}
    return env


def rank_environment(job: Job, placement: Placement, local_rank: int) -> dict[str, str]:
    """The job's environment, and torchrun's variables."""
    rank = placement.first_rank + local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": placement.node_rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_WORLD_SIZE": job.nproc,
        "ROLE_WORLD_SIZE": placement.world_size,
        "GROUP_WORLD_SIZE": placement.node_count,
        "ROLE_NAME": job.role,
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": placement.master_port,
        "TORCHELASTIC_RESTART_COUNT": placement.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": job.env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if job.virtual_local_rank:
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": visible_device(job.env, local_rank)}
    return job.env | {name: str(value) for name, value in variables.items()}


def visible_device(env: dict[str, str], local_rank: int) -> str:
    if "CUDA_VISIBLE_DEVICES" not in env:
        return str(local_rank)
    devices = env["CUDA_VISIBLE_DEVICES"].split(",")
    if local_rank >= len(devices):
        raise ConfigError(
            f"--virtual-local-rank needs a device for local rank {local_rank}, "
            f"but CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']!r} has fewer; start fewer ranks"
        )
    return devices[local_rank].strip()
