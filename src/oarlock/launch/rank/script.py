"""Runs a script or a module as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from oarlock.launch.forkserver.child import recheck_at_torch_import


@dataclass(frozen=True)
class Script:
    name: str
    args: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def command(self) -> list[str]:
        """What follows `python` on the command line."""
        return [*(["-m"] if self.is_module else []), self.name, *self.args]

    @property
    def folder(self) -> str:
        """What Python puts first on `sys.path`."""
        if self.is_module:
            return os.getcwd()
        return (
            os.path.abspath(self.name) if self._is_archive else os.path.dirname(os.path.realpath(self.name))
        )

    @property
    def file(self) -> str:
        """Its source, if it is in the folder."""
        path = os.path.join(*self.name.split(".")) if self.is_module else self.name
        if os.path.isdir(path):
            return os.path.join(path, "__main__.py")
        return f"{path}.py" if self.is_module else path

    @property
    def _is_archive(self) -> bool:
        return pkgutil.get_importer(self.name) is not None

    def __call__(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if "__mp_main__" in sys.modules:
            # multiprocessing made this alias when it was preloaded. Its workers' pickles name it.
            sys.modules["__mp_main__"] = main
        sys.argv = ["-m" if self.is_module else self.name, *self.args]
        sys.orig_argv = [sys.executable, "-u", *self.command]
        if self.is_module or self._is_archive:
            recheck_at_torch_import()
            # The interpreter's own way. `run_module` would take `__main__` away before the exit hooks.
            vars(runpy)["_run_module_as_main"](self.name if self.is_module else "__main__", self.is_module)
            return
        file = os.path.join(os.getcwd(), self.name)
        if file.endswith(".pyc"):
            main.__loader__ = SourcelessFileLoader("__main__", file)
            code = main.__loader__.get_code("__main__")
        else:
            main.__loader__ = SourceFileLoader("__main__", file)
            with open(file, "rb") as source:
                code = compile(source.read(), file, "exec", dont_inherit=True)
        vars(main).update(__file__=file, __cached__=None)
        recheck_at_torch_import()
        assert code is not None
        exec(code, vars(main))
