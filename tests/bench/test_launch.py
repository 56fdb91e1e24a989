import json
import sys

import pytest

from oarlock.bench import launch
from oarlock.cli.main import main


@pytest.mark.heavy
def test_spawn_is_measured_beside_its_peer(capsys):
    assert main(["bench", "launch", "--only", "spawn", "--repeats", "1", "--json"]) == 0
    first, warm = json.loads(capsys.readouterr().out)
    assert (first["name"], warm["name"]) == ("spawn, first call, 2 ranks", "spawn, warm, 2 ranks")
    assert warm["ratio"] == warm["peer"] / warm["oarlock"]


@pytest.mark.skipif(sys.platform != "linux", reason="PSS is Linux's")
@pytest.mark.heavy
def test_every_case_of_a_launcher_fills_the_table(capsys, monkeypatch):
    # torchrun would take most of a minute for these, so only our side really runs.
    monkeypatch.setattr(launch, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(launch, "_medians", lambda measure, _: [(value, 1.0) for value in measure("oarlock")])
    assert main(["bench", "launch", "--only", "restart", "hold", "--ranks", "2"]) == 0
    table = capsys.readouterr().out
    assert all(name in table for name in ("fault to the next step", "total memory (PSS)", "idle launcher"))
