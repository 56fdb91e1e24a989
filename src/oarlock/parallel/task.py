"""One function of the user's, as every layout calls it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.slots import Slot
from oarlock.parallel.streams import Streams
from oarlock.parallel.tensor.replicated import as_plain_tensors

_SHARDED = (
    "a sharded parameter was used outside its own module, where this rank holds only a part of it. For a "
    "penalty on the weights, use the optimizer's weight_decay. Otherwise leave that module out of blocks= "
    "(for FSDP) or tensor_plan="
)


@dataclass
class Setting:
    """What surrounds every forward pass."""

    module: nn.Module
    axes: Axes
    streams: Streams
    bf16: bool
    recomputes: bool
    divided: bool
    """No rank holds the whole model."""
    replicated: list[Slot]
    """The parameters that the model's code must see as plain tensors, though they are DTensors."""
    busy: bool = False
    """A forward pass is under way."""

    @contextmanager
    def applied(self, seed: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            if seed is not None:
                self.streams.start(seed)
            if self.bf16:
                # The cache of cast weights would keep a copy of each block that FSDP has freed.
                stack.enter_context(
                    torch.autocast(self.axes.device.type, torch.bfloat16, cache_enabled=False)
                )
            if self.replicated:
                stack.enter_context(as_plain_tensors(self.replicated))
            if self.divided:
                # nn.Transformer's inference path reads its layers' weights from outside.
                stack.callback(
                    torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
                )
                torch.backends.mha.set_fastpath_enabled(False)
            try:
                self.busy = True
                yield
            except RuntimeError as error:
                if self.divided and "DTensor" in str(error):
                    raise ConfigError(_SHARDED) from error
                raise
            finally:
                self.busy = False


@dataclass
class Task:
    fn: Callable[[Any, Any], Any]
    setting: Setting

    def __call__(self, microbatch: Microbatch) -> Any:
        with self.setting.applied(microbatch.seed):
            result = self.fn(self.setting.module, microbatch.data)
        if isinstance(result, DTensor):
            raise ConfigError(_SHARDED)
        return result


class Engine(Protocol):
    """Runs a rank's microbatches under one layout. All ranks call it together, also those without any."""

    def train(self, task: Task, microbatches: list[Microbatch]) -> list[Tensor]:
        """Adds the gradients of the global batch. A replica's last stage gets the microbatches' losses."""

    def infer(self, task: Task, microbatches: list[Microbatch]) -> list[Any]:
        """Forward passes alone, for which the caller has turned gradients off."""

    def call(self, forward: Callable[[], Any]) -> Any:
        """A direct call of the model. A backward pass from its result averages the replicas' gradients."""


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        what = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else None
        raise ConfigError(
            f"loss_fn returned {what or f'a {type(loss).__name__}'}; it must return the microbatch's mean "
            "loss as a scalar tensor"
        )
    return loss.reshape(()) if loss.ndim else loss


def differentiable(loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise ConfigError(
            "the loss does not depend on any trainable parameter; do not detach it, freeze the whole model, "
            "or call forward_backward under torch.no_grad()"
        )
    return loss
