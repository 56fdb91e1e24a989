import random
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import oarlock
from oarlock import Batches, CheckpointError, ConfigError
from oarlock.data import every_sample, order

DATA = range(23)
LENGTHS = [index * 7 % 23 for index in DATA]


def rows(batches):
    return [batch.tolist() for batch in batches]


def seeded():
    return torch.Generator().manual_seed(5)


class Counting:
    """Keeps its own count of epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(DATA, len(DATA)))


class ByBudget:
    def __init__(self):
        self.draws, self.cuts = np.random.default_rng(1), np.random.RandomState(1)

    def __iter__(self):
        keys = self.draws.permutation(len(DATA))
        yield from np.split(keys, np.sort(self.cuts.choice(range(1, len(DATA)), 4, replace=False)))


SAMPLERS = {
    "random": lambda: {"batch_size": 5, "sampler": RandomSampler(DATA, generator=seeded())},
    "weighted": lambda: {"batch_size": 5, "sampler": WeightedRandomSampler(LENGTHS, 31, generator=seeded())},
    "subset": lambda: {
        "batch_size": 2,
        "sampler": SubsetRandomSampler([3, 5, 8], seeded()),
        "drop_last": True,
    },
    "list": lambda: {"batch_size": 2, "sampler": [4, 4, 1]},
    "counting": lambda: {"batch_size": 5, "sampler": Counting()},
    "batches": lambda: {"batch_sampler": BatchSampler(RandomSampler(DATA, generator=seeded()), 4, True)},
    "uneven batches": lambda: {"batch_sampler": ByBudget()},
}
ORDERS = {
    **SAMPLERS,
    "unseeded": lambda: {"batch_size": 5, "sampler": RandomSampler(DATA)},
    "set_epoch": lambda: {"batch_size": 5, "sampler": DistributedSampler(DATA, 1, 0)},
    "weights": lambda: {"batch_size": 5, "weights": torch.tensor(LENGTHS)},
    "lengths": lambda: {"batch_size": 5, "lengths": LENGTHS},
    "both": lambda: {"batch_size": 5, "weights": LENGTHS, "lengths": LENGTHS, "drop_last": True},
    "sampler and lengths": lambda: {**SAMPLERS["random"](), "lengths": LENGTHS},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_the_batches_of_a_plain_loader(alone, name):
    plain = DataLoader(DATA, **SAMPLERS[name]())
    batches = Batches(DATA, epochs=3, **SAMPLERS[name]())
    expected = [rows(plain) for _ in range(3)]
    assert rows(every_sample(batches))[: len(expected[0])] == expected[0]
    assert rows(batches) == [batch for epoch in expected for batch in epoch]
    if name not in ("counting", "uneven batches"):
        assert len(batches) == batches.step


@pytest.mark.parametrize("name", ORDERS)
def test_every_order_resumes_from_a_checkpoint_at_any_step(alone, name, tmp_path):
    whole = rows(Batches(DATA, epochs=3, **ORDERS[name]()))
    seen = []
    for _ in whole:
        batches = Batches(DATA, epochs=3, **ORDERS[name]())
        oarlock.load(tmp_path, batches, missing_ok=True)
        seen += rows(islice(batches, 1))
        oarlock.save(tmp_path, batches)
    assert seen == whole
    assert batches.epoch_ended
    if name not in ("list", "subset"):
        assert whole[: len(whole) // 3] != whole[-(len(whole) // 3) :]


def test_ranks_share_out_every_order_and_refuse_one_that_differs_among_them():
    def read(world):
        torch.manual_seed(world.rank)
        found = [rows(Batches(DATA, epochs=2, **make())) for make in ORDERS.values()]
        if world.size > 1:
            sampler = RandomSampler(DATA, generator=torch.Generator().manual_seed(world.rank))
            with pytest.raises(ConfigError, match="one order on rank 0 and another on rank 1"):
                rows(Batches(DATA, 4, sampler=sampler))
        return found

    (whole,) = oarlock.spawn(read, 1, timeout=120)
    for batches, *shares in zip(whole, *oarlock.spawn(read, 3, timeout=120), strict=True):
        assert [a + b + c for a, b, c in zip(*shares, strict=True)] == batches


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights", {"weights": [1] * 23}, "weights was #"),
        ("weights", {"weights": None}, "and is now None"),
        ("lengths", {"batch_size": 4}, "batch_size was 5 and is now 4"),
        ("list", {"sampler": [1, 2, 3]}, "now draws another order"),
    ],
)
def test_another_order_is_refused_within_an_epoch(alone, name, change, message):
    before, after = Batches(DATA, **ORDERS[name]()), Batches(DATA, **ORDERS[name]() | change)
    next(iter(before))
    with pytest.raises(CheckpointError, match=message):
        after.load_state_dict(before.state_dict())


def test_an_endless_sampler_is_refused(alone):
    class Endless:
        def __iter__(self):
            return iter(int, 1)

    with pytest.raises(ConfigError, match="has not ended"):
        next(iter(Batches(DATA, 2, sampler=Endless())))


def test_samples_are_drawn_in_proportion_to_their_weights(alone):
    (batch,) = rows(Batches(range(10_000), 10_000, weights=[0, 1, 3, 0] * 2500))
    counts = Counter(index % 4 for index in batch)
    assert counts.keys() == {1, 2}
    assert counts[2] == pytest.approx(7500, abs=150)
    assert batch[:100] != batch[4096:4196]


def test_lengths_save_padding_and_keep_every_sample(alone):
    lengths = np.random.RandomState(0).randint(1, 1000, 2003)
    batches = rows(Batches(range(2003), 8, lengths=lengths))
    assert sorted(index for batch in batches for index in batch) == list(range(2003))
    longest = [lengths[batch].max() for batch in batches]
    assert (
        sum(length * len(batch) for length, batch in zip(longest, batches, strict=True))
        < 1.03 * lengths.sum()
    )
    assert longest[:20] != sorted(longest[:20], reverse=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_billion_samples_need_no_table(alone, shuffle):
    batches = Batches(range(10**9), 3, shuffle=shuffle)
    tracemalloc.start()
    try:
        first = next(iter(batches)).tolist()
        batches.load_state_dict(batches.state_dict() | {"position": 10**9 - 2})
        assert [len(batch) for batch in batches] == [2]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert first == (
        [737306355, 574110806, 691713952] if shuffle else [0, 1, 2]
    )  # Checkpoints point into it.


@pytest.mark.parametrize("size", [101, 4096, 4097, 20_000])
def test_the_order_without_a_table_is_a_well_mixed_permutation(alone, monkeypatch, size):
    monkeypatch.setattr(order, "LARGEST_TABLE", 100)
    first, second = rows(Batches(range(size), size, epochs=2))
    assert sorted(first) == sorted(second) == list(range(size))
    correlations = np.corrcoef([first, second, range(size), np.roll(first, 1)]) - np.eye(4)
    assert abs(correlations).max() < 4 / size**0.5


def test_a_position_from_the_first_release_keeps_its_table_at_any_size(alone, monkeypatch):
    whole = rows(Batches(range(200), 50, epochs=2))
    monkeypatch.setattr(order, "LARGEST_TABLE", 100)
    state = {"step": 1, "epoch": 0, "position": 50, "rounds": 0, "samples": 200, "shuffle": True, "seed": 0}
    for expected in whole[1:]:
        batches = Batches(range(200), 50, epochs=2)
        batches.load_state_dict(state)
        assert next(iter(batches)).tolist() == expected
        state = batches.state_dict()
    assert rows(Batches(range(200), 50, epochs=2)) != whole
