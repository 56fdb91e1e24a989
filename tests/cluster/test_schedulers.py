"""Under a real Slurm and a real mpirun, with no flags or variables of ours."""

import re
import shutil
from pathlib import Path

import pytest
from support.slurm import slurm

pytestmark = pytest.mark.cluster

REPORT = Path(__file__).parent / "scripts" / "report.py"
DOCS = Path(__file__).parents[2] / "docs" / "clusters.md"
MPIRUN = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2


@pytest.fixture(params=["loopback", "two hosts"])
def under_slurm(request, hosts, tmp_path):
    with slurm(tmp_path / "slurm", [hosts[0]] * 2 if request.param == "loopback" else hosts) as command:
        yield command


def places(output):
    return sorted(re.findall(r"rank (\d) of (\d), local (\d), on \w+: sum (\d+)", output))


TWO_BY_TWO = [(str(rank), "4", str(rank % 2), "10") for rank in range(4)]


def test_the_sbatch_file_in_the_docs(under_slurm, start, tmp_path):
    (script,) = re.findall(r"```sh\n(#!.*?)```", DOCS.read_text(), re.DOTALL)
    (tmp_path / "job.sh").write_text(script)
    shutil.copy(REPORT, tmp_path / "train.py")

    start(under_slurm("sbatch", "job.sh")).end()
    # Not `sbatch --wait`, which looks only every half minute.
    start(under_slurm("sh", "-c", "while squeue --noheader | grep -q .; do sleep 0.2; done")).end()

    assert places((tmp_path / "slurm-1.out").read_text()) == TWO_BY_TWO
    assert "JobState=COMPLETED" in start(under_slurm("scontrol", "show", "job", 1)).end()


def test_init_as_a_task_of_srun(under_slurm, start):
    job = start(under_slurm("srun", "--nodes=2", "--ntasks-per-node=2", "python", REPORT))
    assert places(job.end()) == TWO_BY_TWO


def test_init_as_a_task_of_mpirun(hosts, start):
    output = start(hosts[0].command(*MPIRUN, "python", REPORT)).end()
    assert places(output) == [("0", "2", "0", "3"), ("1", "2", "1", "3")]
    assert output.count("over shm\n") == 2


def test_a_variable_that_contradicts_mpirun_is_an_error(hosts, start):
    output = start(hosts[0].command(*MPIRUN, "-x", "WORLD_SIZE=3", "python", REPORT)).end(succeeds=False)
    assert "WORLD_SIZE=3 contradicts OMPI_COMM_WORLD_SIZE=2" in output
