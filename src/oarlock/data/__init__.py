"""Global batches in an order that no layout changes, and a position that a checkpoint can keep."""

from oarlock.data.batches import Batches, every_sample, position_in
from oarlock.data.stream import Stream

__all__ = ["Batches", "Stream", "every_sample", "position_in"]
