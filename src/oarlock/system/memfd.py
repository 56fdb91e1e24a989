"""Files in memory that have no path."""

import os
import tempfile

from oarlock.system import libc

_MFD_CLOEXEC = 1


def create(name: str) -> int:
    """A new, empty file's descriptor, closed on exec. `name` only shows in /proc.

    conda-forge's Pythons have no `os.memfd_create`. Where the system has no such call either, the file is an
    unlinked temporary one.
    """
    memfd_create = libc.find("memfd_create")
    if memfd_create and (fd := int(memfd_create(os.fsencode(name), _MFD_CLOEXEC))) >= 0:
        return fd
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())
