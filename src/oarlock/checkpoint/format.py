"""The manifest: what a checkpoint holds and where. Every later release must read what this one writes."""

import zlib
from pathlib import Path
from typing import Any

import msgspec

from oarlock import __version__
from oarlock.config import Runtime
from oarlock.errors import CheckpointError

VERSION = 1
MANIFEST_NAME = "manifest.json"


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written. An older checkpoint may still be whole."""


class StoredFile(msgspec.Struct):
    size: int
    crc32: int


class StoredChunk(msgspec.Struct):
    """A box of a tensor's elements, row-major and little-endian, from byte `start` of `file`."""

    offsets: list[int]
    shape: list[int]
    file: str
    start: int


class StoredTensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    chunks: list[StoredChunk]


class StoredObject(msgspec.Struct):
    type: str
    """The name of its class."""
    states: list[Any]
    """Each distinct state that a rank had, as `values.encode` writes it. Rank 0's is first."""
    state_of_rank: list[int]


class StoredLayout(msgspec.Struct, frozen=True):
    """What decides which rows, blocks and random numbers a rank gets."""

    world_size: int
    stage_count: int
    virtual_stages_per_rank: int
    tensor_size: int

    @classmethod
    def of(cls, runtime: Runtime) -> "StoredLayout":
        virtual = runtime.config.pipeline.virtual_stages_per_rank
        return cls(runtime.world_size, runtime.stage_count, virtual, runtime.tensor_parallel_size)


class Manifest(msgspec.Struct):
    layout: StoredLayout
    files: dict[str, StoredFile]
    objects: dict[str, StoredObject]
    tensors: dict[str, StoredTensor]


class _Version(msgspec.Struct):
    """All that a manifest of any version is sure to have."""

    version: int
    written_by: str = "a later release"


class _Envelope(msgspec.Struct):
    version: int
    written_by: str
    crc32: int
    contents: msgspec.Raw


def data_file_name(rank: int) -> str:
    return f"rank-{rank:05}.bin"


def dumps(manifest: Manifest) -> bytes:
    contents = msgspec.json.encode(manifest)
    envelope = _Envelope(VERSION, f"oarlock {__version__}", zlib.crc32(contents), msgspec.Raw(contents))
    return msgspec.json.encode(envelope)


def read(checkpoint: Path) -> Manifest:
    path = checkpoint / MANIFEST_NAME
    try:
        text = path.read_bytes()
        head = msgspec.json.decode(text, type=_Version)
        if head.version > VERSION:
            raise CheckpointError(
                f"{checkpoint} has format version {head.version}, from {head.written_by}, and oarlock "
                f"{__version__} reads only up to version {VERSION}; upgrade Oarlock"
            )
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.version < 1 or zlib.crc32(envelope.contents) != envelope.crc32:
            raise Damaged(f"{path} has been altered: its checksum is wrong")
        manifest = msgspec.json.decode(envelope.contents, type=Manifest)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{path} has been cut short or altered: {error}") from None
    # Names from a file must not lead out of the checkpoint's folder.
    named = {*manifest.files, *(chunk.file for t in manifest.tensors.values() for chunk in t.chunks)}
    if strange := named - {data_file_name(rank) for rank in range(len(manifest.files))}:
        raise Damaged(f"{path} names {min(strange)!r}, which is no file of a checkpoint")
    return manifest
