import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.shm import segment

CORE = Path(__file__).parents[2] / "src/oarlock/shm/core"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the core is for Linux")


def test_the_core_is_built():
    assert segment.UNAVAILABLE is None


@pytest.mark.heavy
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_a_soak_under_a_sanitizer(tmp_path, sanitizer):
    sources = [path for path in CORE.glob("*.c") if not path.name.startswith("binding")]
    soak = tmp_path / "soak"
    flags = [
        "-std=c11",
        "-g",
        "-Wall",
        "-Werror",
        f"-fsanitize={sanitizer}",
        "-fno-sanitize-recover=all",
        "-pthread",
    ]
    subprocess.run(
        ["cc", *flags, f"-I{CORE}", Path(__file__).with_name("soak.c"), *sources, "-o", soak],
        check=True,
        timeout=120,
    )
    for ranks, rounds in [(2, 60), (5, 12)]:
        # Older sanitizers cannot place their shadow memory under the address randomisation of newer kernels.
        command = ["setarch", "-R", soak, str(ranks), str(rounds), "1"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=150)
        assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr
