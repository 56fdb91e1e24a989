"""Resolves a config against the environment. Pure: it reads only its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from oarlock.config.environment import Number, Placement, read_placement
from oarlock.config.layout import Layout
from oarlock.config.meeting import Meeting, find_meeting
from oarlock.config.schema import Collective, Mode, ParallelConfig
from oarlock.errors import ConfigError


@dataclass(frozen=True)
class Pipeline:
    stage_count: int
    virtual_stages_per_rank: int


@dataclass(frozen=True)
class Runtime:
    """How the job runs, as this process sees it."""

    mode: Mode
    world_size: int
    global_rank: int
    local_rank: int
    local_world_size: int | None
    """The ranks on this host, where anything says so."""
    data_parallel_size: int
    local_data_parallel_size: int
    """The replicas that this process stands for: 1, unless it has yet to start the ranks."""
    tensor_parallel_size: int
    process_group_launch: bool
    """This process is one of several that something else has started."""
    collective: Collective | None
    pipeline: Pipeline | None
    config: ParallelConfig = field(repr=False)
    """The config, with every size filled in."""
    scheduler: str | None = None
    meeting: Meeting | None = None

    @property
    def stage_count(self) -> int:
        return self.pipeline.stage_count if self.pipeline else 1

    @property
    def shard_size(self) -> int:
        """How many replicas share one copy of the weights."""
        return self.config.fsdp.shard_size or 1

    @property
    def ranks(self) -> Layout:
        return Layout(self.data_parallel_size, self.stage_count, self.tensor_parallel_size)

    @property
    def is_local_bridge(self) -> bool:
        """The config asks for several ranks, and nothing has started them."""
        return self.world_size > 1 and not self.process_group_launch

    def summary(self) -> str:
        config = self.config
        axes = [f"data {self.data_parallel_size}"]
        if self.mode == "fsdp" and self.shard_size < self.data_parallel_size:
            axes[0] += f" (shards of {self.shard_size})"
        if self.pipeline:
            virtual = self.pipeline.virtual_stages_per_rank
            interleaved = f", {virtual} virtual stages a rank" if virtual > 1 else ""
            axes.append(f"pipeline {self.stage_count} ({config.pipeline.schedule}{interleaved})")
        if self.tensor_parallel_size > 1:
            axes.append(f"tensor {self.tensor_parallel_size}")
        parts = [f"{self.world_size:,} ranks = {' x '.join(axes)}" if self.world_size > 1 else "1 rank"]
        if self.collective:
            parts.append(f"{self.collective.num_nodes} nodes meeting at {self.collective.global_address}")
        if config.microbatches > 1:
            parts.append(f"{config.microbatches} microbatches")
        parts.append(config.precision)
        if config.activation_checkpointing:
            parts.append("activation checkpointing")
        if config.batch_norm == "sync":
            parts.append("synchronized batch norm")
        return f"{self.mode}: {', '.join(parts)}"


def resolve(
    config: ParallelConfig,
    environ: Mapping[str, str],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    has_store: bool = False,
) -> Runtime:
    """The keywords are `init`'s arguments, which take the place of the variables."""
    placement = _with_arguments(read_placement(environ), rank, world_size)
    if has_store and not placement.size and config.ranks_needed() > 1:
        placement = replace(placement, size=Number("the config's world size", config.ranks_needed()))
    if placement.size and placement.size.value > 1:
        return _process_group_launch(config, environ, placement, placement.size, has_store)
    for number in (placement.rank, placement.local_rank):
        if number and number.value:
            why = f"{placement.size} means one rank" if placement.size else "WORLD_SIZE is not set"
            raise ConfigError(
                f"{number} must be 0 or unset, since {why}; unset it, or set WORLD_SIZE to the job's size"
            )
    if placement.size:
        return runtime_of(config.resolved(1, str(placement.size)))
    local_size = config.ranks_per_node()
    runtime = runtime_of(config.resolved(config.ranks_needed()))
    replica_size = runtime.world_size // runtime.data_parallel_size
    return replace(
        runtime,
        process_group_launch=False,
        local_world_size=local_size,
        local_data_parallel_size=-(-local_size // replica_size),
    )


def runtime_of(config: ParallelConfig) -> Runtime:
    """What rank 0 sees, once a launcher has started the ranks of a resolved config."""
    assert config.mode and config.world_size and config.data.size and config.tensor.size
    stages = config.pipeline.stage_count or 1
    return Runtime(
        mode=config.mode,
        world_size=config.world_size,
        global_rank=0,
        local_rank=0,
        local_world_size=1 if config.world_size == 1 else None,
        data_parallel_size=config.data.size,
        local_data_parallel_size=1,
        tensor_parallel_size=config.tensor.size,
        process_group_launch=config.world_size > 1,
        collective=config.collective,
        pipeline=Pipeline(stages, config.pipeline.virtual_stages_per_rank) if stages > 1 else None,
        config=config,
    )


def _with_arguments(placement: Placement, rank: int | None, world_size: int | None) -> Placement:
    if rank is not None:
        placement = replace(placement, rank=_argument("rank", rank, least=0))
    if world_size is not None:
        size = _argument("world_size", world_size, least=1)
        if placement.size and placement.size.value != world_size:
            # The variables describe some other job, such as the one that started this process.
            return Placement(placement.rank if rank is not None else None, size)
        placement = replace(placement, size=size)
    return placement


def _argument(name: str, value: object, least: int) -> Number:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name}={value!r} is not valid; give a whole number, {least} or more")
    return Number(name, value)


def _process_group_launch(
    config: ParallelConfig, environ: Mapping[str, str], placement: Placement, size: Number, has_store: bool
) -> Runtime:
    runtime = runtime_of(config.resolved(size.value, str(size)))
    rank, local_size = placement.rank, placement.local_size
    if rank is None:
        raise ConfigError(
            f"{size} needs RANK (or init's rank=) too; set it in each process, or use `oarlock run`"
        )
    if rank.value >= size.value:
        raise ConfigError(f"{rank} must be less than {size}; ranks count from 0")
    if local_size and local_size.value > size.value:
        raise ConfigError(f"{local_size} cannot be more than {size}; correct one of them")
    return replace(
        runtime,
        global_rank=rank.value,
        local_rank=_local_rank(placement, rank, size),
        local_world_size=local_size.value if local_size else None,
        scheduler=placement.scheduler,
        meeting=None if has_store else find_meeting(environ, placement, runtime.collective),
    )


def _local_rank(placement: Placement, rank: Number, size: Number) -> int:
    bound = placement.local_size or size
    if placement.local_rank:
        if placement.local_rank.value >= bound.value:
            raise ConfigError(f"{placement.local_rank} must be less than {bound}; ranks count from 0")
        return placement.local_rank.value
    if placement.local_size or rank.name == "rank" or size.name == "world_size":
        return rank.value % bound.value
    raise ConfigError(
        f"{size} needs LOCAL_RANK too; set it to this process's number on its host, or set LOCAL_WORLD_SIZE"
    )
