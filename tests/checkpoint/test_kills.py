"""Unattended recovery, with SIGKILL to ranks and to the launcher."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.heavy
def test_a_run_that_is_killed_again_and_again_ends_as_an_undisturbed_one(tmp_path):
    # Rank 0 makes a dozen changes to the folder in a save, and this is a kill before each of them.
    kills = [("rank", 0, countdown, True) for countdown in range(1, 15)]
    chance = random.Random(0)
    kills += [("rank", 1, chance.randint(1, 3), True) for _ in range(3)]
    kills += [("rank", chance.randrange(2), chance.randint(1, 50), False) for _ in range(3)]
    kills += [("launcher", 0, chance.randint(1, 20), True) for _ in range(2)]
    chance.shuffle(kills)
    (tmp_path / "kills").write_text(json.dumps(kills))
    (tmp_path / "log").touch()

    launch = [sys.executable, "-m", "oarlock", "run", "-n", "2", "--fsdp", "--max-restarts", "99"]
    launch += ["--preload", "oarlock.checkpoint"]
    command = ["sh", "-c", 'LAUNCHER=$$ exec "$@"', "-", *launch, HERE / "killed_training.py", tmp_path]
    environment = os.environ | {
        "PYTHONPATH": str(HERE.parent),
        "PYTHONWARNINGS": "error::UserWarning:__main__",
    }
    for expected in (-signal.SIGKILL, -signal.SIGKILL, 0):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
        assert done.returncode == expected, done.stderr
        assert "Traceback" not in done.stderr

    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert events[-1] == ["identical", 80]
    assert sum(kind == "resumed" for kind, _ in events) == len(kills) + 1
    steps = [step for _, step in events]
    assert steps == sorted(steps), "a checkpoint that was complete has been lost"
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
