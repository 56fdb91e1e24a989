"""A model's safetensors files, read as a checkpoint in which each tensor is one chunk."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from oarlock.checkpoint import storage, values
from oarlock.checkpoint.format import Manifest, StoredChunk, StoredLayout, StoredObject, StoredTensor
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.storage import CheckpointReader
from oarlock.config.tables import excerpt
from oarlock.errors import CheckpointError
from oarlock.parallel.pretrained.shard import DTYPES


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def files_of(path: Path, in_folder: bool) -> list[str]:
    """The files that `path` stands for. There are none if it has checkpoints, which come first."""
    if path.suffix == ".safetensors" and path.is_file():
        return [path.name]
    if not in_folder or storage.checkpoints(path):
        return []
    if (path / "model.safetensors").is_file():
        return ["model.safetensors"]
    present = sorted(file.name for file in path.glob("*.safetensors") if file.is_file())
    if not (index := path / "model.safetensors.index.json").is_file():
        return present
    named = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
    if absent := named.difference(present):
        raise CheckpointError(f"{index.name} names {excerpt(min(absent))}, which is not in that folder")
    return sorted(named)


@contextmanager
def opened(path: Path, files: list[str], ranks: Ranks) -> Iterator[CheckpointReader]:
    with closing(CheckpointReader(path if path.is_dir() else path.parent)) as reader:
        reader.manifest = ranks.each(lambda: _describe(reader, files))
        yield reader


def _describe(reader: CheckpointReader, files: list[str]) -> Manifest:
    tensors: dict[str, StoredTensor] = {}
    for name in files:
        file = reader.open(name)
        try:
            # The library checks the header against the file, but does not give out the offsets.
            with safe_open(file.name, "np"):
                size = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            raise CheckpointError(f"{name} is cut short, or no safetensors file: {error}") from None
        header = msgspec.json.decode(file.read(size))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            if key in tensors:
                other = tensors[key].chunks[0].file
                raise CheckpointError(f"{other} and {name} both have {excerpt(key)}; name one of the files")
            shape, start = entry["shape"], 8 + size + entry["data_offsets"][0]
            chunk = StoredChunk([0] * len(shape), shape, name, start)
            tensors[key] = StoredTensor(DTYPES.get(entry["dtype"], entry["dtype"]), shape, [chunk])
    state = values.mapping([[key, {"type": "tensor", "name": key}] for key in tensors])
    return Manifest(StoredLayout(0, 0, 0, 0), {}, {"model": StoredObject("Module", [state], [])}, tensors)
