import os
import sys

import pytest

from oarlock.system import libc, memfd


@pytest.mark.parametrize("system_has_it", [True, False])
def test_a_file_without_a_path_on_any_python(monkeypatch, system_has_it):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if not system_has_it:
        monkeypatch.setattr(libc, "find", lambda name: None)
    with open(memfd.create("notes"), "w+b", buffering=0) as file:
        file.write(b"kept")
        assert os.pread(file.fileno(), 9, 0) == b"kept"
        assert os.fstat(file.fileno()).st_nlink == 0
        assert not os.get_inheritable(file.fileno())
        if sys.platform == "linux":
            assert ("memfd:notes" in os.readlink(f"/proc/self/fd/{file.fileno()}")) == system_has_it
