"""Builds the C core. It is optional: without it Oarlock runs on Gloo."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "oarlock.shm._core",
    sources=sorted(glob("src/oarlock/shm/core/*.c")),
    depends=sorted(glob("src/oarlock/shm/core/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # No contraction into fused multiply-adds: every processor must give the same bits.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[core] if sys.platform == "linux" and core.sources else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
