import pytest
from support.two_levels import measure

pytestmark = pytest.mark.cluster


def test_a_tensor_crosses_the_link_once_a_host():
    sent = {row["transport"]: row["sent"] for row in measure([4 << 20], rounds=1)}
    assert 1 <= sent["shm+gloo"] < 1.1 < 1.4 < sent["gloo"]
