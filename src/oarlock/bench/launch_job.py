"""The plain PyTorch programs that `oarlock bench launch` starts. They know nothing of Oarlock."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def add_ranks(_: object = None) -> float:
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def join_and_add_ranks(rank: int, size: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    add_ranks()
    dist.destroy_process_group()


def train(scenario: str, folder: Path) -> None:
    """Takes one DDP step with AdamW. Then "step" exits, "hold" waits to be measured, "fault" fails once."""
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    if scenario == "hold":
        (folder / f"rank.{os.getpid()}").touch()
        while not (folder / "measured").exists():
            time.sleep(0.2)
    elif scenario == "fault" and dist.get_rank() == 1:
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        (folder / ("fault" if is_first else "recovered")).write_text(repr(time.time()))
        if is_first:
            raise RuntimeError("a fault, on purpose")
    dist.barrier()
    # Stock PyTorch can hang if the model outlives its process group.
    del model, optimizer
    dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
