import random
from itertools import count, islice

import pytest
from torch.utils.data import IterableDataset, get_worker_info

import oarlock
from oarlock import Batches, ConfigError, OarlockError
from oarlock.data import every_sample


def rows(batches):
    return [batch.tolist() for batch in batches]


class Plain(IterableDataset):
    """Divides itself among a loader's workers, as PyTorch's docs advise, and draws."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        numbers = range(23)[info.id :: info.num_workers] if info else range(23)
        return (100 * self.epoch + number + random.random() / 2 for number in numbers)


class StaysAtTheEnd:
    def __init__(self):
        self.next = self.epoch = self.reads = 0

    def __iter__(self):
        while self.next < 23:
            self.next += 1
            self.reads += 1
            yield 100 * self.epoch + self.next - 1 + random.random() / 2

    def state_dict(self):
        return {"next": self.next, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsItsEpochs(StaysAtTheEnd):
    def __iter__(self):
        yield from super().__iter__()
        self.next, self.epoch = 0, self.epoch + 1


class IsToldItsEpoch(StaysAtTheEnd):
    def set_epoch(self, epoch):
        self.next, self.epoch = 0, epoch


class HasAStatefulIterator:
    class Iterator(StaysAtTheEnd):
        def __iter__(self):
            return self

        def __next__(self):
            return next(super().__iter__())

    def __iter__(self):
        return self.Iterator()


STRIDES = {Plain: 100, StaysAtTheEnd: 0, CountsItsEpochs: 100, IsToldItsEpoch: 100, HasAStatefulIterator: 0}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", STRIDES)
def test_an_iterable_resumes_from_a_checkpoint_at_every_step(alone, tmp_path, kind, shuffle):
    def make(**options):
        return Batches(kind(), 5, epochs=3, shuffle=shuffle, **options)

    whole = rows(make())
    numbers = [int(number) for batch in whole for number in batch]
    in_order = [STRIDES[kind] * epoch + number for epoch in range(3) for number in range(23)]
    assert sorted(numbers) == sorted(in_order) and (numbers == in_order) != shuffle
    assert rows(make(num_workers=2)) == whole
    for expected in whole:
        batches = make()
        oarlock.load(tmp_path, batches, missing_ok=True)
        assert next(iter(batches)).tolist() == expected
        oarlock.save(tmp_path, batches)


def test_a_state_dict_spares_reading_again_and_skipping_shows_its_progress(alone, capsys):
    for kind, shown in [(StaysAtTheEnd, ""), (Plain, "skipped 15 of 15 samples")]:
        before, after = Batches(kind(), 5, shuffle=False), Batches(dataset := kind(), 3, shuffle=False)
        rows(islice(before, 3))
        after.load_state_dict(before.state_dict())
        assert [int(number) for batch in after for number in batch] == list(range(15, 23))
        assert getattr(dataset, "reads", 8) == 8
        error = capsys.readouterr().err
        assert shown in error and bool(error) == bool(shown)


@pytest.mark.parametrize("kind", [Plain, CountsItsEpochs])
def test_every_sample_leaves_the_position_of_an_iterable(alone, kind):
    whole = rows(Batches(kind(), 5, epochs=2))
    batches = Batches(kind(), 5, epochs=2)
    for batch in batches:
        assert batch.tolist() == whole[batches.step - 1]
        assert rows(every_sample(batches)) == whole[:5]


def test_an_endless_generator_goes_on_after_a_break_but_cannot_go_back(alone):
    batches = Batches((number for number in count()), 2, shuffle=False)
    assert rows(islice(batches, 1)) + rows(islice(batches, 2)) == [[0, 1], [2, 3], [4, 5]]
    fresh = Batches(count(), 2, shuffle=False)
    fresh.load_state_dict(batches.state_dict())
    assert next(iter(fresh)).tolist() == [6, 7]
    batches.load_state_dict(fresh.state_dict())
    with pytest.raises(ConfigError, match="can be read only once"):
        next(iter(batches))


def test_an_iterable_with_a_length_gives_one(alone):
    class Sized(Plain):
        def __len__(self):
            return 23

    assert len(Batches(Sized(), 5, epochs=2)) == 10


def test_ranks_share_out_an_iterable_and_all_stop_if_it_differs_or_fails_on_one():
    def run(world):
        def failing():
            yield from range(9)
            if world.rank == 1:
                raise ValueError("line 10 is torn")

        if world.size > 1:
            for own in (range(world.rank, 24, 3), range(8 + world.rank)):
                with pytest.raises(ConfigError, match="other samples on rank 1 than on rank 0"):
                    rows(Batches(iter(own), 4))
            with pytest.raises(OarlockError, match="the generator: ValueError: line 10 is torn"):
                rows(Batches(failing(), 4))
        return rows(Batches(Plain(), 7, epochs=2))

    (whole,) = oarlock.spawn(run, 1, timeout=120)
    assert [a + b + c for a, b, c in zip(*oarlock.spawn(run, 3, timeout=120), strict=True)] == whole
