"""What a build of Python or a C library may lack. docs/config.md has the list."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock

# Each came to Linux or glibc after the oldest systems that Python is built on.
NEWER = r"os\.(memfd_create|MFD_|pidfd_|P_PIDFD|copy_file_range|RWF_|getrandom|eventfd|splice|timerfd_)"
NEWER += r"|signal\.pidfd_|fcntl\.F_\w*SEAL|mmap\.MADV_FREE|select\.EPOLLEXCLUSIVE"

SITECUSTOMIZE = """
import mmap, os
for name in dir(os):
    if name.startswith(("memfd_", "pidfd_", "sched_")):
        delattr(os, name)
del mmap.MAP_POPULATE

from oarlock.system import libc
find = libc.find
ABSENT = ("memfd_create", "mallinfo2", "malloc_trim", "mallopt", "__nss_configure_lookup", "on_exit")
libc.find = lambda name: None if name in ABSENT else find(name)
"""

SCRIPT = """
import sys, torch, oarlock
from support.collectives import Case, check, group_on_hosts
world = oarlock.init()
assert world.transport == "shm"
check(Case("all_reduce"), group_on_hosts("ab"))
memory = world.memory()
assert memory.in_use_bytes == memory.reserved_bytes > 0
assert world.release_memory() is False
model = oarlock.parallelize(torch.nn.Linear(2, 2))
oarlock.save(sys.argv[1], model, wait=False)
assert oarlock.load(sys.argv[1], model)
"""


def test_the_code_names_no_call_that_some_builds_lack():
    for path in Path(oarlock.__file__).parent.rglob("*.py"):
        assert not re.search(f"(?<!`)({NEWER})", path.read_text()), path


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_a_job_runs_without_any_of_the_optional_calls(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "job.py").write_text(SCRIPT)
    path = [tmp_path, Path(__file__).parents[1], Path(oarlock.__file__).parents[1]]
    command = [sys.executable, "-m", "oarlock", "run", "-n", "2", "--preload", "oarlock.checkpoint"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([*command, "job.py", "saved"], cwd=tmp_path, env=environment, check=True, timeout=150)
