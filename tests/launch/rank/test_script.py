"""A forked rank against a fresh `python script.py`."""

import gzip
import subprocess
import sys
import zipfile

import pytest
from support.launching import warm_environment, write

from oarlock.launch.rank.script import Script

FACTS = """
    import sys, threading, signal, io
    print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
    print(sorted(globals()))
    print(sys.modules["__main__"].__dict__ is globals(), type(__builtins__), type(__loader__))
    print(threading.enumerate() == [threading.main_thread()], signal.getsignal(signal.SIGTERM))
    print(sys.stdout.name, sys.stdout.mode, sys.stdout.seekable(), sys.stdout is sys.__stdout__)
"""


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"], ["-m", "package"]])
def test_the_script_sees_what_python_would_show_it(job, tmp_path, command):
    write(tmp_path / "train.py", FACTS)
    write(tmp_path / "package/__main__.py", FACTS)
    write(tmp_path / "package/__init__.py", "")
    fresh = subprocess.run(
        [sys.executable, "-u", *command, "-x", "a b"],
        cwd=tmp_path,
        env=warm_environment(),
        capture_output=True,
        text=True,
    )
    script = Script(command[-1], ("-x", "a b"), is_module=len(command) > 1)
    assert job("", 1, script=script).succeeded().stdout() == fresh.stdout != ""


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "1 / 0"])
def test_nothing_that_python_finishes_at_exit_is_skipped(job, tmp_path, ending):
    source = f"""
        import atexit, gzip, tempfile
        plain = open("plain", "w"); plain.write("kept")
        packed = gzip.open("packed", "wt"); packed.write("kept")
        torch.held = open("held", "w"); torch.held.write("kept")
        scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=".")
        class Noisy(torch.nn.Module):
            def __del__(self, write=os.write): write(1, b"finalizer\\n")
        noisy = Noisy()
        torch.keeps_the_globals_alive = Noisy
        atexit.register(print, "hook")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"from_c", b"w")))
        {ending}
    """
    assert job(source, 1).stdout().split() == ["thread", "hook", "finalizer"]
    assert [(tmp_path / name).read_text() for name in ("plain", "held", "from_c")] == ["kept"] * 3
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"kept"
    assert not list(tmp_path.glob("scratch*"))


def test_a_script_without_functions_closes_its_archive(job, tmp_path):
    job(
        "import zipfile; archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('kept', '')", 1
    ).succeeded()
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.namelist() == ["kept"]


def test_ranks_have_their_own_rng_state(job):
    run = job("import numpy, random; print(torch.rand(1).item(), numpy.random.rand(), random.random())")
    assert len({*run.stdout(0).split(), *run.stdout(1).split()}) == 6


def test_the_scripts_own_exception_hook_runs(job):
    source = "sys.excepthook = lambda kind, *_: print('mine', kind.__name__); 1 / 0"
    assert job(source, 1).failed("exception", [0]).stdout() == "mine ZeroDivisionError\n"


def test_a_syntax_error_is_reported_with_its_line(job):
    job("def broken(:", 1).failed("exception", [0], "SyntaxError", 'train.py", line 4')


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("spawn", "forkserver"))]
)
def test_loader_workers_start_by_any_method(job, method):
    source = f"""
        class Row:
            value = 3
        class Rows:
            def __len__(self): return 2
            def __getitem__(self, index): return Row()
        if __name__ == "__main__":
            options = dict(num_workers=1, collate_fn=list, multiprocessing_context="{method}")
            print([batch[0].value for batch in torch.utils.data.DataLoader(Rows(), **options)])
    """
    assert job(source, 1).succeeded().stdout() == "[3, 3]\n"


@pytest.mark.heavy
def test_a_parallel_operation_works_after_the_fork(launch, tmp_path):
    source = """
        import sys
        assert "torch" in sys.modules
        import torch
        print(torch.get_num_threads(), torch.ones(4_000_000).sum().item())
    """
    run = launch(write(tmp_path / "train.py", source), env={"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false"})
    assert run.ends().stdout == "2 4000000.0\n"


def test_a_module_beside_the_script_wins_over_a_preloaded_one(job, tmp_path):
    write(tmp_path / "sympy.py", "mine = True")
    job("import sympy; assert sympy.mine", 1, prelude="").succeeded()


@pytest.mark.heavy
def test_a_variable_that_the_source_does_not_show_still_takes_effect(job):
    source = """
        import os; os.environ["aten_cpu_capability".upper()] = "default"
        import sys
        was_loaded = "torch" in sys.modules
        import torch.distributed as dist, oarlock.transport
        dist.init_process_group()
        print(was_loaded, oarlock.transport.transport_of(dist.group.WORLD))
    """
    run = job(source, 2, prelude="").succeeded()
    assert run.stdout() == "False shm\n"
    assert "starts again in a fresh interpreter" in run.stderr()


@pytest.mark.heavy
def test_a_fresh_rank_whose_first_import_is_ours_gets_shared_memory(job):
    source = """
        import oarlock.transport, torch.distributed as dist
        dist.init_process_group()
        assert oarlock.transport.transport_of(dist.group.WORLD) == "shm"
    """
    job(source, prelude="", fresh=True).succeeded()
