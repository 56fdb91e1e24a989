"""Runs the examples of docs/spawn.md as a script, in a real Jupyter kernel and under pytest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

PAGE = Path(__file__).parents[3] / "docs" / "spawn.md"


def examples(heading):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


@pytest.mark.heavy
def test_from_a_script(tmp_path):
    (script,) = examples("From a script")
    # Plain pickle finds a class by its name in `__main__`, which in a rank is not the script.
    script += """
class Note: pass
def gather(world):
    dist.all_gather_object(notes := [None, None], Note())
    return notes
assert [type(note) for note in oarlock.spawn(gather, 2)[0]] == [Note, Note]
"""
    (tmp_path / "example.py").write_text(script)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=150)


@pytest.mark.heavy
def test_from_a_notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    # Under pytest's variable, the kernel would leave its streams as they are.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    kernel, client = start_new_kernel(cwd=tmp_path, startup_timeout=100)

    def run(cell):
        shown = []
        client.execute_interactive(cell, timeout=150, output_hook=lambda sent: shown.append(sent["content"]))
        return ["".join(content.get(part, "") for content in shown) for part in ("text", "evalue")]

    try:
        (training, first_error), (failure, second_error) = map(run, examples("From a notebook"))
        (tmp_path / "train.py").write_text("import oarlock; oarlock.init({'world_size': 2})")
        _, bridge = run("%run train.py")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert first_error == second_error == ""
    assert sorted(training.splitlines()) == ["[rank1] gradient 1.5", "gradient 1.5"]
    assert "return 1 / world.rank" in failure
    assert "oarlock.spawn(fn, 2" in bridge


@pytest.mark.heavy
def test_from_a_test_under_xdist(tmp_path):
    (tests,) = examples("From a test")
    (tmp_path / "test_example.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert "5 passed" in done.stdout, done.stdout
