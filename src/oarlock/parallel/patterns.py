"""Names of submodules, in which `*` stands for one dotted part or a piece of one."""

import difflib
from fnmatch import fnmatchcase

from torch import nn

from oarlock.errors import ConfigError


def matching(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    wanted = pattern.split(".")
    return {
        name: module
        for name, module in root.named_modules(remove_duplicate=False)
        if name.count(".") + 1 == len(wanted) and all(map(fnmatchcase, name.split("."), wanted))
    }


def required(root: nn.Module, pattern: str, argument: str) -> dict[str, nn.Module]:
    if found := matching(root, pattern):
        return found
    known = list(dict.fromkeys(generalize(name) for name, _ in root.named_modules() if name))
    near = [name for name in known if name.endswith(f".{pattern}")]
    near += difflib.get_close_matches(pattern, known, n=1)
    hint = f"did you mean {near[0]!r}?" if near else "use the names of named_modules()"
    raise ConfigError(f"{pattern!r} in {argument} matches no submodule of {type(root).__name__}; {hint}")


def generalize(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
