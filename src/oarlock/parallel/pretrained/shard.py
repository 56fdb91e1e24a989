"""A safetensors file, written a tensor at a time. The library's own writer needs them all at once."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from oarlock.errors import CheckpointError

DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
"""PyTorch's name for each of safetensors' own."""

_CODES = {f"torch.{name}": code for code, name in DTYPES.items()}
_PIECE_ELEMENTS = 1 << 18


class Shard:
    def __init__(self, path: Path, empty: dict[str, Tensor]) -> None:
        """Writes the header. `empty` has a meta tensor for each key, of the dtype that the file will have."""
        self._path, self._empty = path, empty
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._starts, end = {}, 0
        # Wide elements first, so that every tensor is aligned when the file is mapped.
        for key, tensor in sorted(empty.items(), key=lambda item: -item[1].itemsize):
            if (code := _CODES.get(str(tensor.dtype))) is None:
                raise CheckpointError(f"{key} is {tensor.dtype}, which safetensors cannot hold")
            self._starts[key], end = end, end + tensor.nbytes
            header[key] = {"dtype": code, "shape": tensor.shape, "data_offsets": [self._starts[key], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header_size = path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, key: str, tensor: Tensor, advance: Callable[[int], None]) -> None:
        """Syncs the file after its last tensor."""
        dtype, overflows = self._empty[key].dtype, False
        if tensor.shape != self._empty[key].shape:
            raise CheckpointError(f"{key} has shape {tensor.shape}, not {self._empty[key].shape}")
        with open(self._path, "r+b") as file:
            file.seek(self._header_size + self._starts.pop(key))
            for piece in _pieces(tensor.detach()):
                # Always a copy: numpy() would leave the user's own tensor unable to resize.
                copy = torch.empty(piece.shape, dtype=dtype, device="cpu").copy_(piece)
                if dtype == torch.float16 != piece.dtype:
                    overflows |= bool(copy.isinf().sum() > piece.isinf().sum().cpu())
                advance(file.write(copy.view(-1).view(torch.uint8).numpy().data))
            if self.is_whole:
                file.flush()
                os.fsync(file.fileno())
        if overflows:
            warnings.warn(f"{key} has values that are infinite in float16; use bfloat16", stacklevel=1)

    @property
    def is_whole(self) -> bool:
        return not self._starts


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Small views that cover the tensor in row-major order."""
    if tensor.numel() <= _PIECE_ELEMENTS:
        yield from [tensor] if tensor.numel() else []
    elif rows := _PIECE_ELEMENTS // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)
