"""Trains in three legs. After each but the last it idles, until the job restarts at the next leg's size."""

import sys
import time

import torch
from support.training import Run

import oarlock

world = oarlock.init()
run = Run()
oarlock.load("checkpoints", *run.objects, missing_ok=True)
size_at_step = {0: 2, 3: 4, 6: 2}
if size_at_step[run.batches.step] == world.size:
    run.train(3).save("checkpoints")
    print(f"reached step {run.batches.step} on {world.size} ranks", flush=True)
if run.batches.step < len(run.batches):
    time.sleep(600)
weights = run.model.full_state_dict()
if world.is_primary:
    torch.save(weights, sys.argv[1])
