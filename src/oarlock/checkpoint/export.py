"""A checkpoint's weights as one ordinary safetensors file."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from oarlock.checkpoint import values
from oarlock.checkpoint.loading import open_newest
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.state import SavedState
from oarlock.checkpoint.tensors import TensorsToLoad
from oarlock.errors import CheckpointError


def export(path: Path, out: Path, model: str, report: Callable[[int, int], None]) -> tuple[Path, int]:
    """Writes the weights of `model`, and calls `report` with the bytes read and to read.

    Returns the checkpoint that it used, and how many tensors it wrote.
    """
    with open_newest(path, Ranks(0, 1, f"read {path}"), {}) as reader:
        if reader is None:
            raise CheckpointError(f"there is no checkpoint in {path}")
        checkpoint, objects = reader.path, reader.manifest.objects
        if model not in objects:
            raise CheckpointError(f"{checkpoint} has no {model}, only: {', '.join(objects)}")
        incoming = TensorsToLoad(reader, torch.device("cpu"))
        nodes = values.entries(SavedState(objects[model], None).joined())
        stored = [[key, node] for key, node in nodes.items() if not values.is_frozen(node)]
        if len(stored) < len(nodes):
            left_out = len(nodes) - len(stored)
            warnings.warn(
                f"saved with trainable_only=True, so {left_out} frozen tensors are absent", stacklevel=1
            )
        try:
            # Each key of tied weights gets a copy, so that a strict load_state_dict accepts the file.
            state = incoming.decode(values.mapping(stored))
            done, total = 0, sum(read.box.nbytes for read in incoming.reads)
            for read in incoming.reads:
                read.run(reader)
                done += read.box.nbytes
                report(done, total)
        except OSError as error:
            raise CheckpointError(f"cannot read {checkpoint}: {error}") from error
    weights = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}

    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        save_file(weights, partial, metadata={"format": "pt"})
        partial.chmod(mode)  # safetensors makes the file private, whatever the umask.
        partial.replace(out)
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {out}: {error}") from error
    finally:
        if partial.exists():
            partial.unlink()
    return checkpoint, len(weights)
