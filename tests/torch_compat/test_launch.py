import inspect

import pytest
import torch
import torch.distributed as dist

from oarlock._torch_compat import launch


@pytest.mark.ranks(2)
def test_groups_are_listed_by_name(world):
    group = dist.new_group([0, 1])
    assert launch.live_groups()[group.group_name] is group


@pytest.mark.ranks(2)
def test_the_flight_recorder_has_the_fields_that_we_read(world, monkeypatch):
    monkeypatch.setenv("OARLOCK_COLLECTIVES", "gloo")
    group = dist.new_group([0, 1])
    dist.all_reduce(torch.ones(3), group=group)
    record = launch.flight_records(["gloo"], with_entries=True)["gloo"]
    entry = record["entries"][-1]
    assert (entry["profiling_name"], entry["input_sizes"], entry["input_dtypes"]) == (
        "gloo:all_reduce",
        [[3]],
        ["Float"],
    )
    assert entry["process_group"][0] == group.group_name
    assert {"collective_seq_id", "retired", "is_p2p"} <= entry.keys()
    assert {"last_enqueued_collective", "last_completed_collective"} <= record["pg_status"][
        str(entry["pg_id"])
    ].keys()


@pytest.mark.ranks(1)
def test_init_process_group_connects_inside_our_context(world):
    def refuse(host):
        raise LookupError(host)

    launch.connect_stores_within(refuse)
    with pytest.raises(LookupError, match=r"127\.0\.0\.1"):
        next(dist.rendezvous("tcp://127.0.0.1:1", rank=0, world_size=1))


def test_numa_binding_takes_our_arguments():
    from torch.numa import binding

    parameters = inspect.signature(binding._maybe_apply_numa_binding_to_current_process).parameters
    assert list(parameters) in (["gpu_index", "numa_options"], ["device_index", "numa_options"])
