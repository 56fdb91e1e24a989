import pickle
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import real_models
from support.odd_models import Block, Net
from torch import nn

from oarlock import ConfigError, ParallelConfig
from oarlock.parallel.blocks import find_blocks
from oarlock.parallel.pipeline.partition import balance
from oarlock.parallel.plan import make_plan


def names(module, blocks=None):
    return [names[0] for names in find_blocks(module, blocks)]


def test_blocks_are_found():
    assert names(real_models.llama()) == [f"model.layers.{index}" for index in range(4)]
    assert names(real_models.t5()) == [
        f"{side}.block.{index}" for side in ("encoder", "decoder") for index in range(3)
    ]
    assert names(real_models.cnn()) == list("012345678")
    assert names(real_models.transformer_encoder()) == [
        "0",
        "1",
        *(f"2.layers.{index}" for index in range(4)),
        "3",
        "4",
    ]
    assert names(nn.Sequential(nn.Linear(2, 6), nn.Sequential(Block(), Block()))) == ["0", "1.0", "1.1"]
    assert names(nn.ModuleList([nn.ModuleList([Block(), Block()])])) == ["0.0", "0.1"]
    assert names(nn.Linear(2, 2)) == []
    net = Net()
    net.head = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))
    assert names(net) == [f"blocks.{index}" for index in range(4)]


def test_blocks_can_be_named():
    net = Net()
    for blocks in ("blocks", "blocks.*", ["blocks"], net.blocks, list(net.blocks)):
        assert names(net, blocks) == names(net)
    assert names(net, ["stem", "blocks.[01]"]) == ["stem", "blocks.0", "blocks.1"]
    assert names(net, []) == []
    for blocks, message in [
        ("block", "did you mean 'blocks'"),
        (Block(), "no submodule"),
        (3, "no submodule"),
        (["blocks", "*.0.up"], "its part"),
    ]:
        with pytest.raises(ConfigError, match=message):
            names(net, blocks)


def test_other_parameters_go_to_the_stage_that_is_likely_to_need_them():
    with torch.device("meta"):
        model = real_models.t5()
    plan = make_plan(model, ParallelConfig(pipeline={"stage_count": 3}))
    assert [block.stage for block in plan.blocks if block.hands_over] == [0, 1]
    assert {name: each.stage for name, each in plan.parameters.items() if each.block is None} == {
        "shared.weight": 0,
        "encoder.final_layer_norm.weight": 1,
        "decoder.final_layer_norm.weight": 2,
    }
    with pytest.raises(ConfigError, match=r"4 stages x 2 virtual stages needs at least 8 blocks .* has 6"):
        make_plan(model, ParallelConfig(pipeline={"stage_count": 4, "virtual_stages_per_rank": 2}))


def test_a_plan_is_plain_data_made_without_values():
    with torch.device("meta"):
        model = real_models.llama()
    config = ParallelConfig(pipeline={"stage_count": 2}, tensor={"size": 2})
    plan = make_plan(model, config, fsdp=True)
    assert pickle.loads(pickle.dumps(plan)) == plan
    down = plan.parameters["model.layers.3.mlp.down_proj.weight"]
    assert (down.stage, down.block, down.tensor_dim, down.sharded) == (1, "model.layers.3", 1, True)
    assert plan.parameters["model.embed_tokens.weight"].names[1] == "lm_head.weight"
    assert {name.split(".", 3)[3] for name in plan.tensor.regions} == {"self_attn", "mlp"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.data())
def test_the_largest_stage_is_as_small_as_can_be(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))
    chunks = balance(sizes, count)
    assert chunks == sorted(chunks) and set(chunks) == set(range(count))
    largest = max(
        sum(size for size, each in zip(sizes, chunks, strict=True) if each == chunk) for chunk in chunks
    )
    cuts = combinations(range(1, len(sizes)), count - 1)
    assert largest == min(max(sum(sizes[a:b]) for a, b in pairwise((0, *cut, None))) for cut in cuts)


def test_equal_blocks_are_spread_evenly():
    assert balance([5] * 6, 4) == [0, 0, 1, 2, 2, 3]
