import dataclasses

import numpy as np
import pytest

from oarlock import ConfigError, ParallelConfig
from oarlock.config import load_config

NODES = {
    "collective_num_nodes": 2,
    "collective_global_address": "node0:29400",
    "collective_node_address": "node1",
    "collective_data_service_port": 29500,
}


def config(settings):
    return load_config(settings, {})


def test_a_config_is_typed_and_frozen():
    made = ParallelConfig(mode="FSDP", microbatches=np.int64(4), tensor={"size": "2"})
    assert (made.mode, made.microbatches, made.tensor.size) == ("fsdp", 4, 2)
    assert made == config({"mode": "fsdp", "microbatches": 4, "tensor.size": 2})
    assert dataclasses.replace(made, mode="ddp").tensor.size == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.mode = "ddp"
    with pytest.raises(ConfigError, match=r"parallel\.microbatches = 0"):
        ParallelConfig(microbatches=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "zero"}, 'parallel.mode = "zero" is not valid; give one of "single", "ddp", "fsdp"'),
        ({"world_size": -1}, "parallel.world_size = -1 is not valid; give a whole number"),
        ({"world_size": 2.5}, "parallel.world_size = 2.5 is not valid"),
        ({"tensor.size": True}, "parallel.tensor.size = true is not valid"),
        ({"tensor.size": [2]}, "parallel.tensor.size = [2] is not valid"),
        ({"pipeline.enabled": "maybe"}, "give true or false"),
        ({"tensor": 2}, "parallel.tensor is a table, not a value; its keys are tensor.size"),
        ({"fsdp": True}, 'set parallel.mode = "fsdp"'),
        ({"microbatchs": 2}, "did you mean parallel.microbatches?"),
        ({"pipeline.microbatches": 2}, "did you mean parallel.microbatches?"),
        ({"stage_count": 2}, "did you mean parallel.pipeline.stage_count?"),
        ({"pipeline.size": 2}, "did you mean parallel.pipeline.stage_count?"),
        ({"tensr": {"size": 2}}, "did you mean parallel.tensor.size?"),
        ({"world-size": 2, "world_size": 4}, "parallel.world_size = 2 is set again, to 4"),
        (7, "config must be a ParallelConfig, a mapping or a path, not 7"),
    ],
)
def test_a_bad_key_or_value_is_quoted_with_its_fix(settings, message):
    with pytest.raises(ConfigError) as caught:
        config(settings)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "ranks", "mode", "sizes"),
    [
        ({}, 1, "single", (1, 1, 1)),
        ({}, 4, "ddp", (4, 1, 1)),
        ({"mode": "fsdp"}, 1, "fsdp", (1, 1, 1)),
        ({"tensor.size": 2, "pipeline.stage_count": 3}, 12, "ddp", (2, 3, 2)),
        ({"pipeline.enabled": True, "data.size": 2}, 6, "ddp", (2, 3, 1)),
        ({"pipeline.enabled": False, "pipeline.stage_count": 3}, 4, "ddp", (4, 1, 1)),
    ],
)
def test_sizes_left_out_are_derived(settings, ranks, mode, sizes):
    resolved = config(settings).resolved(ranks)
    assert resolved.mode == mode
    assert (resolved.data.size, resolved.pipeline.stage_count, resolved.tensor.size) == sizes
    assert resolved.resolved(ranks) == resolved


@pytest.mark.parametrize(
    ("settings", "ranks", "words"),
    [
        ({"world_size": 4}, 2, ["parallel.world_size = 4", "2 ranks"]),
        ({"mode": "single"}, 2, ['parallel.mode = "single"', "2 ranks"]),
        ({"mode": "single", "tensor.size": 2}, 2, ['"single"', "parallel.tensor.size = 2"]),
        ({"tensor.size": 2}, 3, ["parallel.tensor.size = 2", "a multiple of 2", "3 ranks"]),
        ({"data.size": 2, "tensor.size": 2}, 8, ["data.size = 2 x parallel.tensor.size = 2 needs 4 ranks"]),
        ({"mode": "fsdp", "fsdp.shard_size": 3}, 4, ["shard_size = 3", "parallel.data.size = 4"]),
        ({"pipeline.enabled": True}, 4, ["enabled = true", "stage_count"]),
        ({"pipeline.enabled": True, "pipeline.stage_count": 1}, 4, ["enabled = true", "stage_count of 1"]),
        ({"pipeline.virtual_stages_per_rank": 2}, 4, ["virtual_stages_per_rank = 2 needs a pipeline"]),
        ({"data": NODES}, 1, ["collective_num_nodes = 2", "1 rank"]),
        ({}, 2**20 + 1, ["1,048,577", "1,048,576"]),
    ],
)
def test_a_contradiction_names_its_keys_and_values(settings, ranks, words):
    with pytest.raises(ConfigError) as caught:
        config(settings).resolved(ranks)
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, 1),
        ({"mode": "ddp"}, 1),
        ({"world_size": 6}, 6),
        ({"tensor.size": 2, "pipeline.stage_count": 3}, 6),
        ({"tensor.size": 2, "data.size": 3}, 6),
        ({"mode": "fsdp", "fsdp.shard_size": 4}, 4),
        ({"world_size": 8, "data": NODES}, 4),
        ({"pipeline.stage_count": 2, "data": NODES}, 1),
    ],
)
def test_a_config_knows_how_many_ranks_to_start(settings, ranks):
    assert config(settings).ranks_per_node() == ranks


def test_ranks_must_divide_over_nodes_unless_counted_by_hand():
    uneven = config({"world_size": 3, "data": NODES})
    assert uneven.resolved(3).data.size == 3
    with pytest.raises(ConfigError, match="3 ranks do not divide evenly"):
        uneven.ranks_per_node()


def test_a_key_that_another_switches_off_is_noted():
    assert config({"mode": "fsdp", "fsdp.shard_size": 2, "pipeline.stage_count": 2}).unused() == []
    shards, stages = config({"fsdp.shard_size": 2, "pipeline": {"enabled": False, "stage_count": 2}}).unused()
    assert "shard_size = 2 has no effect" in shards
    assert "stage_count = 2 has no effect" in stages


@pytest.mark.parametrize("key", NODES)
def test_collective_keys_come_all_or_none(key):
    with pytest.raises(ConfigError, match=f"also needs parallel.data.{key}; set all four"):
        config({"data": NODES | {key: None}}).resolved(2)


@pytest.mark.parametrize(
    ("given", "address", "host"),
    [
        ("Node0:29400", "tcp://Node0:29400", "Node0"),
        ("tcp://10.0.0.1:1", "tcp://10.0.0.1:1", "10.0.0.1"),
        ("[::1]:65535", "tcp://[::1]:65535", "::1"),
        ("tcp://[fe80::1%eth0]:80", "tcp://[fe80::1%eth0]:80", "fe80::1%eth0"),
    ],
)
def test_the_global_address_is_tcp(given, address, host):
    collective = config({"data": NODES | {"collective_global_address": given}}).collective
    assert (collective.global_address, collective.host) == (address, host)


@pytest.mark.parametrize(
    ("given", "address", "host"),
    [
        ("tcp://node1", "node1", "node1"),
        ("fd00::1", "fd00::1", "fd00::1"),
        ("[::1]", "::1", "::1"),
        ("node1:5", "tcp://node1:5", "node1"),
    ],
)
def test_the_node_address_is_a_host(given, address, host):
    made = config({"data": NODES | {"collective_node_address": given}})
    assert (made.collective.node_address, made.collective.node_host) == (address, host)
    assert len(made.unused()) == (address != host)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("global_address", "ws://node0:1", "has the scheme ws://"),
        ("global_address", "node0", "has no port"),
        ("global_address", "[::1]", "has no port"),
        ("global_address", "::1:29400", "in brackets"),
        ("global_address", ":29400", "needs a host name"),
        ("global_address", "node0:0", "needs a port from 1 to 65535"),
        ("global_address", "node0:http", "needs a port from 1 to 65535"),
        ("node_address", "ws://node1", "has the scheme ws://"),
        ("node_address", "node1:0", "needs a port from 1 to 65535"),
        ("node_address", "a b", "needs a host name"),
        ("data_service_port", 65536, "needs a port from 1 to 65535"),
    ],
)
def test_a_bad_address_is_refused(key, value, problem):
    with pytest.raises(ConfigError, match=f"collective_{key} = .*{problem}"):
        config({"data": NODES | {f"collective_{key}": value}}).resolved(2)


def test_nodes_may_differ_only_in_their_addresses():
    first = config({"data": NODES})
    second = config({"data": NODES | {"collective_node_address": "node2"}, "precision": "bf16"})
    assert first.differences(second) == {"precision": ("fp32", "bf16")}
