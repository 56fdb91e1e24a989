import os
from contextlib import closing
from dataclasses import dataclass, field

import pytest
from support.launching import LIMIT, Run, write

from oarlock.launch.job import Job, Limits, with_thread_default
from oarlock.launch.local import supervise
from oarlock.launch.output.sink import Sink
from oarlock.launch.process.client import ForkServer
from oarlock.launch.rank.script import Script

PRELUDE = """\
import ctypes, datetime, os, signal, sys, threading, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
"""


@dataclass
class Collected(Sink):
    output: dict = field(default_factory=dict)
    notices: list = field(default_factory=list)
    report: object = None

    def write(self, local_rank, stream, data):
        self.output[local_rank, stream] = self.output.get((local_rank, stream), b"") + data

    def notice(self, text):
        self.notices.append(text)

    def stdout(self, rank=0):
        return self.output[rank, "stdout"].decode()

    def stderr(self, rank=0):
        return self.output[rank, "stderr"].decode()

    def succeeded(self):
        assert self.report is None, self.report.message
        return self

    def failed(self, kind, culprits, *phrases):
        assert self.report, self.output
        assert (self.report.kind, self.report.culprits) == (kind, culprits), self.report.message
        for phrase in phrases:
            assert phrase in self.report.message
        return self


@pytest.fixture(scope="session")
def server():
    """One import of torch serves all the tests that drive the supervisor directly."""
    with closing(ForkServer(env=with_thread_default(dict(os.environ), 2))) as warm:
        yield warm


@pytest.fixture
def job(server, tmp_path):
    """Runs a script in forks, as `oarlock run` does once it has read its flags."""

    def run(source, nproc=2, *, env=None, prelude=PRELUDE, script=None, fresh=False, **limits):
        if script is None:
            path = write(tmp_path / "train.py", source)
            path.write_text(prelude + path.read_text())
            script = Script(str(path))
        sink = Collected()
        spec = Job(
            lambda _: script,
            nproc,
            server.env | (env or {}),
            str(tmp_path),
            path_first=[str(tmp_path)],
            fresh=fresh,
            limits=Limits(**{"total": LIMIT} | limits),
        )
        sink.report = supervise(server, spec, sink).report
        return sink

    return run


@pytest.fixture
def launch(tmp_path):
    """Starts `oarlock run` in the test's folder."""
    runs = []

    def start(*args, **options):
        runs.append(Run(tmp_path, *args, **{"name": f"run{len(runs)}"} | options))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        run.process.wait()
