"""The device meshes of a layout, made of as few process groups as it allows."""

from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from oarlock.config import Runtime
from oarlock.config.layout import Axis


class Meshes:
    """Making groups is collective, so all are made at once. Any rank may then ask for a mesh by itself."""

    def __init__(self, runtime: Runtime, device_type: str, timeout: timedelta | None) -> None:
        self._rank, self._size = runtime.global_rank, runtime.world_size
        self._device_type = device_type
        self.timeout = timeout
        layout = runtime.ranks
        self._axes = {"data": layout.data, "pipeline": layout.pipeline, "tensor": layout.tensor}
        if runtime.mode == "fsdp" and runtime.shard_size < runtime.data_parallel_size:
            self._axes["replicate"], self._axes["shard"] = layout.data.split(runtime.shard_size)
        assert dist.group.WORLD is not None
        self._groups = {range(self._size): dist.group.WORLD}
        for axis in self._axes.values():
            self._make_groups(axis)

    @cached_property
    def whole(self) -> DeviceMesh:
        return self._mesh("data", "pipeline", "tensor")

    @cached_property
    def shards(self) -> DeviceMesh:
        if "shard" in self._axes:
            return self._mesh("replicate", "shard", "pipeline", "tensor")["replicate", "shard"]
        return self.whole["data"]

    def _mesh(self, *names: str) -> DeviceMesh:
        axes = [self._axes[name] for name in names]
        ranks = torch.arange(self._size, device="cpu").view([axis.size for axis in axes])
        groups = [self._groups[axis.group(self._rank)] for axis in axes]
        # The script may have made "meta" or a GPU the default by now.
        with torch.device("cpu"):
            return DeviceMesh.from_group(groups, self._device_type, ranks, mesh_dim_names=names)

    def _make_groups(self, axis: Axis) -> None:
        ours = axis.group(self._rank)
        if ours not in self._groups:
            for ranks in axis.groups():
                group = dist.new_group(list(ranks), timeout=self.timeout)
                if ranks == ours:
                    self._groups[ours] = group
