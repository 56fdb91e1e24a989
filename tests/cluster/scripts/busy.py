"""Stays in its own code, where no collective can tell it of a failure. The last rank may be told to fail."""

import sys
import time

import torch.distributed as dist

import oarlock

world = oarlock.init()
dist.barrier()
print("running", flush=True)
if "--fail" in sys.argv and world.rank == world.size - 1:
    raise ValueError("out of oars")
time.sleep(600)
