"""Moves tensors' bytes to and from the data files."""

import ctypes
import math
import mmap
import os
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from oarlock.checkpoint.manifest import Chunk, Damaged, File, StoredTensor
from oarlock.checkpoint.shards import overlaps
from oarlock.checkpoint.values import dtype_named

# Small enough to be still in the cache when its checksum is taken.
_PIECE_BYTES = 1 << 20


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """For use under no_grad, where it costs nothing."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements, row-major. For a contiguous tensor on the CPU this is its own memory."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # Not Tensor.numpy(), after which the user could no longer resize the tensor.
    view = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    vars(view)["owner"] = dense
    return memoryview(view).cast("B")


def write(path: Path, blocks: Iterable[memoryview]) -> File:
    size = crc = 0
    try:
        with open(path, "xb") as file:
            for block in blocks:
                crc = zlib.crc32(block, crc)
                size += file.write(block)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        hint = "; all ranks must save to one shared folder" if isinstance(error, FileNotFoundError) else ""
        raise OSError(f"{path}: {error.strerror}{hint}") from error
    return File(size, crc)


def verify(path: Path, expected: File) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    if size != expected.size:
        raise Damaged(f"{path} has {size:,} bytes and should have {expected.size:,}")
    crc = 0
    piece = memoryview(bytearray(_PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            crc = zlib.crc32(piece[:count], crc)
    if crc != expected.crc32:
        raise Damaged(f"{path} has been altered: its checksum is wrong")


@torch.no_grad()
def read(
    checkpoint: Path, stored: Mapping[str, StoredTensor], targets: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Fills this rank's part of each target with the stored tensor of that name."""
    for name, target in targets:
        entry = stored[name]
        for chunk, item in overlaps(entry, target):
            box = _narrow(local_part(target), item.dest_offsets, item.lengths)
            _read_box(checkpoint, chunk, dtype_named(entry.dtype), item.storage_offsets, box)


def _narrow(tensor: torch.Tensor, offsets: Iterable[int], lengths: Iterable[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + count) for at, count in zip(offsets, lengths, strict=True))]


def _read_box(
    checkpoint: Path, chunk: Chunk, dtype: torch.dtype, offsets: torch.Size, box: torch.Tensor
) -> None:
    """Reads the chunk's rows that the box touches: straight into it, if it wants them just as they lie."""
    shape = (*box.shape[:1], *chunk.shape[1:])
    direct = box.is_cpu and box.is_contiguous() and box.dtype == dtype and box.shape == shape
    rows = box if direct else torch.empty(shape, dtype=dtype, device="cpu")
    with open(checkpoint / chunk.file, "rb") as file:
        file.seek(chunk.start + (offsets[0] if offsets else 0) * math.prod(shape[1:]) * dtype.itemsize)
        if file.readinto(bytes_of(rows)) != rows.nbytes:
            raise Damaged(f"{file.name} ends too early")
    if not direct:
        box.copy_(_narrow(rows, (0, *offsets[1:])[: box.ndim], box.shape))


class Snapshot:
    """A copy of a data file in memory. It keeps the memory, since touching new pages is the slow part."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def take(self, tensors: list[torch.Tensor]) -> memoryview:
        size = sum(tensor.nbytes for tensor in tensors)
        if size > len(self._memory):
            self._memory = _allocate(size + size // 64)  # with room for a state that grows a little
        copy, start = self._memory, 0
        for tensor in tensors:
            copy[start : start + tensor.nbytes] = bytes_of(tensor)
            start += tensor.nbytes
        return copy[:size]


def _allocate(size: int) -> memoryview:
    if sys.platform != "linux":
        return memoryview(bytearray(size))
    # One call maps every page, which is quicker than a fault for each, and steadier than huge pages.
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
