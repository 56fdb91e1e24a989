"""Uses a second core for part of the import of torch, which is most of a short job's time."""

import ctypes
import importlib
import importlib.util
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

# SymPy's imports that load libraries of their own. Those would have to wait for libtorch.
_BEFORE_SYMPY = ("cmath", "decimal", "random", "shutil", "unicodedata")


def load_libtorch_beside_sympy() -> None:
    """Linking libtorch needs no GIL, and takes as long as importing SymPy, which Dynamo needs.

    Builds for accelerators are left alone, since they prepare the way for their libraries in Python.
    """
    spec = importlib.util.find_spec("torch")
    if sys.platform != "linux" or spec is None or spec.origin is None:
        return
    folder = Path(spec.origin).with_name("lib")
    if any((folder / f"libtorch_{device}.so").exists() for device in ("cuda", "hip", "xpu")):
        return
    for name in _BEFORE_SYMPY:
        importlib.import_module(name)
    # A foreign call releases the GIL, which `ctypes.CDLL` itself does not. If it fails, torch will say why.
    dlopen = getattr(ctypes.CDLL(None), "dlopen", lambda *_: None)

    def link() -> None:
        if dlopen(bytes(folder / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(bytes(folder / "libtorch_cpu.so"), sys.getdlopenflags())

    linker = threading.Thread(target=link)
    linker.start()
    with suppress(ImportError):
        importlib.import_module("sympy")
    linker.join()
