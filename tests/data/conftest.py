import pytest

import oarlock


@pytest.fixture
def alone():
    with oarlock.init() as world:
        yield world
