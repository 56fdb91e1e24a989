"""Checks that a tensor plan computes what the unsplit model does.

A plan can be wrong without any shape being so: a fused projection is cut across its parts, the model
reshapes by a fixed number of heads, or a whole parameter works on split activations.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.rehearsal import agree, rehearsal, rounding
from oarlock.parallel.slots import local
from oarlock.parallel.task import Engine, Task
from oarlock.parallel.tensor.layers import SplitLayers
from oarlock.parallel.tensor.plan import SUMMED
from oarlock.world.tree import flatten, unflatten

_SAMPLE = 1 << 12
_FIX = (
    'Between a "colwise" layer and its "rowwise" one, the model must work on any share of the features. '
    'Where it does not, use "colwise_gather_output" and "rowwise_split_input"'
)


class Audit:
    def __init__(self, module: nn.Module, axes: Axes, layers: SplitLayers) -> None:
        self._module = module
        self._axes = axes
        self._layers = layers
        self._passed = False
        self._called = False
        self._dtypes: set[torch.dtype] = set()

    def check_forward(self, engine: Engine, task: Task, microbatches: list[Microbatch]) -> None:
        if not self._passed:
            problem = self._compare(lambda: engine.infer(task, [each.copy() for each in microbatches]))
            self._axes.world.refuse_if(problem)
            self._passed = True

    def check_call(self, engine: Engine, forward: Callable[[Any], Any], arguments: Any) -> None:
        """Other replicas need not take part in a direct call, so this one does not count as the check."""
        if not self._passed and not self._called:
            problem = self._compare(lambda: engine.call(partial(forward, _copy(arguments))))
            self._axes.tensor.refuse_if(problem)
            self._called = True

    def check_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        """What the tensor group holds whole must have got the same gradient on all its ranks."""
        sums = {
            name: torch.stack([gradient.norm(), gradient.sum() / max(1, gradient.numel()) ** 0.5]).cpu()
            for name, parameter in parameters.items()
            if isinstance(parameter, DTensor)
            and parameter.placements[-1].is_replicate()
            and parameter.grad is not None
            for gradient in [local(parameter.grad)]
        }
        first = self._axes.tensor.gather(sums)[0]
        differing = [
            name for name in sums | first if not agree(first.get(name), sums.get(name), self._tolerance)
        ]
        problem = None
        if differing:
            problem = (
                f"{differing[-1]!r} is whole on every tensor rank, but works on split features, so each rank "
                f'got a part of its gradient. Give its module the style "{SUMMED}". {_FIX}'
            )
        self._axes.world.refuse_if(problem)

    @property
    def _tolerance(self) -> float:
        return rounding(self._dtypes, self._axes.device)

    def _compare(self, run: Callable[[], Any]) -> str | None:
        self._layers.as_one_process = True
        try:
            expected = self._observed(run)
        finally:
            self._layers.as_one_process = False
        try:
            found = self._observed(run)
        except ConfigError:
            raise
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"the model fails when it is split by its tensor plan ({error}). {_FIX}"
            ) from error
        # A pipeline first traces the model, so only the last passes correspond.
        count = min(len(expected), len(found))
        for (name, ours), (_, theirs) in zip(expected[-count:], found[-count:], strict=True):
            if not agree(ours, theirs, self._tolerance):
                return f"the tensor plan changes what the model computes, first at {name}. {_FIX}"
        return None

    def _observed(self, run: Callable[[], Any]) -> list[tuple[str, Any]]:
        seen: list[tuple[str, Any]] = []

        def observe(name: str, output: Tensor) -> None:
            self._dtypes.add(output.dtype)
            seen.append((repr(name), output.flatten()[:: (output.numel() // _SAMPLE) | 1].clone()))

        self._layers.observe = observe
        try:
            with rehearsal(self._module), _NoDropout():
                seen.append(("its result", run()))
        finally:
            self._layers.observe = None
        return seen


def _copy(arguments: Any) -> Any:
    """The model may change what it is given, such as a key-value cache."""
    skeleton, tensors = flatten(arguments)
    return unflatten(skeleton, [tensor.clone() for tensor in tensors])


class _NoDropout(TorchFunctionMode):
    """Dropout would draw other masks for split activations. Evaluation mode could change the model's path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "dropout" in getattr(func, "__name__", "") and args:
            return args[0]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)
