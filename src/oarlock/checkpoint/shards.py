"""Who writes which shard, and which stored ones make up a rank's. torch.distributed.checkpoint plans it."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    Metadata,
    ReadItem,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.default_planner import (
    create_default_local_load_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.tensor import DTensor

from oarlock.checkpoint.manifest import Chunk, StoredTensor, data_file_name
from oarlock.checkpoint.values import dtype_named, name_of


class Box(NamedTuple):
    """The part of a tensor that a rank holds."""

    dtype: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


Shard = tuple[str, Box]


class Offer(NamedTuple):
    """The shards that a rank could write."""

    regular: tuple[Shard, ...]
    """Likely to be the same at the next save."""
    passing: tuple[Shard, ...]


def offer(tensors: Mapping[str, torch.Tensor], passing: Collection[str]) -> Offer:
    boxes: dict[object, Box] = {}  # Blocks repeat, and to work out a box takes longer than to write it.
    shards = []
    for name, tensor in tensors.items():
        spread = (id(tensor.device_mesh), tensor.placements) if isinstance(tensor, DTensor) else None
        kind = tensor.dtype, tensor.shape, spread
        box = boxes.get(kind) or boxes.setdefault(kind, _box_of(tensor))
        # An empty shard can have the offsets of a real one, and would then pass for its copy.
        if all(box.shape) or not all(box.whole):
            shards.append((name, box))
    return Offer(*(tuple(s for s in shards if (s[0] in passing) == wanted) for wanted in (False, True)))


def _box_of(tensor: torch.Tensor) -> Box:
    for item in create_default_local_save_plan({"": tensor}, is_coordinator=True).items:
        assert item.tensor_data is not None
        chunk = item.tensor_data.chunk
        return Box(name_of(tensor.dtype), tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))
    return Box(name_of(tensor.dtype), tuple(tensor.shape), (0,), (0,))  # This rank is outside its mesh.


def assign(offers: list[Offer]) -> tuple[list[list[str]], dict[str, StoredTensor]]:
    """Gives each shard to one rank that has it. Returns the names that each writes, and where all will be."""
    regular, passing = (_share_out(of_ranks) for of_ranks in zip(*offers, strict=True))
    shares = [first + second for first, second in zip(regular, passing, strict=True)]
    stored: dict[str, StoredTensor] = {}
    for rank, share in enumerate(shares):
        file, start = data_file_name(rank), 0
        for name, box in share:
            entry = stored.setdefault(name, StoredTensor(box.dtype, list(box.whole), []))
            entry.chunks.append(Chunk(list(box.offsets), list(box.shape), file, start))
            start += math.prod(box.shape) * dtype_named(box.dtype).itemsize
    return [[name for name, _ in share] for share in shares], stored


# Planning would take most of the time for which a save in the background holds the training.
@lru_cache(maxsize=4)
def _share_out(of_ranks: tuple[tuple[Shard, ...], ...]) -> list[list[Shard]]:
    offers = [SavePlan([_write_item(*shard) for shard in shards]) for shards in of_ranks]
    plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(offers)
    chosen = [{item.index.fqn for item in plan.items} for plan in plans]
    return [[s for s in shards if s[0] in names] for shards, names in zip(of_ranks, chosen, strict=True)]


def _write_item(name: str, box: Box) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.shape))
    data = TensorWriteData(chunk, TensorProperties(dtype_named(box.dtype)), torch.Size(box.whole))
    return WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data)


def overlaps(stored: StoredTensor, target: torch.Tensor) -> Iterator[tuple[Chunk, ReadItem]]:
    """The stored chunks that this rank's part of `target` needs, and what it needs of each."""
    chunks = {torch.Size(chunk.offsets): chunk for chunk in stored.chunks}
    boxes = [ChunkStorageMetadata(offsets, torch.Size(chunk.shape)) for offsets, chunk in chunks.items()]
    described = TensorStorageMetadata(TensorProperties(target.dtype), torch.Size(stored.shape), boxes)
    for item in create_default_local_load_plan({"": target}, Metadata({"": described})).items:
        if item.lengths.numel():
            assert item.storage_index.offset is not None
            yield chunks[item.storage_index.offset], item
