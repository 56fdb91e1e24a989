import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

import oarlock
from oarlock import Batches, CheckpointError, ConfigError
from oarlock.data import every_sample


@pytest.fixture
def alone():
    with oarlock.init() as world:
        yield world


class Augmented:
    """Draws from all three global streams, and notes what was read."""

    def __init__(self, size):
        self.size = size
        self.read = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, torch.rand(()).item(), random.random(), np.random.rand()])


def rows(batches):
    return [batch.tolist() for batch in batches]


def test_each_epoch_has_every_sample_once_in_a_new_order(alone):
    batches = Batches(range(10), 4, epochs=2)
    seen = [(batches.step, batches.epoch, batch.tolist()) for batch in batches]

    assert [(step, epoch, len(batch)) for step, epoch, batch in seen] == [
        (1, 0, 4), (2, 0, 4), (3, 0, 2), (4, 1, 4), (5, 1, 4), (6, 1, 2),
    ]  # fmt: skip
    assert len(batches) == 6
    first, second = ([i for _, epoch, batch in seen if epoch == n for i in batch] for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_order_is_fixed_for_good_since_checkpoints_point_into_it(alone):
    order = [[4, 5, 1, 0, 2, 3], [3, 1, 2, 0, 4, 5]]
    assert rows(Batches(range(6), 6, epochs=2, seed=7)) == order
    assert rows(Batches(range(6), 6, epochs=2, seed=8)) != order


def test_no_shuffle_and_drop_last(alone):
    batches = Batches(range(5), 2, shuffle=False, drop_last=True)
    assert rows(batches) == [[0, 1], [2, 3]]
    assert len(batches) == 2


def test_a_loop_goes_on_after_a_break_and_a_finished_one_starts_new_epochs(alone):
    batches = Batches(range(10), 4)
    assert rows(islice(batches, 1)) + rows(batches) + rows(batches) == rows(Batches(range(10), 4, epochs=2))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_every_sample_ignores_the_position_and_leaves_it(alone, options):
    batches = Batches(range(5), 2, epochs=3, shuffle=False, drop_last=True, **options)
    loop = iter(batches)
    next(loop)
    assert rows(every_sample(batches)) == [[0, 1], [2, 3], [4]]
    assert (next(loop).tolist(), batches.step) == ([2, 3], 2)


def test_a_resume_at_any_step_repeats_the_rest_and_reads_nothing_else(alone):
    whole = rows(Batches(Augmented(10), 4, epochs=2))
    for stop in range(len(whole) + 1):
        before = Batches(Augmented(10), 4, epochs=2)
        rows(islice(before, stop))
        dataset = Augmented(10)
        after = Batches(dataset, 4, epochs=2)
        after.load_state_dict(before.state_dict())
        assert after.step == stop
        assert rows(after) == whole[stop:]
        assert dataset.read == [row[0] for batch in whole[stop:] for row in batch]


def test_a_running_loop_follows_a_load(alone):
    batches = Batches(range(10), 4, epochs=2)
    loop = iter(batches)
    next(loop)
    state = batches.state_dict()
    ahead = rows(islice(loop, 3))
    batches.load_state_dict(state)
    assert (rows(loop)[:3], batches.step) == (ahead, 6)


def test_a_data_set_may_make_whole_batches(alone):
    class Table:
        def __len__(self):
            return 3

        def __getitems__(self, indices):
            return torch.tensor(indices), -torch.tensor(indices)

    (batch,) = Batches(Table(), 3, shuffle=False, collate_fn=lambda batch: batch)
    assert rows(batch) == [[0, 1, 2], [0, -1, -2]]


def test_ranks_share_out_one_processs_batches_and_may_get_no_rows():
    def read(world):
        def collate(samples):
            return {"x": torch.stack(samples), "names": [f"sample {int(x[0])}" for x in samples]}

        return list(Batches(Augmented(7), 5, epochs=2, collate_fn=collate))

    (whole,) = oarlock.spawn(read, 1, timeout=120)
    shares = oarlock.spawn(read, 3, timeout=120)
    for batch, *parts in zip(whole, *shares, strict=True):
        assert torch.equal(torch.cat([part["x"] for part in parts]), batch["x"])
        assert [name for part in parts for name in part["names"]] == batch["names"]
    assert [tuple(batch["x"].shape) for batch in shares[2]] == [(1, 4), (0, 4)] * 2


def test_a_finished_run_stays_finished_unless_it_is_given_more_epochs(alone):
    finished = Batches(range(4), 2)
    rows(finished)
    for epochs, left in [(1, 0), (3, 4)]:
        batches = Batches(range(4), 2, epochs=epochs)
        batches.load_state_dict(finished.state_dict())
        assert len(rows(batches)) == left


def test_another_batch_size_goes_on_from_the_same_sample(alone):
    before, after = Batches(range(10), 4), Batches(range(10), 5)
    seen = rows(islice(before, 1))
    after.load_state_dict(before.state_dict())
    assert [i for batch in seen + rows(after) for i in batch] == rows(Batches(range(10), 10))[0]


@pytest.mark.parametrize(
    ("size", "options", "change"),
    [
        (12, {}, "samples was 10 and is now 12"),
        (10, {"seed": 1}, "seed was 0"),
        (10, {"shuffle": False}, "shuffle"),
    ],
)
def test_another_order_is_refused_within_an_epoch_and_taken_up_after_it(alone, size, options, change):
    before, after = Batches(range(10), 4), Batches(range(size), 4, epochs=2, **options)
    next(iter(before))
    with pytest.raises(CheckpointError, match=change):
        after.load_state_dict(before.state_dict())
    rows(before)
    after.load_state_dict(before.state_dict())
    assert sorted(i for batch in rows(after) for i in batch) == list(range(size))


def test_augmentation_differs_by_sample_and_epoch_and_leaves_the_global_streams(alone):
    def draw_after(work):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        work()
        return torch.rand(()).item(), random.random(), np.random.rand()

    batches = Batches(Augmented(8), 4, epochs=2)
    assert draw_after(lambda: rows(batches)) == draw_after(list)
    assert torch.cat(list(batches))[:, 1:].unique().numel() == 16 * 3


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_same_batches(alone, persistent):
    dataset = Subset(Augmented(10), range(10))
    in_workers = Batches(dataset, 4, epochs=2, num_workers=2, persistent_workers=persistent)
    assert rows(in_workers) == rows(Batches(dataset, 4, epochs=2))


def test_worker_init_fn_finds_the_users_data_set(alone):
    def start(worker_id):
        get_worker_info().dataset[0] = 5

    assert list(Batches([1], 1, num_workers=1, worker_init_fn=start, collate_fn=tuple)) == [(5,)]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Stream(), {}, "a stream cannot be shuffled"),
        (iter([1]), {}, "__len__ and __getitem__"),
        (DataLoader([1]), {}, "not a DataLoader"),
        ([], {}, "no samples"),
        ([1], {"batch_size": 0}, "at least 1 for batch_size, not 0"),
        ([1], {"epochs": 1.5}, "for epochs, not 1.5"),
        ([1], {"drop_last": True}, "leaves nothing"),
        ([1], {"sampler": [0]}, "takes no sampler"),
        ([1], {"in_order": False}, "takes no in_order=False"),
    ],
)
def test_refusals(alone, dataset, options, message):
    with pytest.raises(ConfigError, match=message):
        Batches(dataset, **{"batch_size": 2, **options})
