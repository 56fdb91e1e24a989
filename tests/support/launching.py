"""Runs `oarlock run` as a user would, and watches what comes of it."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil

OARLOCK = [sys.executable, "-m", "oarlock"]
LIMIT = 120
# For scripts that need no torch, this spares the test the fork server's imports.
FRESH = ["--start-method", "spawn"]


def eventually(find, what="the condition"):
    deadline = time.monotonic() + LIMIT
    while not (found := find()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(source).lstrip("\n"))
    return path


class Run:
    """One launcher, in `folder`, with its output in files there."""

    def __init__(self, folder, *args, env=None, name="run", before=(), **popen):
        self._files = {stream: Path(folder, f"{name}.{stream}") for stream in ("stdout", "stderr", "json")}
        command = [*before, *OARLOCK, "run", "--report", self._files["json"], *args]
        with self._files["stdout"].open("wb") as stdout, self._files["stderr"].open("wb") as stderr:
            options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr} | popen
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=os.environ | (env or {}), **options
            )

    @property
    def stdout(self):
        return self._files["stdout"].read_text(errors="replace")

    @property
    def stderr(self):
        return self._files["stderr"].read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self._files["json"].read_text()) if self._files["json"].exists() else None

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def sees(self, text, count=1):
        def has_appeared():
            has_ended = self.process.poll() is not None
            found = (self.stdout + self.stderr).count(text) >= count
            assert found or not has_ended, f"ended without {text!r}:\n{self.stdout}{self.stderr}"
            return found

        eventually(has_appeared, repr(text))
        return self

    def ends(self, code=0):
        assert self.process.wait(LIMIT) == code, self.stdout + self.stderr
        return self
