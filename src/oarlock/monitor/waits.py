"""Old import paths."""

from oarlock.monitor.activity import JOINING
from oarlock.monitor.wait_graph import odd_ones_out

__all__ = ["JOINING", "odd_ones_out"]
