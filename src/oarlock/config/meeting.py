"""Where the ranks of a job find their store."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from oarlock.config import slurm
from oarlock.config.address import parse_host, parse_port
from oarlock.config.environment import Placement
from oarlock.config.schema import Collective
from oarlock.errors import ConfigError


@dataclass(frozen=True)
class TcpMeeting:
    host: str
    port: int
    served: bool = False
    """The launcher serves the store. Otherwise rank 0 does."""


@dataclass(frozen=True)
class FileMeeting:
    path: str


Meeting = TcpMeeting | FileMeeting


def find_meeting(environ: Mapping[str, str], placement: Placement, collective: Collective | None) -> Meeting:
    prefix = "PET_" if placement.scheduler == "kubeflow" and not environ.get("MASTER_ADDR") else ""
    host_text, port_text = (environ.get(f"{prefix}MASTER_{part}", "").strip() for part in ("ADDR", "PORT"))
    host = parse_host(host_text, f"{prefix}MASTER_ADDR") if host_text else None
    port = parse_port(port_text, f"{prefix}MASTER_PORT") if port_text else None
    if host and port:
        return TcpMeeting(host, port, environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    if collective:
        return TcpMeeting(collective.host, collective.data_service_port)
    if placement.scheduler == "mpi" and (path := _mpirun_file(environ, placement)):
        return FileMeeting(path)
    if placement.scheduler and (place := slurm.meeting_place(environ)):
        return TcpMeeting(host or place[0], port or place[1])
    if placement.scheduler and host:
        return TcpMeeting(host, 29500)
    missing = " and ".join(
        name for name, value in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if not value
    )
    how = " (mpirun passes a variable on with -x)" if placement.scheduler == "mpi" else ""
    raise ConfigError(
        f"{placement.size} ranks need a place to meet; set {missing} for rank 0's host{how}, "
        "pass init() a store, or set the four parallel.data.collective_* keys"
    )


def _mpirun_file(environ: Mapping[str, str], placement: Placement) -> str | None:
    """On one host, a file in the folder that mpirun makes for the job and removes after it."""
    folder, job = environ.get("PMIX_SERVER_TMPDIR"), environ.get("PMIX_NAMESPACE")
    one_host = placement.size and placement.local_size and placement.size.value == placement.local_size.value
    return os.path.join(folder, f"oarlock-store-{job}") if folder and job and one_host else None
