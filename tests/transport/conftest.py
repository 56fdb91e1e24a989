import pytest


@pytest.fixture(autouse=True)
def default_transport(monkeypatch):
    monkeypatch.delenv("OARLOCK_COLLECTIVES", raising=False)
