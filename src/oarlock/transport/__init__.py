"""The c10d process group: shared memory, and Gloo for the rest."""

from oarlock.transport.install import transport_of, use_shared_memory

__all__ = ["transport_of", "use_shared_memory"]
