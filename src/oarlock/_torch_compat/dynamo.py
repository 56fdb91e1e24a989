"""torch.compile."""

from torch import nn


def uncompiled(module: nn.Module) -> nn.Module:
    """`torch.compile` wraps a module and prefixes its keys with `_orig_mod`, the only way back to it."""
    return getattr(module, "_orig_mod", module)
