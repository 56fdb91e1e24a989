from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from oarlock import ConfigError
from oarlock.data.rows import count_rows, count_samples, record_samples, take_rows, without_rows
from oarlock.world.tree import map_tensors

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    note: str


def test_rows_are_taken_from_every_column_and_the_structure_is_kept():
    x = torch.arange(4)
    batch = UserDict(
        names=["a", "b", "c", "d"], pair=Pair(x, [x]), record=Record(x, "n"), scale=torch.tensor(2)
    )

    part = take_rows(batch, 1, 3)

    assert type(part) is UserDict
    assert part["names"] == ["b", "c"]
    assert part["pair"].x.tolist() == part["pair"].y[0].tolist() == part["record"].x.tolist() == [1, 2]
    assert (part["record"].note, part["scale"]) == ("n", 2)
    assert (count_rows(batch), count_rows(part), count_rows(take_rows(batch, 0, 0))) == (4, 2, 0)


def test_mapping_leaves_the_original_and_other_values_alone():
    batch = {"x": (torch.ones(2), None), "sizes": [1, 2]}
    doubled = map_tensors(lambda tensor: tensor * 2, batch)
    assert (doubled["x"][0].tolist(), doubled["x"][1], doubled["sizes"]) == ([2, 2], None, [1, 2])
    assert batch["x"][0].tolist() == [1, 1]


def test_a_batch_without_rows_is_refused():
    with pytest.raises(ConfigError, match="cannot count the rows of a dict"):
        count_rows({"scale": torch.tensor(1.0)})


def images(count):
    return [torch.full((3, 4 + index, 4), float(index)) for index in range(count)]


def targets(count):
    return [{"boxes": torch.ones(index, 4), "id": torch.tensor(index)} for index in range(count)]


BATCHES = {
    "pair": lambda n: [torch.ones(n, 3), torch.ones(n, 3)],
    "triple": lambda n: (torch.ones(n, 3), torch.ones(n, 5), torch.ones(n, 2)),
    "images and labels": lambda n: (images(n), torch.arange(n)),
    "detection": lambda n: (tuple(images(n)), tuple(targets(n))),
    "label lists": lambda n: {"x": torch.ones(n, 2), "labels": [[0] * (1 + i % 2) for i in range(n)]},
    "strings": lambda n: {"prompt": ["a"] * n, "turns": [["b"] * (1 + i) for i in range(n)]},
    "objects": lambda n: ([object() for _ in range(n)], torch.arange(n)),
    "broadcast first": lambda n: (torch.ones(1, 3), torch.ones(n, 3), torch.ones(n, 3)),
    "setting": lambda n: {"size": [224] * 9, "x": torch.ones(n, 3)},
    "views": lambda n: ([torch.ones(n, 3), torch.ones(n, 3)], torch.arange(n)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_samples_are_counted_and_cut_whatever_their_number(name):
    for count in range(1, 7):
        batch = BATCHES[name](count)
        samples = count_samples(batch)
        assert (samples.number, samples.doubt) == (count, None)
        if samples.uncuttable:
            assert (name, count) in [("images and labels", 3), ("detection", 3), ("views", 2)]
        else:
            assert count_rows(take_rows(batch, 1, count)) == count - 1 or count == 1


def test_lists_are_cut_by_sample_and_not_by_channel():
    part = take_rows((images(4), targets(4)), 1, 3)
    assert [image.shape for image in part[0]] == [(3, 5, 4), (3, 6, 4)]
    assert [target["id"] for target in part[1]] == [1, 2]
    assert without_rows((images(1), targets(1))) == ([], [])
    assert without_rows([torch.ones(1, 2)])[0].shape == (0, 2)
    assert without_rows({"pairs": torch.ones(2, 5)})["pairs"].shape == (0, 5)


def test_a_batch_with_two_readings_says_so_unless_its_count_is_known():
    batch = {"images": images(5)}
    assert "3 or 5 samples" in count_samples(batch).doubt
    record_samples(batch, 5)
    assert count_samples(dict(batch)) == (5, None, None)
    assert count_samples({"images": batch["images"][:4]}).doubt


def test_other_rows_than_samples_are_not_cut():
    stacked = {"ids": torch.ones(8, 5)}
    record_samples(stacked, 4)
    assert count_samples(stacked) == (4, None, "the batch has 4 samples, but 8 rows")
