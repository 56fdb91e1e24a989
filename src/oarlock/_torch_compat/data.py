"""What the data loaders need of PyTorch's private names."""

from torch.utils.data._utils import worker


def hide_worker_info() -> None:
    """From now on `get_worker_info()` returns None in this worker.

    A data set that finds itself in a worker reads only that worker's part of itself. PyTorch has no public
    way to lend a worker to one that is to be read whole.
    """
    worker._worker_info = None
