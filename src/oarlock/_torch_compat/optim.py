"""The functions in which PyTorch's optimizers do their arithmetic."""

import sys
from collections.abc import Callable
from typing import Any

Update = Callable[..., None]
"""Takes lists with an entry a parameter (parameters, gradients, then states), and options by keyword."""

# DTensor refuses the in-place operations of the first two, and Muon would round each shard's part to bf16.
_NEED_WHOLE_TENSORS = {"_adafactor": "adafactor", "rprop": "rprop", "_muon": "muon"}


def wrap_updates_that_need_whole_tensors(wrap: Callable[[Update], Update]) -> None:
    """An optimizer's public hooks run around its step, and cannot change what it computes with."""
    for module_name, name in _NEED_WHOLE_TENSORS.items():
        module: Any = sys.modules.get(f"torch.optim.{module_name}")
        if hasattr(module, name):
            setattr(module, name, wrap(getattr(module, name)))
