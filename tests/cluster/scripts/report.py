"""Says where this rank is, and that it can reach the others."""

import socket
import sys

import torch
import torch.distributed as dist

import oarlock

world = oarlock.init()
total = torch.tensor(world.rank + 1)
dist.all_reduce(total)
place = f"rank {world.rank} of {world.size}, local {world.local_rank}, on {socket.gethostname()}"
sys.stdout.write(f"{place}: sum {total} over {world.transport}\n")
