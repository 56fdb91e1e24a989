"""Writes a model as `from_pretrained` loads it, a tensor at a time."""

from oarlock.parallel.pretrained.saving import save_pretrained

__all__ = ["save_pretrained"]
