"""The device meshes of a layout, made of as few process groups as it allows."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from oarlock.config import Runtime
from oarlock.config.layout import Axis


class Meshes:
    """Making groups is collective, so every rank makes all of them at once, whether it uses them or not."""

    def __init__(self, runtime: Runtime, device_type: str, timeout: timedelta | None) -> None:
        self._rank = runtime.global_rank
        self._device_type = device_type
        self.timeout = timeout
        assert dist.group.WORLD is not None
        self._groups = {range(runtime.world_size): dist.group.WORLD}
        layout = runtime.ranks
        model_axes = {"pipeline": layout.pipeline, "tensor": layout.tensor}
        self.whole = self._mesh({"data": layout.data, **model_axes})
        self._hybrid = None
        if runtime.mode == "fsdp" and runtime.shard_size < runtime.data_parallel_size:
            replicate, shard = layout.data.split(runtime.shard_size)
            self._hybrid = self._mesh({"replicate": replicate, "shard": shard, **model_axes})

    @property
    def shards(self) -> DeviceMesh:
        return self.whole["data"] if self._hybrid is None else self._hybrid["replicate", "shard"]

    def _mesh(self, axes: dict[str, Axis]) -> DeviceMesh:
        shape = [axis.size for axis in axes.values()]
        ranks = torch.arange(dist.get_world_size(), device="cpu").view(shape)
        groups = [self._group(axis) for axis in axes.values()]
        return DeviceMesh.from_group(groups, self._device_type, ranks, mesh_dim_names=tuple(axes))

    def _group(self, axis: Axis) -> dist.ProcessGroup:
        ours = axis.group(self._rank)
        if ours not in self._groups:
            for ranks in axis.groups():
                group = dist.new_group(list(ranks), timeout=self.timeout)
                if ranks == ours:
                    self._groups[ours] = group
        return self._groups[ours]
