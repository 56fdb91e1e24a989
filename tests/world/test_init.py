import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import oarlock
from oarlock import CollectiveError, ConfigError
from oarlock.monitor import activity
from oarlock.world import current_world

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def leave(world):
    """Makes this rank a process that no launcher has started."""
    world.close()
    for name in list(os.environ):
        if name in VARIABLES or name.startswith("TORCHELASTIC_"):
            del os.environ[name]


def total_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return total.item()


def shared(value):
    """Rank 0's value."""
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("store", [None, dist.HashStore])
def test_a_world_of_one(world, store):
    leave(world)
    with pytest.raises(ConfigError, match=r"call oarlock\.init\(\) first"):
        current_world()
    with oarlock.init(store=store and store()) as alone:
        assert (alone.rank, alone.size, alone.config.mode, total_of_ranks()) == (0, 1, "single", 1)
        assert current_world() is alone


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_an_explicit_store_serves_one_world_after_another(world, kind, tmp_path):
    if kind == "tcp":
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store = dist.TCPStore("127.0.0.1", shared(server.port))
    else:
        store = dist.FileStore(str(tmp_path / "store"))
    leave(world)
    for _ in range(2):
        with oarlock.init(store=store, rank=1 - world.rank, world_size=2) as again:
            assert (again.rank, again.local_rank, total_of_ranks()) == (1 - world.rank, 1 - world.rank, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "variables",
    [
        "RANK={rank} WORLD_SIZE=2 LOCAL_RANK={rank} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}",
        "SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 "
        "SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT={port}",
        "PET_NNODES=2 PET_NODE_RANK={rank} PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port}",
    ],
    ids=["by hand", "slurm", "kubeflow"],
)
def test_rank_0_serves_the_store_when_no_launcher_does(world, variables):
    # A multi-tenant server holds the port, so that nothing can take it before init() shares it.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        holder = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    port = shared(holder.port)
    leave(world)
    os.environ.update(pair.split("=") for pair in variables.format(rank=world.rank, port=port).split())
    assert (oarlock.init().rank, total_of_ranks()) == (world.rank, 3)


@pytest.mark.ranks(1)
def test_a_busy_port_is_named(world):
    leave(world)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        with pytest.raises(ConfigError, match=f"cannot listen at 127.0.0.1:{port}; choose another"):
            oarlock.init(rank=0, world_size=2)


@pytest.mark.ranks(1)
def test_a_rank_that_never_comes_is_named(world):
    leave(world)
    with pytest.raises(CollectiveError, match=r"ranks 1, 2 of 3 did not call init\(\) within 0.1 s"):
        oarlock.init(store=dist.HashStore(), rank=0, world_size=3, timeout=0.1)


@pytest.mark.ranks(2)
def test_the_waits_after_the_rendezvous_show_on_stock_groups(world, monkeypatch):
    world.close()
    seen, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(
        dist, "all_reduce", lambda x: (seen.extend(activity.with_declared([])), all_reduce(x))
    )
    oarlock.init()
    assert [(wait.call, wait.missing) for wait in seen] == [("init()", (1 - world.rank,))]


@pytest.mark.ranks(3)
def test_ranks_whose_configs_differ_all_fail_with_the_key(world):
    world.close()
    with pytest.raises(ConfigError, match=r"parallel\.microbatches is 1 on rank 0 but 4 on rank 2"):
        oarlock.init({"microbatches": 4} if world.rank == 2 else {"mode": "ddp"})


@pytest.mark.ranks(2, config={"microbatches": 2})
def test_a_second_init_gives_the_same_world_or_refuses(world):
    assert oarlock.init() is oarlock.init({"microbatches": 2}, device="cpu", rank=world.rank) is world
    for arguments, message in [
        ({"config": {"precision": "bf16"}}, 'cannot change parallel.precision from "fp32" to "bf16"'),
        ({"backend": "nccl"}, "cannot change the backend from gloo to nccl"),
        ({"timeout": timedelta(seconds=7)}, "cannot change the timeout"),
        ({"world_size": 3}, "world_size=3, but this process is already in a job with 2"),
        ({"store": dist.HashStore()}, "already in a job"),
    ]:
        with pytest.raises(ConfigError, match=message):
            oarlock.init(**arguments)


@pytest.mark.ranks(2)
def test_the_scripts_own_group_is_used_and_left_alone(world, tmp_path):
    leave(world)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=world.rank, world_size=2)
    with oarlock.init({"tensor": {"size": 2}}) as adopted:
        assert (adopted.rank, adopted.mesh.shape) == (world.rank, (1, 1, 2))
    assert total_of_ranks() == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timeout": 0}, "timeout=0 is not valid"),
        ({"store": "tcp://a:1"}, "give a c10d store"),
        ({"device": "gpu"}, "device='gpu' is not valid"),
        ({"device": "cuda:99"}, "has no nccl|index 99 is out of range"),
        ({"config": {"world_size": 2}}, r"call oarlock\.spawn\(fn, 2"),
    ],
)
def test_bad_arguments_start_nothing(arguments, message):
    with pytest.raises(ConfigError, match=message):
        oarlock.init(**arguments)
    assert not dist.is_initialized()
