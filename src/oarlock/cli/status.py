"""`oarlock status`."""

from datetime import timedelta

from oarlock.cli.usage import Parser
from oarlock.errors import OarlockError
from oarlock.launch.status import JobStatus, running_jobs
from oarlock.monitor.report import Reporter
from oarlock.monitor.wording import layout, numbered


def main(argv: list[str]) -> int:
    description = "Show where each rank of your jobs on this host is, and how long it has waited for others."
    Parser(prog="oarlock status", description=description).parse_args(argv)
    try:
        jobs = [_describe(job) for job in running_jobs()]
    except OSError as error:
        raise OarlockError(f"cannot list the running jobs: {error}") from None
    print("\n\n".join(jobs) or "no running jobs")
    return 0


def _describe(job: JobStatus | int) -> str:
    if isinstance(job, int):
        return f"launcher {job}: does not answer; it may be stopped"
    assignment, states = job.assignment, {state.rank: state for state in job.states}
    facts = [
        f"{numbered('rank', states)} of {assignment.world_size}",
        f"running for {timedelta(seconds=int(job.seconds))}",
    ]
    if assignment.node_count > 1:
        facts.append(f"node {assignment.node_rank} of {assignment.node_count}")
    if assignment.restarts:
        facts.append(f"restart {assignment.restarts}")
    headline = f"launcher {job.pid}: {job.title} ({', '.join(facts)})"
    return layout(headline, Reporter(states, show_hosts=False).overview())
