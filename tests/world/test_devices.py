import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import oarlock
from oarlock import ConfigError, ParallelConfig
from oarlock.config import Runtime, resolve
from oarlock.system.cpu import physical_cores, usable_cores
from oarlock.world.devices import choose_backend, choose_device_index, choose_pair, threads_per_rank

CORES = min(usable_cores(), physical_cores())


def runtime(rank, size, **environ):
    return resolve(ParallelConfig(), environ, rank=rank, world_size=size, has_store=True)


@pytest.mark.parametrize(
    ("accelerator", "ranks", "device", "backend"),
    [
        (None, 2, "cpu", "gloo"),
        ("cuda", 2, "cuda", "nccl"),
        ("xpu", 2, "xpu", "xccl"),
        ("mps", 1, "mps", "gloo"),
        ("mps", 2, "cpu", "gloo"),
    ],
)
def test_the_backend_follows_the_device(accelerator, ranks, device, backend):
    assert choose_pair(None, None, accelerator, ranks) == (device, backend)


def test_the_device_follows_a_backend_that_was_asked_for():
    assert choose_pair(None, choose_backend(None, "gloo"), "cuda", 2) == ("cpu", "gloo")
    assert choose_pair(None, choose_backend("NCCL", "auto"), None, 2) == ("cuda", "nccl")
    assert choose_pair("cuda", "gloo", "cuda", 2) == ("cuda", "gloo")


def test_a_device_and_a_backend_must_fit():
    with pytest.raises(ConfigError, match="nccl cannot drive device='cpu'"):
        choose_pair("cpu", "nccl", None, 2)
    with pytest.raises(ConfigError, match="device='meta' is not supported"):
        choose_pair("meta", None, None, 2)
    with pytest.raises(ConfigError, match="backend='ncl' is not valid"):
        choose_backend("ncl", "auto")
    with pytest.raises(ConfigError, match=r"backend='gloo' contradicts parallel\.data\.backend = \"nccl\""):
        choose_backend("gloo", "nccl")


@pytest.mark.parametrize(
    ("asked", "found", "index"),
    [
        (3, runtime(5, 8, LOCAL_RANK="2"), 3),
        (None, runtime(5, 8, LOCAL_RANK="2"), 2),
        (None, runtime(3, 4, LOCAL_WORLD_SIZE="2"), 1),
        (None, runtime(1, 2), 1),
    ],
)
def test_the_accelerators_index(asked, found, index):
    assert choose_device_index("cuda", asked, found, count=4) == index


@pytest.mark.parametrize(
    ("asked", "found", "message"),
    [
        (4, runtime(0, 2), "device index 4 is out of range: this process sees 2 cuda devices"),
        (None, runtime(5, 8, LOCAL_RANK="2"), "needs device index 2, but this process sees 2 cuda devices"),
        (None, runtime(0, 4, LOCAL_WORLD_SIZE="4"), "4 local ranks each need a device, but .* sees 2"),
        (None, resolve(ParallelConfig(world_size=3), {}), "3 local ranks each need a device, but .* sees 2"),
    ],
)
def test_too_few_devices_is_an_error_with_both_numbers(asked, found, message):
    with pytest.raises(ConfigError, match=message):
        choose_device_index("cuda", asked, found, count=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("own", [True, False], ids=["one each", "the same"])
def test_ranks_that_each_see_one_accelerator_take_it_unless_it_is_the_same(world, own):
    """An extension's device type, with no hardware behind it."""
    world.close()
    torch.utils.rename_privateuse1_backend("toy")
    used = []
    torch._register_device_module("toy", SimpleNamespace(device_count=lambda: 1, set_device=used.append))
    dist.Backend.default_device_backend_map["toy"] = "gloo"
    os.environ["TOY_VISIBLE_DEVICES"] = str(world.rank * own)
    if own:
        assert [oarlock.init(device="toy").device] == used == [torch.device("toy:0")]
    else:
        with pytest.raises(ConfigError, match="ranks 0 and 1 each need a device, but see only one, the same"):
            oarlock.init(device="toy")


@pytest.mark.ranks(1)
def test_a_backend_that_an_extension_registers_is_known(world):
    dist.Backend.register_backend("toyccl", dist.ProcessGroupGloo, devices=["privateuseone"])
    pair = ("privateuseone", "toyccl")
    assert choose_pair(None, None, "privateuseone", 2) == pair
    assert choose_pair(None, choose_backend("toyccl", "auto"), None, 2) == pair


def test_the_cores_are_divided_among_the_local_ranks():
    found = runtime(0, 8, LOCAL_WORLD_SIZE="4")
    assert threads_per_rank(found, usable=32, physical=16) == 4
    assert threads_per_rank(found, usable=8, physical=16) == 2
    assert threads_per_rank(found, usable=2, physical=2) == 1
    assert (
        threads_per_rank(Runtime(found.config, local_world_size=4, scheduler="slurm"), usable=4, physical=16)
        == 4
    )


def threads(world):
    return torch.get_num_threads()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_cores_are_divided_among_the_ranks(monkeypatch, ranks):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    assert oarlock.spawn(threads, ranks) == [max(1, CORES // ranks)] * ranks


def test_the_users_thread_count_stands(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert oarlock.spawn(threads, 1) == [1]


@pytest.mark.ranks(2)
def test_the_scripts_thread_count_stands(world):
    world.close()
    torch.set_num_threads(os.cpu_count() + 1)
    oarlock.init()
    assert torch.get_num_threads() == os.cpu_count() + 1
