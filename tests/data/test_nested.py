from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from oarlock import ConfigError
from oarlock.data.nested import count_rows, map_tensors, take_rows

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
