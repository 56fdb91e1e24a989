"""Hooks on a script's import of torch, which is real in a fresh interpreter and only a look-up in a fork."""

import builtins
import faulthandler
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oarlock.launch.process import child
from oarlock.launch.process.variables import import_time_changes
from oarlock.launch.rank.watcher import STACK_SIGNAL


def after_torch_import(callback: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _AfterTorch(callback))


class _AfterTorch:
    """Calls back once torch is imported, and no module of ours is half-way through importing it."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" and not name.startswith("oarlock."):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                self._depth += 1
                try:
                    execute(module)
                finally:
                    self._depth -= 1
                if not self._depth and "torch" in sys.modules and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback()

            loader.exec_module = execute_and_call_back
        return spec


def restart_if_variables_change() -> None:
    """The net under `fresh.sets_import_time_variables`, for what reading the source cannot show.

    A fork that reaches its first `import torch` with such a variable changed starts over, fresh.
    """
    if "torch" not in sys.modules or not child.is_forked():
        return
    before, real_import, pid = dict(os.environ), builtins.__import__, os.getpid()
    is_armed = True

    def checked_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        nonlocal is_armed
        importer = globals.get("__name__", "") if isinstance(globals, dict) else ""
        # If PyTorch's code is running, the script got hold of it some other way, and it is too late.
        is_late = importer.partition(".")[0] == "torch" or os.getpid() != pid
        if is_armed and (is_late or (not level and name.partition(".")[0] in ("torch", "oarlock"))):
            if importer.startswith("oarlock.launch."):
                return real_import(name, globals, locals, fromlist, level)
            is_armed = False
            if builtins.__import__ is checked_import:
                builtins.__import__ = real_import
            if not is_late and (changed := import_time_changes(before, os.environ)):
                print(
                    f"oarlock: the script set {changed[0]} before importing torch, so it starts again in a "
                    "fresh interpreter; `--start-method spawn` does that from the start",
                    file=sys.stderr,
                )
                faulthandler.unregister(STACK_SIGNAL)
                child.start_afresh(before)
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = checked_import
