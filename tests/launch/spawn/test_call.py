import importlib
import importlib.util
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import oarlock
from oarlock import ConfigError, JobFailed

SCALE = 1


@dataclass
class Point:
    x: int

    def scaled(self):
        return self.x * SCALE


def total(world, value):
    tensor = torch.tensor(value + world.rank)
    dist.all_reduce(tensor)
    return tensor.item()


def test_results_come_in_rank_order():
    offset = 10
    results = oarlock.spawn(lambda world, a, b: (world.rank + offset, a, b), 3, "a", [1])
    assert results == [(10, "a", [1]), (11, "a", [1]), (12, "a", [1])]


@pytest.mark.parametrize(
    "start_method", ["forkserver", "fork", pytest.param("spawn", marks=pytest.mark.heavy)]
)
def test_every_start_method_returns_the_callers_own_classes(start_method):
    method = Point.scaled
    results = oarlock.spawn(lambda world, p: Point(total(world, p.x)), 2, Point(1), start_method=start_method)
    assert results == [Point(3), Point(3)]
    assert Point.scaled is method


def test_a_module_of_a_special_class_travels_by_name():
    config = importlib.import_module("torch._dynamo.config")
    assert oarlock.spawn(lambda world: config is sys.modules["torch._dynamo.config"], 1) == [True]


def test_a_fork_needs_nothing_pickled():
    lock = threading.Lock()
    assert oarlock.spawn(lambda world: lock.acquire(), 2, start_method="fork") == [True, True]


@pytest.mark.ranks(1)
def test_a_process_in_a_job_cannot_be_forked(world):
    with pytest.raises(ConfigError, match="cannot copy a process that has a process group"):
        oarlock.spawn(total, 2, 1, start_method="fork")


def test_large_tensors_travel_both_ways():
    size = 1 << 24
    results = oarlock.spawn(lambda world, ones: ones * (world.rank + 1), 2, torch.ones(size))
    assert [(result.numel(), *result.aminmax()) for result in results] == [(size, 1, 1), (size, 2, 2)]


def test_tensors_keep_their_values_and_views_their_storage():
    base = torch.arange(12.0).view(3, 4)
    odd = [torch.empty(0, 2), torch.tensor(1j).conj(), torch.ones(2).bfloat16(), torch.eye(2).to_sparse()]
    sent = [base, base.t()[1:], base[0].expand(2, 4), torch.nn.Parameter(base), *odd]
    (back,) = oarlock.spawn(lambda world, tensors: tensors, 1, sent)
    torch.testing.assert_close(back, sent, rtol=0, atol=0)
    assert [(type(one), one.requires_grad) for one in back] == [
        (type(one), one.requires_grad) for one in sent
    ]
    assert len({tensor.untyped_storage().data_ptr() for tensor in back[:4]}) == 1


@pytest.mark.parametrize("start_method", [None, "fork"])
def test_the_caller_may_have_used_autograd_and_threads(start_method):
    def gradient(_):
        weights = torch.ones(400, 400, requires_grad=True)
        (weights @ weights).sum().backward()
        return weights.grad.max().item()

    expected = gradient(None)
    assert oarlock.spawn(gradient, 1, start_method=start_method, timeout=60) == [expected]


def test_the_config_reaches_the_ranks(tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text("[parallel]\nmicrobatches = 3")
    monkeypatch.setenv("OARLOCK_CONFIG", str(tmp_path / "job.toml"))
    config, _ = oarlock.spawn(lambda world: world.config, 2, config={"tensor": {"size": 2}})
    assert (config.tensor.size, config.data.size, config.microbatches) == (2, 1, 3)


def test_each_call_sees_the_callers_present_and_nothing_of_the_last(tmp_path, monkeypatch):
    def look(world):
        import spawned_module

        was_marked = hasattr(torch, "mark") or "MARK" in os.environ
        torch.mark = os.environ["MARK"] = "1"
        seen = os.getenv("COLOUR"), os.getcwd(), spawned_module.VERSION, SCALE, was_marked, sys.path
        return seen, os.getppid(), torch.rand(1).item()

    servers, draws = set(), set()
    for version, colour in enumerate(["red", None]):
        folder = tmp_path / str(version)
        folder.mkdir()
        (folder / "spawned_module.py").write_text(f"VERSION = {version}")
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.syspath_prepend(folder)
            patch.setitem(globals(), "SCALE", version)
            if colour:
                patch.setenv("COLOUR", colour)
            for seen, server, draw in oarlock.spawn(look, 2):
                assert seen == (colour, str(folder), version, version, False, sys.path)
                servers.add(server)
                draws.add(draw)
    assert (len(servers), len(draws)) == (1, 4)


def test_a_reloaded_module_is_the_one_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for answer in (1, 22):
        (tmp_path / "edited_module.py").write_text(f"def answer(world): return {answer}")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited_module"))
        assert oarlock.spawn(module.answer, 1) == [answer]
    del sys.modules["edited_module"]


def test_a_module_may_spawn_while_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "import oarlock, os\nassert 'RANK' not in os.environ\ndef f(w): return 7\nR = oarlock.spawn(f, 1)"
    )
    (tmp_path / "eager_module.py").write_text(source)
    assert importlib.import_module("eager_module").R == [7]
    del sys.modules["eager_module"]


def test_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch):
    (tmp_path / "source.py").write_text("def answer(world): return 42")
    spec = importlib.util.spec_from_file_location("not_on_the_path", tmp_path / "source.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert oarlock.spawn(module.answer, 1) == [42]


def test_output_reaches_the_callers_streams(capsys):
    oarlock.spawn(lambda world: (print("é", world.rank), os.write(2, b"unfinished")), 2)
    output = capsys.readouterr()
    assert sorted(output.out.splitlines()) == ["[rank1] é 1", "é 0"]
    assert sorted(output.err.splitlines()) == ["[rank0] unfinished", "[rank1] unfinished"]


def test_a_rank_finishes_its_threads_hooks_and_files(tmp_path):
    def leave_work(world):
        import atexit

        sys.kept = open(tmp_path / "file", "w")  # noqa: SIM115
        sys.kept.write("unflushed")
        atexit.register((tmp_path / "hook").touch)
        threading.Timer(0.1, (tmp_path / "thread").touch).start()

    oarlock.spawn(leave_work, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "file": "unflushed",
        "hook": "",
        "thread": "",
    }


def test_calls_from_several_threads_do_not_collide():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda value: oarlock.spawn(total, 2, value), range(8)))
    assert results == [[2 * value + 1] * 2 for value in range(8)]


def test_ranks_that_return_at_once_do_not_cut_off_those_still_joining(monkeypatch):
    monkeypatch.setenv("OARLOCK_COLLECTIVES", "gloo")
    assert oarlock.spawn(lambda world: world.rank, 6, config={"tensor.size": 2}) == list(range(6))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((total, 0), {}, "nproc=0 is not valid"),
        ((total, "2"), {}, "nproc='2' is not valid"),
        ((total, True), {}, "nproc=True is not valid"),
        ((total, 2**40), {}, "needs more than the .* files|more than the limit"),
        ((2, total), {}, "fn=2 is not callable"),
        ((total, 2), {"start_method": "thread"}, "start_method='thread' is not valid"),
        ((total, 2), {"timeout": -1}, "timeout=-1 is not valid"),
        ((total, 3), {"config": {"tensor.size": 2}}, "does not match nproc=3"),
        ((total, 2, 1, threading.Lock()), {}, r"argument 2 \(lock\) cannot be sent to the ranks"),
        ((lambda world, lock=threading.Lock(): 0, 2), {}, "fn, or what it uses, cannot be sent"),  # noqa: B008
    ],
)
def test_a_bad_call_starts_nothing(arguments, options, message):
    with pytest.raises(ConfigError, match=message):
        oarlock.spawn(*arguments, **options)


def test_a_result_that_cannot_be_sent():
    with pytest.raises(JobFailed, match=r"the result \(generator\) cannot be sent to the caller") as caught:
        oarlock.spawn(lambda world: (n for n in [1]) if world.rank else None, 2)
    assert caught.value.culprits == [1]


def test_a_result_that_cannot_be_read():
    class Unreadable:
        def __reduce__(self):
            return int, ("text",)

    with pytest.raises(ConfigError, match="the result of rank 0 cannot be read"):
        oarlock.spawn(lambda world: Unreadable(), 1)
