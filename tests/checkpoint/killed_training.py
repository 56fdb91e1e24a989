"""Trains and saves at every step. Each attempt takes the next of the planned kills, until none is left."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from support.training import Run

import oarlock

folder = Path(sys.argv[1])
checkpoints = folder / "checkpoints"
world = oarlock.init()


def log(*event):
    if world.is_primary:
        with open(folder / "log", "a") as file:
            file.write(json.dumps(event) + "\n")


def plant(victim, rank, countdown, in_save):
    """Kills just before this rank's n-th change to the checkpoint folder, or its n-th forward pass."""

    def tick(*_):
        nonlocal countdown
        countdown -= 1
        if countdown == 0 and rank == world.rank:
            os.kill(os.getpid() if victim == "rank" else int(os.environ["LAUNCHER"]), signal.SIGKILL)

    def audit(event, arguments):
        changes = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if event in changes and str(arguments[0]).startswith(str(checkpoints)):
            tick()

    if in_save:
        sys.addaudithook(audit)
    else:
        torch.nn.modules.module.register_module_forward_hook(tick)


attempt = (folder / "log").read_text().count("resumed")
kills = json.loads((folder / "kills").read_text())
run = Run(epochs=20, depth=2, dropout=0.3)
oarlock.load(checkpoints, *run.objects, missing_ok=True)
log("resumed", run.batches.step)
if attempt < len(kills):
    plant(*kills[attempt])
while run.batches.step < len(run.batches):
    wait = attempt % 2 == 0
    run.train(1).save(checkpoints, keep=1, wait=wait)
    log("saved", run.batches.step - (not wait))
    if attempt < len(kills) and kills[attempt][0] == "launcher":
        time.sleep(0.05)  # Its ranks live a moment longer, and must not use it to finish.

weights = run.model.full_state_dict()
torch.testing.assert_close(
    weights, Run(epochs=20, depth=2, dropout=0.3).train().model.full_state_dict(), rtol=0, atol=0
)
log("identical", run.batches.step)
