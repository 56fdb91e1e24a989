"""Ending process groups without waiting for their peers."""

from torch.distributed import distributed_c10d


def abort_process_groups() -> None:
    """Cancels NCCL's pending work, which `destroy_process_group` would wait for. There is no public form."""
    distributed_c10d._abort_process_group()
