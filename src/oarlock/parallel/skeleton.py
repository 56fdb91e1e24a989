"""Takes any object apart into its tensors and the rest, and puts it together again."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
from torch import Tensor


def take_apart(value: Any) -> tuple[bytes, list[Tensor]]:
    if isinstance(value, Tensor):
        return b"", [value]
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def put_together(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpickler(io.BytesIO(skeleton), tensors).load() if skeleton else tensors[0]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]
