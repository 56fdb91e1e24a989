"""Trains an unmodified module under the world's layout, with the result of one process."""

from oarlock.parallel.compose import parallelize
from oarlock.parallel.model import ParallelModel

__all__ = ["ParallelModel", "parallelize"]
