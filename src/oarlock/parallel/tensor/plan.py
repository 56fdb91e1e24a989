"""Turns a tensor plan into the layers to split, or says why it cannot be followed."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn

from oarlock.errors import ConfigError
from oarlock.parallel.patterns import generalize, matching, required

Side = Literal["output", "input"]

# For each style: the side of the layer that is split, and whether the model still sees whole activations.
_STYLES: dict[str, tuple[Side, bool]] = {
    "colwise": ("output", False),
    "rowwise": ("input", False),
    "colwise_gather_output": ("output", True),
    "rowwise_split_input": ("input", True),
    "embedding_rowwise": ("input", True),
}
SUMMED = "replicated_with_grad_allreduce"
_WHOLE = "replicate"
# Hugging Face's styles for experts. These take and return whole activations, so they can be left whole.
_EXPERTS = re.compile(r"grouped_gemm|ep_\w+|moe_\w+|local_params")

_ATTENTION = re.compile(
    r"(\w+_|w)?(q|k|v|kv|qkv|query|key|value|query_key_value)(_\w+)?|c_attn", re.IGNORECASE
)
_HEAD_COUNTS = (
    "num_heads",
    "n_heads",
    "n_head",
    "heads",
    "num_attention_heads",
    "num_key_value_heads",
    "n_kv_heads",
)
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


@dataclass(frozen=True)
class Cut:
    name: str
    layer: nn.Module
    side: Side
    whole: bool
    """The layer gathers its output, or splits its input, by itself."""

    @property
    def axis(self) -> int:
        """Of the weight. `nn.Linear` has its outputs first; embeddings and Conv1D have them last."""
        return int((self.side == "output") != isinstance(self.layer, nn.Linear))

    @property
    def width(self) -> int:
        return self.layer.get_parameter("weight").shape[self.axis]


@dataclass
class Plan:
    cuts: list[Cut]
    summed: list[nn.Module]
    """Modules that stay whole but work on split activations, such as a norm for each head."""


def resolve_plan(root: nn.Module, given: Mapping[str, str] | None, size: int) -> Plan:
    """A plan that the script gives is checked under every layout, so that a typo shows at once."""
    if given is None and size == 1:
        return Plan([], [])
    styles = _own_styles(root) if given is None else _given_styles(root, given)
    plan = Plan([], [])
    for layer, (name, style) in styles.items():
        if style == SUMMED:
            plan.summed.append(layer)
        elif style != _WHOLE:
            plan.cuts.append(_cut(name, layer, style))
    if size == 1:
        return Plan([], [])
    if not plan.cuts:
        raise ConfigError(
            f"parallel.tensor.size = {size} needs a tensor plan, and {type(root).__name__} has none; pass "
            'one to parallelize, such as tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}'
        )
    plan.cuts = _dividing(root, _with_tied(root, plan.cuts), size)
    return plan


def _given_styles(root: nn.Module, plan: Mapping[str, str]) -> dict[nn.Module, tuple[str, str]]:
    if not isinstance(plan, Mapping):
        raise ConfigError(f"tensor_plan is {plan!r}; give a dict from patterns of layers to styles")
    styles: dict[nn.Module, tuple[str, str]] = {}
    for pattern, style in plan.items():
        for name, layer in required(root, pattern, "tensor_plan").items():
            if (earlier := styles.setdefault(layer, (name, style))[1]) != style:
                raise ConfigError(f"tensor_plan makes {name!r} both {earlier!r} and {style!r}; keep one")
    return styles


def _own_styles(module: nn.Module, prefix: str = "") -> dict[nn.Module, tuple[str, str]]:
    plan = getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None)
    styles: dict[nn.Module, tuple[str, str]] = {}
    if not isinstance(plan, Mapping):
        for name, child in module.named_children():
            styles |= _own_styles(child, f"{prefix}{name}.")
        return styles
    for pattern, style in plan.items():
        for name, layer in matching(module, pattern).items():
            styles[layer] = prefix + name, _WHOLE if _EXPERTS.fullmatch(style) else style
    if experts := [
        name
        for pattern, style in plan.items()
        if _EXPERTS.fullmatch(style)
        for name in matching(module, pattern)
    ]:
        warnings.warn(f"the experts {generalize(experts[0])!r} stay whole on every tensor rank", stacklevel=2)
    return styles


def _cut(name: str, layer: nn.Module, style: str) -> Cut:
    if not isinstance(style, str) or style not in _STYLES:
        raise ConfigError(
            f"{name!r} has the style {style!r}, which is not supported; pass a tensor_plan that uses "
            f"{', '.join([*_STYLES, SUMMED, _WHOLE])}"
        )
    if not _can_be_cut(layer):
        raise ConfigError(
            f"{name!r} is a {type(layer).__name__}, and {style!r} splits only a Linear, Embedding or Conv1D "
            "that holds its weight as a plain parameter; name such layers in tensor_plan"
        )
    side, whole = _STYLES[style]
    return Cut(name, layer, side, whole or (isinstance(layer, nn.Embedding) and side == "input"))


def _can_be_cut(layer: nn.Module) -> bool:
    known = isinstance(layer, nn.Linear | nn.Embedding) or type(layer).__name__ == "Conv1D"
    plain = "weight" in dict(layer.named_parameters(recurse=False))
    return known and plain and not getattr(layer, "scale_grad_by_freq", False)


def _with_tied(root: nn.Module, cuts: list[Cut]) -> list[Cut]:
    """Layers that share a weight are split along the same axis, whether the plan names all or one."""
    planned = {cut.layer: cut for cut in cuts}
    first = {id(cut.layer.weight): cut for cut in reversed(cuts)}
    for name, layer in root.named_modules():
        if not _can_be_cut(layer) or (tied := first.get(id(layer.weight))) is None:
            continue
        options = Cut(name, layer, "output", whole=True), Cut(name, layer, "input", whole=True)
        cut = planned.setdefault(layer, next(option for option in options if option.axis == tied.axis))
        if cut.axis != tied.axis:
            raise ConfigError(
                f"{tied.name!r} and {name!r} share a weight, which the plan splits along different axes; "
                "name only one of them in tensor_plan"
            )
    return list(planned.values())


def _dividing(root: nn.Module, cuts: list[Cut], size: int) -> list[Cut]:
    for cut in cuts:
        if cut.whole:
            continue
        if (heads := _heads(root, cut, size)) is not None:
            raise ConfigError(
                f"{cut.name!r} has {heads} heads, which do not divide over parallel.tensor.size = {size}; "
                f"choose a size that divides {heads}"
            )
        if cut.width % size:
            raise ConfigError(
                f"{cut.name!r} has {cut.width} {cut.side} features, which do not divide over "
                f"parallel.tensor.size = {size}; choose a size that divides {cut.width}"
            )
    if uneven := [cut for cut in cuts if cut.width % size]:
        warnings.warn(
            f"{uneven[0].name!r} stays whole on every tensor rank, since {size} does not divide its width of "
            f"{uneven[0].width}; pad it to save memory",
            stacklevel=2,
        )
    return [cut for cut in cuts if cut not in uneven]


def _heads(root: nn.Module, cut: Cut, size: int) -> int | None:
    """A number of heads that does not divide, where the attention module tells it."""
    path, _, name = cut.name.rpartition(".")
    if cut.side != "output" or not _ATTENTION.fullmatch(name):
        return None
    parent = vars(root.get_submodule(path))
    counts = [parent.get(key) for key in _HEAD_COUNTS]
    counts += [cut.width // each for key in _HEAD_SIZES if type(each := parent.get(key)) is int and each > 0]
    return next((count for count in counts if type(count) is int and count % size), None)
