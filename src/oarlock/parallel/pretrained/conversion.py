"""Undoes the renaming and fusing that `from_pretrained` does, so that the files have the published keys."""

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock.parallel.pretrained.description import Description
from oarlock.world import tree


@dataclass
class Step:
    """Tensors of the module that are needed at once, and what they become in the files."""

    sources: list[str]
    outputs: dict[str, Tensor]
    """On the meta device."""
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None

    def run(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.convert(tensors) if self.convert else dict.fromkeys(self.outputs, *tensors.values())


def steps_for(
    keys: dict[str, str], empty: dict[str, Tensor], description: Description, module: nn.Module | None
) -> list[Step]:
    """`empty` has a meta tensor for each of the module's keys."""
    if not description.converted or (model := _model_like(description, module)) is None:
        return [Step([source], {key: empty[source]}) for key, source in keys.items()]
    from transformers.core_model_loading import revert_weight_conversion

    # transformers converts a whole state dict. A run without values shows which parts can be done alone.
    convert = partial(revert_weight_conversion, model)
    inputs = {key: empty[key] for key in keys}
    with _Origins(inputs) as origins:
        outputs = convert(dict(inputs))
    parts = []
    for name, output in outputs.items():
        sources = sorted(origins.of(output))
        parts.append(Step(sources, {name: output}, None if output is inputs[sources[0]] else convert))
    steps = _joined(parts, lambda step: step.sources)
    # A few converters insist on having several tensors of a block, though they do not mix them.
    steps = _joined(steps, lambda step: [] if _runs_alone(step, inputs) else [_block_of(step.sources[0])])
    order = {key: index for index, key in enumerate(keys)}
    return sorted(steps, key=lambda step: order[step.sources[0]])


def _joined(steps: list[Step], labels_of: Callable[[Step], list[str]]) -> list[Step]:
    """Makes one step of those that have a label in common."""
    alone: list[Step] = []
    found: dict[str, tuple[Step, set[str]]] = {}
    for step in steps:
        if not (labels := set(labels_of(step))):
            alone.append(step)
        for other, theirs in {id(found[label]): found[label] for label in labels if label in found}.values():
            sources = sorted({*other.sources, *step.sources})
            step = Step(sources, other.outputs | step.outputs, step.convert or other.convert)
            labels |= theirs
        found |= dict.fromkeys(labels, (step, labels))
    return [*alone, *{id(step): step for step, _ in found.values()}.values()]


def _runs_alone(step: Step, empty: dict[str, Tensor]) -> bool:
    try:
        return step.run({key: empty[key] for key in step.sources}).keys() == step.outputs.keys()
    except (KeyError, ValueError):
        return False


def _block_of(key: str) -> str:
    return re.sub(r"(\.[0-9]+)\..*", r"\1", key)


def _model_like(description: Description, module: nn.Module | None) -> Any:
    """A new one where possible: transformers does not know a class that FSDP has replaced."""
    reason = "its class is not one of transformers' own"
    if description.architecture:
        try:
            import transformers

            kind = getattr(transformers, description.architecture)
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                return kind(kind.config_class.from_dict(json.loads(description.configs["config.json"])))
        except Exception as error:
            reason = f"{description.architecture} cannot be built here ({type(error).__name__}: {error})"
    if module is None:
        warnings.warn(
            f"the files have the module's own keys, not the published ones, since {reason}; check what "
            "from_pretrained makes of them, or load the checkpoint and call model.save_pretrained",
            stacklevel=1,
        )
    return module


class _Origins(TorchFunctionMode):
    """Follows which of the inputs each tensor is computed from."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        # Each tensor is kept, so that no other gets its id.
        self._known = {id(tensor): (tensor, {key}) for key, tensor in inputs.items()}

    def of(self, value: Any) -> set[str]:
        return {key for each in tree.tensors(value) for key in self._known.get(id(each), (each, ()))[1]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = args[0] if func is Tensor.__setitem__ else result
        for tensor in tree.tensors(written):
            self._known[id(tensor)] = tensor, self.of((args, kwargs))
        return result
