"""Applies the layout to a module, in a fixed order: tensor, recomputation, pipeline, replicas."""

import weakref
from collections.abc import Mapping
from typing import cast

import torch
from torch import nn

from oarlock._torch_compat.modules import has_hooks, is_compiled
from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.blocks import Block, BlockNames, find_blocks, wrap_forward
from oarlock.parallel.buffers import Statistics
from oarlock.parallel.data import Replicated
from oarlock.parallel.fsdp import Sharded
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.optimizers import prepare_optimizers
from oarlock.parallel.pipeline.engine import Pipeline
from oarlock.parallel.pipeline.split import split
from oarlock.parallel.recompute import recomputed
from oarlock.parallel.retired import retire
from oarlock.parallel.slots import Slot, buffer_slots, parameter_slots
from oarlock.parallel.streams import Streams
from oarlock.parallel.task import Engine, Setting
from oarlock.parallel.tensor.audit import Audit
from oarlock.parallel.tensor.layers import shard_layers
from oarlock.parallel.tensor.plan import resolve_plan
from oarlock.parallel.tensor.replicated import is_replicated, keep_plain
from oarlock.world import current_world
from oarlock.world.memory import keep_freed_memory

# Returning memory takes a garbage collection, which is not worth it for a model of fewer parameters.
_WORTH_RELEASING = 1 << 18

_parallelized: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def parallelize(
    module: nn.Module, *, blocks: BlockNames | None = None, tensor_plan: Mapping[str, str] | None = None
) -> ParallelModel:
    """Applies the world's layout to `module`, in place. Build the optimizer afterwards.

    `blocks` names the repeated blocks, or their lists, if they are not found by themselves. `tensor_plan`
    maps patterns of layers to styles, such as {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.
    """
    world = current_world()
    config, axes = world.config, Axes(world)
    _check(module, axes)
    weights = parameter_slots(module)
    found = find_blocks(module, weights, blocks)
    if config.activation_checkpointing and not found:
        raise ConfigError(
            f"parallel.activation_checkpointing needs blocks, and {type(module).__name__} has no ModuleList "
            "or Sequential of them; name them with blocks="
        )
    plan = resolve_plan(module, tensor_plan, axes.tensor.size)
    laps = config.pipeline.virtual_stages_per_rank
    stages = split(module, found, weights, axes.pipeline.size, laps) if axes.pipeline.size > 1 else None
    sharded = config.mode == "fsdp" and world.runtime.shard_size > 1
    divided = sharded or axes.replica_size > 1
    if divided:
        _check_compilation(module, found)
    if (sharded or plan.cuts) and (hooked := [slot.name for slot in weights if has_hooks(slot.value)]):
        raise ConfigError(
            f"{hooked[0]!r} has a gradient hook, which its shard would lack; register hooks after parallelize"
        )

    _parallelized.add(module)
    inexact = axes.data.size > 1 or config.microbatches > 1 or config.activation_checkpointing
    statistics = Statistics(module, axes, inexact=inexact)
    streams = Streams(axes)
    streams.seed = axes.world.gather(torch.initial_seed() % 2**52)[0]
    originals = {slot: (weakref.ref(slot.value), dict(vars(slot.value))) for slot in weights}
    for slot in weights + buffer_slots(module):
        axes.world.broadcast(slot.value)

    audit = None
    if axes.tensor.size > 1:
        audit = Audit(module, axes, shard_layers(plan, weights, world.mesh["tensor"]))
    # What will be a DTensor that every rank holds whole. FSDP cannot shard a scalar.
    whole = [
        slot for slot in weights if (is_replicated(slot.value) if audit else sharded and not slot.value.ndim)
    ]
    keep_plain(module, found, whole)
    if config.activation_checkpointing:
        for block in found:
            if block.weights:
                wrap_forward(block.module, recomputed)
    own = stages.keep_only(axes.pipeline.index, axes.device) if stages else weights
    _move(buffer_slots(module) + ([] if sharded else own), axes.device)
    replicas: Sharded | Replicated
    if sharded:
        replicas = Sharded(module, found, own, world.shard_mesh, axes.data, pipelined=stages is not None)
    else:
        replicas = Replicated([slot.value for slot in own], axes.data)
    engine: Engine = (
        Pipeline(stages, replicas, axes, streams, config.pipeline.schedule) if stages else replicas
    )

    for slot, (original, attributes) in originals.items():
        if original() is not slot.value:
            vars(slot.value).update(attributes)
            if (parameter := original()) is not None:
                retire(slot.name, parameter)
    if divided and sum(slot.value.numel() for slot in weights) > _WORTH_RELEASING:
        world.release_memory(allow_cuda=True)
    if axes.device.type == "cpu":
        keep_freed_memory()
    bf16, recomputes = config.precision == "bf16", config.activation_checkpointing
    setting = Setting(module, axes, streams, bf16, recomputes, divided, whole)
    parameters = {slot.name: cast(nn.Parameter, slot.value) for slot in own}
    if divided:
        prepare_optimizers(parameters.values())
    return ParallelModel(setting, engine, parameters, config.microbatches, statistics, audit)


def _check(module: nn.Module, axes: Axes) -> None:
    if isinstance(module, ParallelModel) or (axes.world.size > 1 and module in _parallelized):
        raise ConfigError("this module has been parallelized already; do it once, or build another")
    if not isinstance(module, nn.Module):
        raise ConfigError(f"parallelize takes a torch.nn.Module, not a {type(module).__name__}")
    forms = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            forms[name] = "without values"
        else:
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            forms[name] = f"{'frozen ' * frozen}{tensor.dtype} {tuple(tensor.shape)}"
    everyone = axes.world.gather(forms)
    for rank, theirs in enumerate(everyone):
        for name in theirs | everyone[0]:
            ours, other = everyone[0].get(name, "absent"), theirs.get(name, "absent")
            if other == "without values":
                raise ConfigError(
                    f"{name!r} has no values yet; build the model on the CPU, not on the meta device, and "
                    "run lazy modules once before parallelize"
                )
            if ours != other:
                raise ConfigError(
                    f"{name!r} is {ours} on rank 0 but {other} on rank {rank}; build the same model on all"
                )
    for name, part in module.named_modules():
        if (
            axes.world.size > 1
            and isinstance(part, nn.Embedding | nn.EmbeddingBag)
            and (part.sparse or part.max_norm)
        ):
            raise ConfigError(
                f"{name!r} has {'sparse=True' if part.sparse else 'a max_norm'}, so each rank would "
                "change only the rows that it looks up; build it without"
            )


def _check_compilation(module: nn.Module, blocks: list[Block]) -> None:
    units = {block.module for block in blocks}
    for name, part in module.named_modules():
        if is_compiled(part) and part not in units and not units.isdisjoint(part.modules()):
            raise ConfigError(
                f"{repr(name) if name else 'the model'} is compiled as a whole, and this layout steps in "
                "between its blocks; compile each block instead: blocks[i] = torch.compile(blocks[i])"
            )


def _move(slots: list[Slot], device: torch.device) -> None:
    for slot in slots:
        if slot.value.device.type == device.type and slot.value.device.index in (None, device.index):
            continue
        if isinstance(slot.value, nn.Parameter):
            slot.value.data = slot.value.data.to(device)
        else:
            slot.value = slot.value.to(device)
