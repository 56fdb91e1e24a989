"""`oarlock status`."""

from datetime import timedelta

from oarlock.cli.usage import Parser
from oarlock.errors import OarlockError
from oarlock.launch.status import JobStatus, running_jobs
from oarlock.monitor.wording import Narrator, layout, numbered


def main(argv: list[str]) -> int:
    description = "Show where each rank of your jobs on this host is, and how long it has waited for others."
    Parser(prog="oarlock status", description=description).parse_args(argv)
    try:
        pictures = [_picture(job) for job in running_jobs()]
    except OSError as error:
        raise OarlockError(f"cannot list the running jobs: {error}") from None
    print("\n\n".join(pictures) or "no running jobs")
    return 0


def _picture(job: JobStatus | int) -> str:
    if isinstance(job, int):
        return f"launcher {job}: does not answer; it may be stopped"
    placement = job.placement
    facts = [
        f"{numbered('rank', job.states)} of {placement.world_size}",
        f"running for {timedelta(seconds=int(job.seconds))}",
    ]
    if placement.node_count > 1:
        facts.append(f"node {placement.node_rank} of {placement.node_count}")
    if placement.restarts:
        facts.append(f"restart {placement.restarts}")
    headline = f"launcher {job.pid}: {job.title} ({', '.join(facts)})"
    return layout(headline, Narrator(job.states, show_hosts=False).picture())
