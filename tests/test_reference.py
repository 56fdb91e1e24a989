"""docs/reference.md names everything that is public."""

import re
from pathlib import Path

import oarlock
from oarlock.cli.bench import BENCHMARKS
from oarlock.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]


def test_every_public_name_command_and_variable_is_listed():
    sources = "".join(path.read_text() for path in (ROOT / "src" / "oarlock").rglob("*.py"))
    names = {
        *(f"`{name}" for name in oarlock.__all__),
        *(f"`oarlock {command}" for command in COMMANDS),
        *BENCHMARKS,
        *re.findall(r"OARLOCK_[A-Z_]+", sources),
    }
    page = (ROOT / "docs" / "reference.md").read_text()
    assert sorted(name for name in names if name not in page) == []
