"""Sends functions, arguments and results between the caller and its ranks."""

import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Sequence
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from oarlock.system import memory


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: object) -> Any:
        # Some releases of cloudpickle drop the file's name, and with it every traceback's lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle knows only plain modules, and PyTorch's configs are of a subclass.
        is_special_module = isinstance(value, ModuleType) and type(value) is not ModuleType
        if is_special_module and sys.modules.get(name := vars(value).get("__name__", "")) is value:
            return import_module, (name,)
        return _reduce_tensor(value) or super().reducer_override(value)


def _reduce_tensor(value: Any) -> Any:
    """Lets views share their storage. Plain pickle gives each a copy, so a tensor's rows can fill memory."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
        data = memory.view(value.data_ptr(), value.nbytes(), value)
        return _storage, (pickle.PickleBuffer(data.toreadonly()),)
    if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
        is_special = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg() or vars(value)
        if not is_special and value.untyped_storage().nbytes():
            view = value.storage_offset(), tuple(value.shape), value.stride()
            return _tensor, (value.untyped_storage(), value.dtype, view, value.requires_grad)
    return None


def _storage(data: bytes) -> Any:
    storage = import_module("torch").UntypedStorage(len(data), device="cpu")
    memory.view(storage.data_ptr(), len(data), storage)[:] = data
    return storage


def _tensor(storage: Any, dtype: Any, view: Any, requires_grad: bool) -> Any:
    empty = import_module("torch").empty(0, dtype=dtype, device="cpu")
    return empty.set_(storage, *view).requires_grad_(requires_grad)


class CallPickler(_TensorPickler):
    """Sends code by name where a rank can import it, and by value where it cannot."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[type | FunctionType] = []
        self._sources: dict[str, Any] = {}
        self._modules: set[str] = set()

    def send(self, call: object) -> None:
        self.dump(call)
        self.dump((list(self.definitions), self._sources))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, ModuleType):
            self._consider(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._consider(value.__module__)
            self.definitions.append(value)
        if isinstance(value, FunctionType):
            # A notebook's cells are in no file, and tracebacks should show their lines all the same.
            entry = linecache.cache.get(value.__code__.co_filename, ())
            if len(entry) == 4 and entry[1] is None:
                self._sources[value.__code__.co_filename] = entry
        return super().reducer_override(value)

    def _consider(self, name: str) -> None:
        if name not in self._modules and name != "__main__":
            self._modules.add(name)
            module = sys.modules.get(name)
            # A module that calls `spawn` while it is being imported would do so again in every rank.
            is_loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
            if module and module.__name__ == name and (is_loading or not _is_importable(name)):
                cloudpickle.register_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    """Whether a fresh process finds this very module. It would not find one that was loaded by its path."""
    package = name.partition(".")[0]  # Below its own name, a package may register modules of any sort.
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    if spec is None or not spec.has_location or package not in sys.modules:
        return spec is not None
    loaded = getattr(sys.modules[package], "__file__", None)
    return loaded is not None and os.path.realpath(loaded) == os.path.realpath(spec.origin or "")


def receive_call(file: Any) -> tuple[Any, list[Any]]:
    """What `CallPickler.send` sent, and this process's copies of the definitions in it."""
    unpickler = pickle.Unpickler(file)
    call = unpickler.load()
    definitions, sources = unpickler.load()
    linecache.cache.update(sources)
    # Plain pickle, as in `torch.save` and `all_gather_object`, looks a script's classes up by name.
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    return call, definitions


def every_class() -> list[type]:
    """The definitions that a fork of this process shares with it."""
    found, pending = {id(object): object}, [object]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            if id(kind) not in found:
                found[id(kind)] = kind
                pending.append(kind)
    return list(found.values())


class ReplyPickler(_TensorPickler):
    """Refers by number to the definitions that the caller has.

    cloudpickle would send copies back, and overwrite the methods of the caller's classes with them.
    """

    def __init__(self, file: IO[bytes], known: Sequence[object]) -> None:
        super().__init__(file)
        self._numbers = {id(definition): number for number, definition in enumerate(known)}

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._numbers:
            return _callers_definition, (self._numbers[id(value)],)
        return super().reducer_override(value)


class ReplyUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Sequence[object]) -> None:
        super().__init__(file)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _callers_definition.__name__):
            return self._known.__getitem__
        return super().find_class(module, name)


def _callers_definition(number: int) -> object:
    raise pickle.UnpicklingError("only the caller of spawn can read a rank's reply")
