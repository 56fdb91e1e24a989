import pytest

import oarlock


@pytest.fixture
def alone():
    with oarlock.init() as world:
        yield world


@pytest.fixture(autouse=True)
def preloaded(monkeypatch):
    """So that no rank has to import FSDP and distributed checkpoint by itself."""
    monkeypatch.setenv("OARLOCK_PRELOAD", "oarlock.checkpoint")
