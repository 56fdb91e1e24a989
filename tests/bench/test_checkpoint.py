import json

import pytest

from oarlock.cli.main import main


@pytest.mark.heavy
def test_it_measures_both_sides_and_leaves_no_files(tmp_path, capsys):
    command = ["bench", "checkpoint", "--megabytes", "1", "--rounds", "1", "--dir", str(tmp_path)]
    assert main([*command, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert all(
        row[f"{name}_seconds"] > 0 for name in ("save", "bare_save", "load", "bare_load", "background_hold")
    )

    assert main([*command, "-n", "1"]) == 0
    assert "wait=False holds" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
