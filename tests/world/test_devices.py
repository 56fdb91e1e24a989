import os

import pytest
import torch

import oarlock
from oarlock.system.cpu import physical_cores, usable_cores

CORES = min(usable_cores(), physical_cores())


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
