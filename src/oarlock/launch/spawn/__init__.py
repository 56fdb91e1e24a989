"""Runs a function on several ranks, on the launcher's supervisor."""

from oarlock.launch.spawn.call import spawn

__all__ = ["spawn"]
