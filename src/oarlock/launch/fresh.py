"""Reads a script to see whether it sets variables that torch reads at import, and so cannot run in a fork."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from oarlock.launch.process.variables import COMPILER_PREFIXES, is_read_at_import
from oarlock.launch.rank.script import Script

_ENVIRON = ("environ", "environb")
_SETTERS = ("setdefault", "update", "pop", "__setitem__")
_FUNCTIONS = ("putenv", "unsetenv", "load_dotenv")


def sets_import_time_variables(script: Script) -> bool:
    """Follows the script's imports of the modules beside it, in the order in which they run."""
    reader = _Reader(Path(script.folder))
    if script.is_module:
        return reader.imports(script.name) or reader.imports(f"{script.name}.__main__")
    file = Path(script.name)
    return reader.runs(file / "__main__.py" if file.is_dir() else file, package="")


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: set[Path] = set()
        self._has_torch = False

    def imports(self, name: str) -> bool:
        parts = name.split(".")
        self._has_torch |= parts[0] == "torch"
        for length in range(1, len(parts) + 1):
            stem = self._root.joinpath(*parts[:length])
            if self.runs(stem / "__init__.py", ".".join(parts[:length])):
                return True
            if self.runs(Path(f"{stem}.py"), ".".join(parts[: length - 1])):
                return True
        return False

    def runs(self, file: Path, package: str) -> bool:
        if file in self._seen:
            return False
        self._seen.add(file)
        try:
            # Reading a pipe would empty it. Parsing is slow, so pass over files that cannot matter.
            source = file.read_bytes() if file.is_file() else b""
            if self._has_torch and len(self._seen) > 1 and not _mentions_compiler(source):
                return False
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return False
        return any(self._needs_fresh(node, package) for node in _in_order(tree))

    def _needs_fresh(self, node: ast.AST, package: str) -> bool:
        if isinstance(node, ast.Import):
            return any(self.imports(alias.name) for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
            base = [part for part in (*parents, node.module) if part]
            return any(self.imports(".".join([*base, alias.name])) for alias in node.names)
        names = _variables_set_by(node)
        if self._has_torch:
            return any(name and name.startswith(COMPILER_PREFIXES) for name in names)
        return any(name is None or is_read_at_import(name) for name in names)


def _mentions_compiler(source: bytes) -> bool:
    return any(prefix.encode() in source for prefix in COMPILER_PREFIXES)


def _in_order(tree: ast.AST) -> Iterator[ast.AST]:
    """The nodes in the order of the source, without the imports in functions, which may run much later."""
    pending = [(tree, False)]
    while pending:
        node, is_deferred = pending.pop()
        if not (is_deferred and _imports_torch(node)):
            yield node
        is_deferred |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        pending += [(inner, is_deferred) for inner in reversed(list(ast.iter_child_nodes(node)))]


def _imports_torch(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name.partition(".")[0] == "torch" for alias in node.names)
    return isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch"


def _variables_set_by(node: ast.AST) -> list[str | None]:
    """The names that this node sets or removes, with None for one that is computed."""
    if (
        isinstance(node, ast.Subscript)
        and not isinstance(node.ctx, ast.Load)
        and _name(node.value) in _ENVIRON
    ):
        return [_literal(node.slice)]
    if isinstance(node, ast.AugAssign) and _name(node.target) in _ENVIRON:
        return _keys(node.value)
    if isinstance(node, ast.Call):
        function = node.func
        is_method = isinstance(function, ast.Attribute) and _name(function.value) in _ENVIRON
        if _name(function) in (_SETTERS if is_method else _FUNCTIONS):
            if _name(function) == "load_dotenv":
                return [None]
            return [*(_keys(node.args[0]) if node.args else []), *(keyword.arg for keyword in node.keywords)]
    return []


def _keys(node: ast.AST) -> list[str | None]:
    return [_literal(key) for key in node.keys] if isinstance(node, ast.Dict) else [_literal(node)]


def _name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _literal(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
