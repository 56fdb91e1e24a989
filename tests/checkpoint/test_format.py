"""version-1/ was written by the first release, on 2 ranks of FSDP. Never write it again: add version-2/."""

import json
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support.training import Holder
from torch import nn

import oarlock

FIXTURE = Path(__file__).parent / "version-1"
WEIGHT = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]
NOTES = [
    None,
    True,
    2**70,
    0.1,
    float("inf"),
    1j,
    "é",
    b"\0",
    Path("a"),
    torch.int8,
    torch.device("cpu"),
    (1,),
    {2},
    frozenset([3]),
    torch.Size([4]),
    deque([5], 2),
    {6: 7},
    OrderedDict(a=1),
    Counter("a"),
    defaultdict(list),
    np.float32(0.5),
    np.arange(2),
    torch.tensor(1.5),
    torch.ones(2, dtype=torch.bfloat16),
]


def test_version_1_loads(alone):
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(2, 3, bias=False))
    module[2].weight = module[0].weight
    optimizer = torch.optim.AdamW(module.parameters())
    batches, notes = oarlock.Batches(range(10), 4, seed=3), Holder()

    oarlock.load(FIXTURE, module, optimizer, batches, notes)

    assert module[0].weight.tolist() == WEIGHT
    assert module[1].running_mean.tolist() == [1, 1, 1]
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (0.25, (0.5, 0.75))
    state = optimizer.state[module[0].weight]
    assert (state["step"], state["exp_avg"].tolist()) == (1, (torch.tensor(WEIGHT) / 2).tolist())
    assert module[0].bias not in optimizer.state
    assert [batch.tolist() for batch in batches] == [[6, 1, 3, 9], [5, 8]]
    assert repr(notes.state) == repr(NOTES)
    assert torch.rand(()).item() == pytest.approx(0.5185218)


@pytest.mark.parametrize("fresh", [False, True], ids=["fixture", "this release"])
def test_the_documented_format_can_be_read_without_oarlock(alone, tmp_path, fresh):
    if fresh:
        module = nn.Sequential(nn.Linear(2, 3))
        module[0].weight.data = torch.tensor(WEIGHT)
        oarlock.save(tmp_path, module)
    checkpoint = (tmp_path if fresh else FIXTURE) / "oarlock-000001"
    contents = json.loads((checkpoint / "manifest.json").read_text())["contents"]

    for name, file in contents["files"].items():
        assert zlib.crc32((checkpoint / name).read_bytes()) == file["crc32"]
    keys = dict(contents["objects"]["model"]["states"][0]["items"])
    stored = contents["tensors"][keys["0.weight"]["name"]]
    weight = np.zeros(stored["shape"], stored["dtype"])
    for chunk in stored["chunks"]:
        box = weight[tuple(slice(at, at + n) for at, n in zip(chunk["offsets"], chunk["shape"], strict=True))]
        box.flat = np.fromfile(checkpoint / chunk["file"], weight.dtype, box.size, offset=chunk["start"])
    assert weight.tolist() == WEIGHT
