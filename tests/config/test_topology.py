from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.config import Topology, load_config, resolve

sizes = st.integers(1, 5)
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def test_the_middle_stage_of_the_second_replica():
    table = {"data": {"size": 2}, "pipeline": {"stage_count": 3, "virtual_stages_per_rank": 2}}
    place = resolve(load_config(table, {}), {}).ranks[4]
    assert (place.pipeline_stage_id, place.data_parallel_rank) == (1, 1)
    assert (place.predecessor_global_rank, place.successor_global_rank) == (3, 5)
    assert (place.pipeline_group_ranks, place.data_parallel_group_ranks) == ([3, 4, 5], [1, 4])
    assert not place.is_first_stage and not place.is_last_stage


@seeded
@given(sizes, sizes, sizes)
def test_the_groups_of_each_axis_partition_the_world(replicas, stages, tensor):
    places = list(Topology(data=replicas, pipeline=stages, tensor=tensor))
    for name, size in (("data_parallel", replicas), ("pipeline", stages), ("tensor_parallel", tensor)):
        groups = [getattr(place, f"{name}_group_ranks") for place in places]
        assert all(rank in group and len(group) == size for rank, group in enumerate(groups))
        members = [rank for group in set(map(tuple, groups)) for rank in group]
        assert sorted(members) == list(range(replicas * stages * tensor))


@seeded
@given(sizes, sizes, sizes)
def test_ranks_are_replica_major_and_neighbours_follow_the_pipeline(replicas, stages, tensor):
    for rank, place in enumerate(Topology(data=replicas, pipeline=stages, tensor=tensor)):
        stage = place.pipeline_stage_id
        assert rank == (place.data_parallel_rank * stages + stage) * tensor + place.tensor_parallel_rank
        line = [None, *place.pipeline_group_ranks, None]
        assert line[stage : stage + 3] == [place.predecessor_global_rank, rank, place.successor_global_rank]
        assert (place.is_first_stage, place.is_last_stage) == (stage == 0, stage == stages - 1)


def test_shards_are_neighbouring_replicas():
    split = Topology(data=4, pipeline=1, tensor=2).split("data", "replicate", "shard", 2)
    assert [list(group) for group in split.groups("shard")] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert [list(group) for group in split.groups("replicate")] == [[0, 4], [1, 5], [2, 6], [3, 7]]
