import pytest

from oarlock import ConfigError
from oarlock.config import load_config, resolve
from oarlock.config.environment import FileRendezvous, TcpRendezvous

MASTER = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
LAUNCHED = MASTER | {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "4",
    "SLURM_NTASKS": "9",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_STEP_NODELIST": "gpu[08-10]",
}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
POD = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_NPROC_PER_NODE": "auto"}


def runtime(environ, settings=None, **arguments):
    environ = {name: value for name, value in environ.items() if value is not None}
    return resolve(load_config(settings, {}), environ, **arguments)


def place(found):
    return found.global_rank, found.world_size, found.local_rank


@pytest.mark.parametrize("environ", [{}, {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}, {"RANK": ""}])
def test_alone(environ):
    found = runtime(environ)
    assert (found.mode, place(found), found.pipeline, found.collective) == ("single", (0, 1, 0), None, None)
    assert not found.process_group_launch and not found.is_local_bridge


def test_a_launched_rank_holds_one_replica():
    found = runtime(LAUNCHED, {"tensor.size": 2})
    assert (found.mode, place(found), found.rendezvous) == ("ddp", (3, 4, 1), TcpRendezvous("node0", 29500))
    assert (found.data_parallel_size, found.local_data_parallel_size) == (2, 1)
    assert found.process_group_launch


def test_the_local_bridge_stands_for_every_replica():
    found = runtime({"RANK": "0"}, {"data.size": 3, "pipeline.stage_count": 2})
    assert (place(found), found.local_data_parallel_size) == ((0, 6, 0), 3)
    assert found.is_local_bridge and not found.process_group_launch


@pytest.mark.parametrize(
    ("environ", "settings", "message"),
    [
        (LAUNCHED, {"mode": "single"}, '"single" means one rank, which contradicts WORLD_SIZE=4'),
        ({"RANK": "1"}, {"mode": "single"}, "RANK=1 must be 0 or unset"),
        ({"WORLD_SIZE": "1", "LOCAL_RANK": "1"}, {}, "LOCAL_RANK=1 must be 0 or unset, since WORLD_SIZE=1"),
        ({"LOCAL_RANK": "1"}, {"world_size": 2}, "LOCAL_RANK=1 must be 0 or unset"),
        ({"WORLD_SIZE": "1"}, {"data.size": 2}, "needs 2 ranks, which does not match WORLD_SIZE=1"),
        (LAUNCHED, {"world_size": 2}, "parallel.world_size = 2 does not match WORLD_SIZE=4"),
        (LAUNCHED, {"data.size": 3}, "needs 3 ranks, which does not match WORLD_SIZE=4"),
        (LAUNCHED | {"RANK": None}, {}, "WORLD_SIZE=4 needs RANK"),
        (LAUNCHED | {"RANK": "4"}, {}, "RANK=4 must be less than WORLD_SIZE=4"),
        (LAUNCHED | {"LOCAL_RANK": None}, {}, "WORLD_SIZE=4 needs LOCAL_RANK"),
        (LAUNCHED | {"LOCAL_WORLD_SIZE": "1"}, {}, "LOCAL_RANK=1 must be less than LOCAL_WORLD_SIZE=1"),
        (LAUNCHED | {"LOCAL_WORLD_SIZE": "8"}, {}, "LOCAL_WORLD_SIZE=8 cannot be more than WORLD_SIZE=4"),
        (LAUNCHED | {"MASTER_PORT": None}, {}, "need a rendezvous; set MASTER_PORT"),
        (LAUNCHED | {"MASTER_PORT": "70000"}, {}, "MASTER_PORT needs a port from 1 to 65535, not '70000'"),
        (LAUNCHED | {"WORLD_SIZE": "four"}, {}, "WORLD_SIZE='four' is not valid"),
        (LAUNCHED | {"WORLD_SIZE": "0"}, {}, "WORLD_SIZE='0' is not valid"),
        (LAUNCHED | {"RANK": "-1"}, {}, "RANK='-1' is not valid"),
        (SRUN | {"RANK": "1"}, {}, "RANK=1 contradicts SLURM_PROCID=4"),
        (MPIRUN | {"WORLD_SIZE": "2"}, {}, "WORLD_SIZE=2 contradicts OMPI_COMM_WORLD_SIZE=4"),
        (MPIRUN, {}, "mpirun passes a variable on with -x"),
        (POD | MASTER | {"WORLD_SIZE": "24", "RANK": "2"}, {}, "WORLD_SIZE=24 contradicts PET_NNODES=3"),
        (POD | MASTER | {"PET_NPROC_PER_NODE": "8"}, {}, "`oarlock run SCRIPT`"),
    ],
)
def test_a_contradiction_is_refused(environ, settings, message):
    with pytest.raises(ConfigError) as caught:
        runtime(environ, settings)
    assert message in str(caught.value)


def test_arguments_take_the_place_of_variables():
    assert place(runtime({}, rank=1, world_size=2, has_store=True)) == (1, 2, 1)
    assert place(runtime({}, {"world_size": 2}, rank=1, has_store=True)) == (1, 2, 1)
    assert place(runtime(LAUNCHED, rank=3, world_size=4)) == (3, 4, 1)
    assert place(runtime(LAUNCHED, world_size=1)) == (0, 1, 0)
    with pytest.raises(ConfigError, match="rank='1' is not valid"):
        runtime({}, rank="1", world_size=2)


def test_the_collective_settings_are_a_rendezvous():
    nodes = {"num_nodes": 2, "global_address": "a:1", "node_address": "b", "data_service_port": 2}
    table = {f"data.collective_{key}": value for key, value in nodes.items()}
    assert runtime(LAUNCHED | dict.fromkeys(MASTER), table).rendezvous == TcpRendezvous("a", 2)
    assert runtime({}, table | {"data.size": 6}).local_data_parallel_size == 3


def test_a_task_of_srun():
    found = runtime(SRUN)
    assert (place(found), found.local_world_size, found.rendezvous.host) == ((4, 5, 0), 1, "gpu08")
    assert runtime(SRUN | {"SLURM_STEP_ID": "1"}).rendezvous.port != found.rendezvous.port
    assert runtime(SRUN | {"MASTER_PORT": "1234", "RANK": "4"}).rendezvous == TcpRendezvous("gpu08", 1234)


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["sbatch", "salloc", "srun --pty", "one task"],
)
def test_a_shell_or_a_lone_task_in_a_slurm_job_waits_for_nobody(environ):
    assert runtime(environ).world_size == 1
    assert runtime(environ, {"world_size": 2}).is_local_bridge


def test_a_launchers_ranks_ignore_the_variables_that_it_inherited():
    assert place(runtime(SRUN | MPIRUN | POD | LAUNCHED | {"TORCHELASTIC_RUN_ID": "x"})) == (3, 4, 1)


def test_a_task_of_mpirun():
    assert place(runtime(MPIRUN | MASTER)) == place(runtime(MPIRUN | SRUN)) == (3, 4, 1)
    hydra = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    assert place(runtime(hydra | MASTER)) == (3, 4, 1)
    one_host = {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "PMIX_SERVER_TMPDIR": "/job", "PMIX_NAMESPACE": "9"}
    assert runtime(MPIRUN | one_host).rendezvous == FileRendezvous("/job/oarlock-store-9")


@pytest.mark.parametrize(
    "variables",
    [MASTER | {"WORLD_SIZE": "3", "RANK": "2"}, {"PET_MASTER_ADDR": "node0", "PET_MASTER_PORT": "29500"}],
    ids=["PyTorchJob", "TrainJob"],
)
def test_a_kubeflow_pod(variables):
    found = runtime(POD | variables)
    assert (place(found), found.rendezvous) == ((2, 3, 0), TcpRendezvous("node0", 29500))
