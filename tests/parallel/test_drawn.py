"""Draws a model, a batch, a loss, a loop and a layout from common habits, and compares with plain PyTorch.

`--hypothesis-profile=long` draws many more.
"""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import drawn
from support.habits import LAYOUTS, assert_all_exact

HABITS = st.builds(
    drawn.Drawn,
    **{field: st.sampled_from(list(choices)) for field, choices in drawn.CHOICES.items()},
    rows=st.lists(st.integers(1, 7), min_size=3, max_size=5).map(tuple),
)


@pytest.mark.heavy
@settings(
    derandomize=True,
    deadline=None,
    max_examples=settings().max_examples // 10,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(list(LAYOUTS)), st.lists(HABITS, min_size=5, max_size=5))
def test_any_mix_of_habits_is_exact(name, habits):
    assert_all_exact(name, habits)
