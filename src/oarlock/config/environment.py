"""What a launcher or a scheduler has told this process about its place in the job, and the rendezvous."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from oarlock.config import slurm
from oarlock.config.address import parse_host, parse_port
from oarlock.config.schema import CollectiveConfig
from oarlock.config.tables import excerpt
from oarlock.errors import ConfigError


@dataclass(frozen=True)
class Number:
    """A value that remembers who gave it, for errors to quote."""

    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


@dataclass(frozen=True)
class RankVariables:
    rank: Number | None = None
    size: Number | None = None
    local_rank: Number | None = None
    local_size: Number | None = None
    scheduler: str | None = None
    """"slurm", "mpi" or "kubeflow", if that started this very process."""


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI


def read_number(environ: Mapping[str, str], name: str, least: int = 0) -> Number | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) >= least):
        raise ConfigError(
            f"{name}={excerpt(repr(environ[name]))} is not valid; give a whole number, {least} or more"
        )
    return Number(name, int(text))


def read_rank_variables(environ: Mapping[str, str]) -> RankVariables:
    """PyTorch's variables, completed by those of the scheduler whose task this process is."""
    variables = _read(environ, _TORCH)
    # A launcher's ranks inherit the variables that the scheduler gave to the launcher.
    if "TORCHELASTIC_RUN_ID" in environ:
        return variables
    task = _scheduler_task(environ)
    if task is None:
        return _kubeflow_pod(environ, variables)
    agreed = {}
    for field in fields(RankVariables)[:-1]:
        ours, theirs = getattr(variables, field.name), getattr(task, field.name)
        # With one visible device a task, people rightly set LOCAL_RANK=0 everywhere.
        if ours and theirs and ours.value != theirs.value and field.name in ("rank", "size"):
            raise ConfigError(f"{ours} contradicts {theirs}; unset {ours.name}, or make them agree")
        agreed[field.name] = ours or theirs
    return replace(task, **agreed)


def _read(environ: Mapping[str, str], names: tuple[str, ...], scheduler: str | None = None) -> RankVariables:
    rank, size, local_rank, local_size = names
    return RankVariables(
        read_number(environ, rank),
        read_number(environ, size, least=1),
        read_number(environ, local_rank),
        read_number(environ, local_size, least=1),
        scheduler,
    )


def _scheduler_task(environ: Mapping[str, str]) -> RankVariables | None:
    # mpirun comes first: inside a Slurm job, Slurm's variables describe mpirun's daemons.
    if _OPEN_MPI[0] in environ:
        task = _read(environ, _OPEN_MPI, "mpi")
    elif _HYDRA[2] in environ:
        task = _read(environ, _HYDRA, "mpi")
    elif slurm.is_task(environ):
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
        here = slurm.tasks_on_node(environ)
        task = RankVariables(
            read_number(environ, "SLURM_PROCID"),
            read_number(environ, size, least=1),
            read_number(environ, "SLURM_LOCALID"),
            Number("SLURM_STEP_TASKS_PER_NODE", here) if here else None,
            "slurm",
        )
    else:
        return None
    # A lone task is only a place to run in, and may start ranks of its own.
    return task if task.size and task.size.value > 1 else None


def _kubeflow_pod(environ: Mapping[str, str], variables: RankVariables) -> RankVariables:
    """Kubeflow numbers its pods in torchrun's PET_ variables. Without a launcher, each pod is one rank."""
    if variables.local_rank or not environ.get("PET_NNODES", "").isdecimal():
        return variables
    pod, pods = read_number(environ, "PET_NODE_RANK"), read_number(environ, "PET_NNODES", least=1)
    if not pod or not pods or (pods.value == 1 and not variables.size):
        return variables
    each = environ.get("PET_NPROC_PER_NODE", "")
    asked = Number("PET_NPROC_PER_NODE", int(each) if each.isdecimal() else 1)
    one = Number("ranks in this pod", 1)
    for given, actual in ((asked, one), (variables.size, pods), (variables.rank, pod)):
        if given and given.value != actual.value:
            raise ConfigError(
                f"{given} contradicts {actual}: without a launcher, each pod runs one rank. "
                "Make the pod's command `oarlock run SCRIPT`"
            )
    return RankVariables(
        variables.rank or pod, variables.size or pods, Number("LOCAL_RANK", 0), one, "kubeflow"
    )


@dataclass(frozen=True)
class TcpRendezvous:
    host: str
    port: int
    served: bool = False
    """The launcher serves the store. Otherwise rank 0 does."""


@dataclass(frozen=True)
class FileRendezvous:
    path: str


StoreRendezvous = TcpRendezvous | FileRendezvous


def find_rendezvous(
    environ: Mapping[str, str], variables: RankVariables, collective: CollectiveConfig | None
) -> StoreRendezvous:
    prefix = "PET_" if variables.scheduler == "kubeflow" and not environ.get("MASTER_ADDR") else ""
    host_text, port_text = (environ.get(f"{prefix}MASTER_{part}", "").strip() for part in ("ADDR", "PORT"))
    host = parse_host(host_text, f"{prefix}MASTER_ADDR") if host_text else None
    port = parse_port(port_text, f"{prefix}MASTER_PORT") if port_text else None
    if host and port:
        return TcpRendezvous(host, port, environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    if collective:
        return TcpRendezvous(collective.host, collective.data_service_port)
    if variables.scheduler == "mpi" and (path := _mpirun_file(environ, variables)):
        return FileRendezvous(path)
    if variables.scheduler and (place := slurm.rendezvous_endpoint(environ)):
        return TcpRendezvous(host or place[0], port or place[1])
    if variables.scheduler and host:
        return TcpRendezvous(host, 29500)
    missing = " and ".join(
        name for name, value in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if not value
    )
    how = " (mpirun passes a variable on with -x)" if variables.scheduler == "mpi" else ""
    raise ConfigError(
        f"{variables.size} ranks need a rendezvous; set {missing} for rank 0's host{how}, "
        "pass init() a store, or set the four parallel.data.collective_* keys"
    )


def _mpirun_file(environ: Mapping[str, str], variables: RankVariables) -> str | None:
    """On one host, a file in the folder that mpirun makes for the job and removes after it."""
    folder, job = environ.get("PMIX_SERVER_TMPDIR"), environ.get("PMIX_NAMESPACE")
    one_host = variables.size and variables.local_size and variables.size.value == variables.local_size.value
    return os.path.join(folder, f"oarlock-store-{job}") if folder and job and one_host else None
