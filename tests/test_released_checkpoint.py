"""A run that release 0.1.0 saved under pipeline + FSDP, in the middle of an epoch, goes on as it did then.

That release wrote the fixture by running this file. Never write it again, and never change the model here.
"""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oarlock

FIXTURE = Path(__file__).parent / "checkpoint" / "version-1-pipeline"
SAVED_UNDER = {"mode": "fsdp", "pipeline": {"stage_count": 2}, "microbatches": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(5))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale)


def build(seed):
    torch.manual_seed(seed)
    model = oarlock.parallelize(Net(), tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return model, optimizer, scheduler, oarlock.Batches(range(30), 8, epochs=2, seed=5)


def train(world, model, optimizer, scheduler, batches, steps=None):
    losses, rows = [], []
    for batch in islice(batches, steps):
        losses.append(model.forward_backward(lambda m, x: F.cross_entropy(m(x % 7), x * x % 7), batch).item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        speaks_for_replica = world.layout.is_first_stage and world.layout.tensor_parallel_rank == 0
        rows.append(batch.tolist() if speaks_for_replica else [])
    return losses, rows


def go_on(world, objects):
    draws = [torch.rand(()).item(), random.random(), np.random.rand()]
    losses, rows = train(world, *objects)
    weights = {key: value.tolist() for key, value in objects[0].full_state_dict().items()}
    return {"draws": draws, "losses": losses, "rows": rows, "weights": weights}


def joined(ranks):
    rows = [
        [row for share in step for row in share] for step in zip(*(r["rows"] for r in ranks), strict=True)
    ]
    return ranks[0] | {"rows": rows, "draws": [rank["draws"] for rank in ranks]}


def resume(world):
    objects = build(seed=1)
    assert oarlock.load(FIXTURE, *objects) is True
    assert (objects[3].step, objects[3].epoch) == (2, 0)
    return go_on(world, objects)


@pytest.mark.parametrize(
    ("ranks", "config"),
    [(4, SAVED_UNDER), (1, {}), (3, {"mode": "fsdp"}), (2, {"tensor": {"size": 2}})],
    ids=["the same layout", "one process", "fsdp", "tensor"],
)
def test_it_resumes_to_the_stored_values(monkeypatch, ranks, config):
    monkeypatch.setenv("OARLOCK_PRELOAD", "oarlock.checkpoint")
    expected = json.loads((FIXTURE / "expected.json").read_text())
    actual = joined(oarlock.spawn(resume, ranks, config=config, timeout=150))
    assert actual["rows"] == expected["rows"]
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=0, atol=1e-5)
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=1e-4)
    if config is SAVED_UNDER:
        assert actual["draws"] == expected["draws"]


def save_and_go_on(world):
    objects = build(seed=0)
    train(world, *objects, steps=2)
    torch.manual_seed(world.rank), random.seed(world.rank), np.random.seed(world.rank)
    oarlock.save(FIXTURE, *objects)
    return go_on(world, objects)


if __name__ == "__main__":
    FIXTURE.mkdir()
    results = oarlock.spawn(save_and_go_on, 4, config=SAVED_UNDER, timeout=150)
    (FIXTURE / "expected.json").write_text(json.dumps(joined(results)) + "\n")
