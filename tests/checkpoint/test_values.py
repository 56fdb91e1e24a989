from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.training import Holder

import oarlock

pytestmark = pytest.mark.usefixtures("alone")


def round_trip(path, state):
    oarlock.save(path, Holder(state), keep=1)
    holder = Holder()
    oarlock.load(path, holder)
    return holder.state


def test_plain_values_come_back_as_they_were(tmp_path):
    keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers())
    states = st.recursive(
        keys | st.floats() | st.complex_numbers(),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
        max_leaves=8,
    )

    @settings(derandomize=True, max_examples=40, deadline=None, database=None)
    @given(states)
    def check(state):
        assert repr(round_trip(tmp_path, state)) == repr(state)

    check()


def test_library_types_come_back_as_they_were(tmp_path):
    state = {
        "mappings": [Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), {"type": "tensor"}],
        "collections": [deque([1], maxlen=3), {1, 2}, frozenset([3]), torch.Size([2])],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.tensor(0.1), torch.arange(6).view(2, 3).t()],
        "numpy": [np.float64(0.1), np.bool_(True), np.arange(4, dtype=np.uint32)[::-1], np.zeros(())],
        "generator": np.random.default_rng(0).bit_generator.state,
        "path": Path("a/b"),
        1: torch.ones(1),
        "1": torch.zeros(1),
    }
    assert repr(round_trip(tmp_path, state)) == repr(state)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (len, "is a builtin_function"),
        (np.array(["text"]), "is a ndarray"),
        (torch.eye(2).to_sparse(), "is a sparse"),
    ],
)
def test_what_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path, value, message):
    with pytest.raises(oarlock.CheckpointError, match=f"Holder/deep/0 {message}"):
        oarlock.save(tmp_path, Holder({"deep": [value]}))
    assert not list(tmp_path.iterdir())
