"""The local bridge: `python train.py` becomes `oarlock run train.py` when the config asks for ranks."""

import builtins
import json
import multiprocessing
import os
import sys
from typing import NoReturn

from oarlock.config import ParallelConfig
from oarlock.config.sources import FILE_VARIABLE, FLAGS_VARIABLE
from oarlock.errors import ConfigError


def hand_to_launcher(config: ParallelConfig) -> NoReturn:
    """Replaces this process, so the launcher gets its pid, terminal and signals. The script starts over."""
    ranks = config.ranks_per_node()
    options, target, arguments = _command_line(config.ranks_needed())
    environ = {**os.environ, FLAGS_VARIABLE: json.dumps(config.settings())}
    environ.pop(FILE_VARIABLE, None)  # Its settings are among those.
    command = [sys.executable, *options, "-m", "oarlock", "run", "-n", str(ranks), *target, *arguments]
    _return_to_first_folder(target)
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, command, environ)


def _command_line(ranks: int) -> tuple[list[str], list[str], list[str]]:
    """Python's own options, what it was told to run, and that program's arguments.

    They come from `sys.orig_argv`, since scripts edit `sys.argv`.
    """
    options: list[str] = []
    rest = sys.orig_argv[1:]
    target: list[str] = []
    while rest and not target:
        word = rest.pop(0)
        if word == "--" or not word.startswith("-"):
            target = [rest.pop(0) if word == "--" else word]
        elif word in ("-W", "-X", "--check-hash-based-pycs"):
            options += [word, rest.pop(0)]
        elif word[1:2] in ("W", "X"):
            options.append(word)
        elif word == "-" or "c" in word.partition("m")[0]:
            break
        else:
            flags, is_module, module = word.partition("m")
            options += [flags] if flags != "-" else []
            target = ["-m", module or rest.pop(0)] if is_module else []
    is_script = target and not (sys.flags.interactive or multiprocessing.parent_process())
    # Under pytest or IPython's %run, the command line is the host's and not the script's.
    is_test = "PYTEST_CURRENT_TEST" in os.environ and "_pytest" in sys.modules
    is_hosted = is_test or hasattr(builtins, "__IPYTHON__")
    if not is_script or is_hosted or not hasattr(sys.modules["__main__"], "__file__"):
        raise ConfigError(
            f"the config asks for {ranks} ranks, which init() can only start from a script. In a notebook, "
            f"a shell or a test, put the work in a function and call oarlock.spawn(fn, {ranks}, config=...)"
        )
    return options, target, rest


def _return_to_first_folder(target: list[str]) -> None:
    """Undoes a `chdir` of the script's, which the ranks will repeat."""
    script = sys.modules["__main__"].__file__ or ""
    if target[0] == "-m":
        # Python puts the folder that it started in first on the path. The script may have changed that too.
        if script.startswith(os.path.join(sys.path[0], *target[1].split("."))) and not sys.flags.safe_path:
            os.chdir(sys.path[0])
    # Python joins the folder that it started in and the path as typed.
    elif not os.path.isabs(target[0]) and script.endswith(os.sep + target[0]):
        os.chdir(script.removesuffix(target[0]))
