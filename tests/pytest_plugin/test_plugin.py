"""One real pytest run of tests that pass, fail and skip in every way, and what it reported of each."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

SUITE = """
import os, signal, time, unittest
import pytest
import torch.distributed as dist

ranks = pytest.mark.ranks

@pytest.fixture(params=[10])
def shifted(world, request, tmp_path):
    yield world.rank + request.param
    print("torn down")

@ranks(1, 2)
def test_sizes(): print("size", dist.get_world_size())

@ranks(2)
def test_fixture(world, shifted): assert shifted == world.rank + 10

@ranks(1)
class TestClass:
    @pytest.fixture
    def own(self, world): self.size = world.size

    def test_method(self, own, monkeypatch):
        monkeypatch.setattr(self, "size", self.size + 1)
        assert self.size == 2

@ranks(2)
def test_assertion(world):
    print("said", world.rank)
    assert {"same": 0, "rank": world.rank} == {"same": 0, "rank": 0}
    dist.barrier()

@ranks(1)
def test_raises():
    with pytest.raises(KeyError): pass

@ranks(2)
def test_skip(world):
    if world.rank: pytest.skip("not on rank 1")
    dist.barrier()

@ranks(2)
def test_skip_hides_nothing(world):
    if world.rank == 0: pytest.skip()
    time.sleep(0.5)
    assert world.rank == 0

@ranks(1)
def test_xfail_call(): pytest.xfail("known")

@ranks(1)
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfail_mark(): raise KeyError

@ranks(2)
def test_crash(world):
    if world.rank: os.kill(os.getpid(), signal.SIGKILL)

@ranks(1, timeout=0.5)
def test_hang(): time.sleep(600)

@ranks(1)
def test_unsendable(tmp_path, capsys): pass

def test_unmarked(world): pass

@ranks(0)
def test_no_ranks(): pass

@ranks(2, confg={})
def test_misspelt(): pass

@ranks(2)
class TestUnit(unittest.TestCase):
    def test_unit(self): pass
"""


def run_pytest(folder, source, *flags):
    (folder / "test_suite.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--strict-markers", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    run_pytest(folder, SUITE, "--junit-xml=report.xml", "-o", "junit_logging=all")
    found = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        outcome = next((part for part in case if not part.tag.startswith("system")), None)
        name = "passed" if outcome is None else outcome.get("type", outcome.tag)
        found[case.get("name")] = name, "".join(f"{part.get('message')}{part.text}" for part in case)
    return found


@pytest.mark.parametrize(
    ("test", "outcome", "words"),
    [
        ("test_sizes[1ranks]", "passed", ["size 1"]),
        ("test_sizes[2ranks]", "passed", ["size 2"]),
        ("test_fixture[10]", "passed", ["[rank1] torn down"]),
        ("test_method", "passed", []),
        ("test_assertion", "failure", [">       assert {", "{'rank': 1} != {'rank': 0}", "on rank 1 of 2"]),
        ("test_assertion", "failure", ["[rank1] said 1"]),
        ("test_raises", "failure", ["DID NOT RAISE", "on rank 0 of 1"]),
        ("test_skip", "pytest.skip", ["not on rank 1", "test_suite.py"]),
        ("test_skip_hides_nothing", "failure", ["assert 1 == 0"]),
        ("test_xfail_call", "pytest.xfail", ["known"]),
        ("test_xfail_mark", "pytest.xfail", []),
        ("test_crash", "failure", ["rank 1", "SIGKILL"]),
        ("test_hang", "failure", ["timeout"]),
        ("test_unsendable", "failure", ["the fixture `capsys` cannot be sent"]),
        ("test_unmarked", "error", ["needs a test marked"]),
        ("test_no_ranks", "failure", ["nproc=0 is not valid"]),
        ("test_misspelt", "error", ["no option confg"]),
        ("test_unit", "error", ["cannot run async tests or unittest classes"]),
    ],
)
def test_what_pytest_reports(reports, test, outcome, words):
    found, text = reports[test]
    assert (found, [word for word in words if word not in text]) == (outcome, []), text


def test_unused_it_imports_nothing_heavy(tmp_path):
    source = """
import sys
def test_modules():
    assert "oarlock.pytest_plugin" in sys.modules
    assert not {"torch", "cloudpickle", "oarlock.launch", "oarlock.config"} & sys.modules.keys()
"""
    done = run_pytest(tmp_path, source)
    assert done.returncode == 0, done.stdout
