"""Runs a function on several ranks, with the launcher's agent."""

from oarlock.launch.spawn.call import spawn

__all__ = ["spawn"]
