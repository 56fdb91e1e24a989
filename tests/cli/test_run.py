import subprocess
import sys

import pytest
from torch.distributed.run import get_args_parser

from oarlock.cli import run_flags
from oarlock.cli.main import main
from oarlock.cli.run_nodes import find_nodes
from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError
from oarlock.launch.protocol import Rendezvous

VALUES = {
    "rdzv_backend": "c10d",
    "signals_to_handle": "SIGTERM",
    "start_method": "fork",
    "numa_binding": "node",
}
COLLECTIVE = {
    "collective_num_nodes": 2,
    "collective_global_address": "node0:29411",
    "collective_node_address": "node1",
    "collective_data_service_port": 29511,
}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
}


def nodes(flags, config=None, notes=None):
    args = run_flags.parse([*flags.split(), "train.py"])
    return find_nodes(args, config or ParallelConfig(), [] if notes is None else notes)


def test_every_spelling_of_every_torchrun_flag_is_taken():
    actions = [
        action for action in get_args_parser()._actions if action.option_strings and action.dest != "help"
    ]
    assert len(actions) > 20
    for action in actions:
        for spelling in action.option_strings:
            value = [] if action.nargs == 0 else [VALUES.get(action.dest, "1")]
            args = run_flags.parse([spelling, *value, "train.py", "--t", "-n"])
            assert getattr(args, action.dest), spelling
            assert (args.script, args.script_args) == ("train.py", ["--t", "-n"])


def test_abbreviations_work_and_values_keep_their_underscores():
    args = run_flags.parse(
        ["--nproc", "2", "--nnode=1", "--log_dir=my_logs", "--role", "a_b", "--", "-odd.py"]
    )
    assert (args.nproc_per_node, args.log_dir, args.role, args.script) == (2, "my_logs", "a_b", "-odd.py")


def test_a_static_range_of_nodes_means_its_maximum_as_in_torchrun():
    notes = []
    assert nodes("--nnodes 1:2", notes=notes).min_nodes == 2
    assert "c10d" in notes[0]


def test_flags_win_over_pet_variables(monkeypatch):
    for name, value in {"NPROC_PER_NODE": "3", "MAX_RESTARTS": "2", "STANDALONE": "1", "MODULE": "0"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    args = run_flags.parse(["--max-restarts=5", "train.py"])
    assert (args.nproc_per_node, args.max_restarts, args.standalone, args.module) == (3, 5, True, False)
    monkeypatch.setenv("PET_NNODES", "many")
    with pytest.raises(ConfigError, match="PET_NNODES: 'many'"):
        run_flags.parse(["train.py"])


@pytest.mark.parametrize(
    ("command", "quoted"),
    [
        ("", "give a script"),
        ("missing.py", "missing.py"),
        (".", "__main__.py"),
        ("-m no_such_module", "no_such_module"),
        ("-m train.py", "train.py"),
        ("--no-python train.py", "not executable"),
        ("-m --no-python train", "--no-python"),
        ("--bogus train.py", "--bogus"),
        ("-n 0 train.py", "'0'"),
        ("-n two train.py", "'two'"),
        ("--timeout nan train.py", "'nan'"),
        ("--tee 4 train.py", "'4'"),
        ("--nnodes 3:2 train.py", "'3:2'"),
        ("--nnodes 2 --node-rank 2 train.py", "--node-rank 2"),
        ("--nnodes 2 --standalone train.py", "--standalone"),
        ("--rdzv-backend etcd train.py", "'etcd'"),
        ("--rdzv-conf join_timeout=soon train.py", "'soon'"),
        ("--rdzv-endpoint host:99999 train.py", "99999"),
        ("--signals-to-handle SIGKILL train.py", "SIGKILL"),
        ("--report . train.py", "--report"),
        ("--log-dir train.py train.py", "cannot keep logs"),
        ("-n 3 --pp 2 train.py", "-n 3"),
    ],
)
def test_bad_usage_gets_one_line(tmp_path, monkeypatch, capfd, command, quoted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    try:
        code = main(["run", *command.split()])
    except SystemExit as stop:
        code = stop.code
    (line,) = capfd.readouterr().err.splitlines()
    assert code == 2
    assert quoted in line


def test_the_launcher_never_imports_torch_and_names_flags_without_effect():
    source = "import sys; from oarlock.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", source, "run", "--monitor-interval", "5", "--no-python", "true"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (
        0,
        "oarlock: --monitor-interval has no effect: exits are noticed at once\n",
    )


def test_one_node_stays_on_loopback():
    notes = []
    assert nodes("--master-addr node0 --master-port 1234", notes=notes) == Rendezvous(
        "127.0.0.1", store_port=1234
    )
    assert "loopback only" in notes[0]
    assert nodes("--rdzv-backend c10d --rdzv-endpoint localhost:0") == Rendezvous("localhost")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nnodes 2 --master-addr a", ("a", 29500, 0)),
        ("--nnodes 2 --node-rank 1 --master-addr [::1] --master-port 7", ("::1", 7, 1)),
        ("--nnodes 2 --node-rank 1 --rdzv-endpoint a:7", ("a", 7, 1)),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a", ("a", 29400, None)),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint [::1]", ("::1", 29400, None)),
    ],
)
def test_where_nodes_meet(flags, expected):
    found = nodes(flags)
    assert (found.host, found.port, found.node_rank) == expected


def test_the_configs_keys_say_the_same_as_the_flags():
    config = ParallelConfig(data=COLLECTIVE)
    found = nodes("", config)
    assert (found.host, found.port, found.max_nodes, found.node_rank) == ("node0", 29411, 2, None)
    assert (found.local_addr, found.store_port) == ("node1", 29511)
    with pytest.raises(ConfigError, match=r"--nnodes contradicts .*collective_num_nodes = 2"):
        nodes("--nnodes 3", config)


def test_under_srun_each_task_is_a_node_unless_flags_say_otherwise(monkeypatch):
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    found = nodes("")
    assert (found.host, found.max_nodes, found.node_rank, found.run_id) == ("127.0.0.1", 2, 1, "7")
    assert nodes("--master-port 1234").port == 1234
    assert nodes("--standalone") == nodes("--nnodes 1") == Rendezvous()
    with pytest.raises(ConfigError, match="SLURM_NTASKS=2"):
        nodes("--nnodes 3")
