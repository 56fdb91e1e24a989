"""What the fork server has imported, and when a fork of it would differ from a fresh interpreter."""

import atexit
import ctypes
import gc
import importlib
import io
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType

from oarlock.launch.process import system
from oarlock.launch.process.head_start import load_libtorch_beside_sympy
from oarlock.launch.process.variables import import_time_changes

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


_skips_teardown = False


def skip_teardown() -> None:
    """Has this fork exit with 0 right after its exit hooks, leaving its objects as `multiprocessing` does.

    Taking the interpreter apart writes to thousands of shared pages, which takes longer than a short job.
    """
    global _skips_teardown
    _skips_teardown = True


class Warmth:
    def __init__(self) -> None:
        self.error = ""
        """Why the imports failed."""
        self.added_variables: dict[str, str] = {}
        self._env = dict(os.environ)
        self._modules: dict[str, ModuleType] = {}
        self._user_files: dict[str, int | None] = {}
        self._is_unsafe = False
        self._child: int | None = None

    def load(self, preload: Sequence[str], user_modules: Sequence[str], user_path: str) -> None:
        # Registered before any other hook, so that it runs after them all.
        atexit.register(self._prepare_exit)
        # A collection writes to every object, and a page that a child writes to is no longer shared.
        gc.disable()
        # Otherwise, asking whether CUDA is available starts the driver, which no fork survives.
        os.environ.setdefault(_ASK_NVML, "1")
        if "torch._dynamo" in preload:
            load_libtorch_beside_sympy()
        self._import(preload)
        # Else every child would unregister PyTorch's Python operators at exit, for a tenth of a second.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        if user_modules:
            self._import_for_user(user_modules, user_path)
        if _ASK_NVML not in self._env:
            del os.environ[_ASK_NVML]
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            self._give_up("a preloaded module initialises CUDA")
        gc.freeze()
        gc.enable()
        self.added_variables = {name: value for name, value in os.environ.items() if name not in self._env}
        self._modules = dict(sys.modules)

    def suits(self, env: Mapping[str, str], search_path: Sequence[str]) -> bool:
        """Whether importing everything afresh, with this environment and path, would give the same."""
        return not (
            self._is_unsafe
            or import_time_changes(self.added_variables | self._env, self.added_variables | dict(env))
            or any(_modified(file) != when for file, when in self._user_files.items())
            or any(self._is_shadowed_from(folder) for folder in search_path if folder not in sys.path)
        )

    def adopt(self) -> None:
        """Makes a new child its own process."""
        self._child = os.getpid()
        system.skip_inherited_destructors()
        _reopen_streams()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if tempfile := sys.modules.get("tempfile"):
            setattr(tempfile, "tempdir", None)  # noqa: B010

    def _import(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                self.error = self.error or f"cannot preload {name!r}: {type(error).__name__}: {error}"

    def _import_for_user(self, names: Sequence[str], path: str) -> None:
        known, threads = set(sys.modules), _native_threads()
        sys.path.insert(0, path)
        self._import(names)
        sys.path.remove(path)
        files = (
            getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - known
        )
        self._user_files = {file: _modified(file) for file in files if file}
        torch = sys.modules.get("torch")
        may_have_pool = torch and torch.get_num_threads() > 1 and _native_threads() > threads
        if may_have_pool or threading.active_count() > 1:
            self._give_up(f"--preload {','.join(names)} starts threads")

    def _give_up(self, why: str) -> None:
        self._is_unsafe = True
        print(f"oarlock: {why}, so the ranks start in fresh interpreters", file=sys.stderr)

    def _is_shadowed_from(self, folder: str) -> bool:
        """Whether the folder has a module of its own under a name that is already imported."""
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            return False
        for entry in entries:
            spec = getattr(self._modules.get(entry.removesuffix(".py")), "__spec__", None)
            if spec and spec.has_location and entry != "__main__.py":
                file = os.path.join(folder, entry if entry.endswith(".py") else f"{entry}/__init__.py")
                if os.path.isfile(file) and not os.path.samefile(file, spec.origin):
                    return True
        return False

    def _prepare_exit(self) -> None:
        """Lets Python tear down what the child made, and spares it the 2,000 modules that it inherited."""
        if os.getpid() != self._child:
            return
        gc.collect()
        for thing in gc.get_objects():
            # An inherited module may hold the last reference to it, and will never let go.
            if issubclass(type(thing), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
                with suppress(Exception):
                    thing.flush()
        if _skips_teardown:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            ctypes.CDLL(None).fflush(None)
            os._exit(0)
        for name, module in list(sys.modules.items()):
            if self._modules.get(name) is not module:
                # If something else holds its globals, it lives as long as they do, and Python empties it.
                if type(module) is ModuleType and sys.getrefcount(vars(module)) > 2:
                    vars(module)["__oarlock_module__"] = module
            elif name.partition(".")[0] not in sys.stdlib_module_names:
                del sys.modules[name]
        # They are emptied from last to first, and the script's objects may need the others to close.
        if "__main__" in sys.modules:
            sys.modules["__main__"] = sys.modules.pop("__main__")
        sys.modules.pop("__mp_main__", None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._modules))


def _reopen_streams() -> None:
    """The server's stream objects remember the files that they were made for, and whether those can seek."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
        raw.name = f"<{name}>"
        binary = raw if fd else io.BufferedReader(raw)
        new = io.TextIOWrapper(binary, old.encoding, old.errors, newline="\n", write_through=True)
        vars(new)["mode"] = "w" if fd else "r"
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _modified(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


def _native_threads() -> int:
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
