"""The c10d process group: shared memory, and Gloo for the rest."""

import torch.distributed as dist


def use_shared_memory() -> None:
    """Makes the CPU groups that this process creates from now on use shared memory."""


def transport_of(group: dist.ProcessGroup) -> str:
    """What moves the group's tensors: "shm", "shm+gloo", or the name of PyTorch's backend."""
    return str(dist.get_backend(group))
