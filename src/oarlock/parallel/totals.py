"""Adds up what an evaluation function returns, over microbatches and replicas."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes


class Totals:
    """Sums are kept in 64 bits, so they depend little on the layout. A bare tensor has the key None."""

    def __init__(self) -> None:
        self._sums: dict[Any, Tensor] = {}
        self._dtypes: dict[Any, torch.dtype] = {}
        self._problem: str | None = None

    def add(self, result: Any) -> None:
        for key, value in result.items() if isinstance(result, Mapping) else [(None, result)]:
            if isinstance(value, int | float):
                value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
            if not isinstance(value, Tensor):
                self._problem = f"evaluate's function returned a {type(value).__name__}"
                return
            self._add(key, value.detach(), value.dtype)

    def of_world(self, axes: Axes) -> Any:
        parts = axes.world.gather(
            ({key: value.cpu() for key, value in self._sums.items()}, self._dtypes, self._problem)
        )
        total = Totals()
        for sums, dtypes, problem in parts:
            total._problem = total._problem or problem
            for key, value in sums.items():
                total._add(key, value, dtypes[key])
        if total._problem:
            raise ConfigError(f"{total._problem}; return a tensor, or a dict of them, summed over the rows")
        if not total._sums:
            raise ConfigError("evaluate found nothing to add up; give it at least one batch with rows")
        sums = {key: value.to(axes.device, total._dtypes[key]) for key, value in total._sums.items()}
        return sums.get(None, sums)

    def _add(self, key: Any, value: Tensor, dtype: torch.dtype) -> None:
        wide = value.double() if value.is_floating_point() else value.long()
        if key in self._sums:
            if self._sums[key].shape != value.shape:
                shapes = f"{tuple(self._sums[key].shape)} and {tuple(value.shape)}"
                self._problem = f"evaluate's function returned shapes {shapes} for different microbatches"
                return
            wide = self._sums[key] + wide
        self._sums[key] = wide
        least = torch.float32 if dtype.is_floating_point else torch.int64
        self._dtypes[key] = torch.promote_types(self._dtypes.get(key, least), dtype)
