"""Uses an installed Oarlock as a new user would: launch, fail and restart, resume, spawn and export."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import oarlock

COMMAND = Path(sys.executable).with_name("oarlock")
SYSTEM_MODULES = ("os", "signal", "socket", "fcntl", "select", "mmap", "resource", "time", "errno")


def check_that_this_python_has_what_the_code_names():
    for path in Path(oarlock.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
        modules = {alias.name for node in imports for alias in node.names}.intersection(SYSTEM_MODULES)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                module = importlib.import_module(node.value.id)
                is_guarded = f'hasattr({node.value.id}, "{node.attr}")' in path.read_text()
                assert is_guarded or hasattr(module, node.attr), f"{path} needs {ast.unparse(node)}"


def train(world, folder, fail_after=None):
    assert world.transport == "shm", world.summary()
    torch.manual_seed(0)
    model = oarlock.parallelize(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4))))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    batches = oarlock.Batches(torch.randn(32, 4), 8)
    oarlock.load(folder, model, optimizer, batches, missing_ok=True)
    for batch in batches:
        model.forward_backward(lambda module, x: module(x).square().mean(), batch)
        optimizer.step()
        optimizer.zero_grad()
        oarlock.save(folder, model, optimizer, batches, wait=False)
        if batches.step == fail_after:
            raise RuntimeError("as planned")
    return model.full_state_dict()


def main():
    check_that_this_python_has_what_the_code_names()
    layout = ["-n", "4", "--fsdp", "--pp", "2", "--max-restarts", "1", "--preload", "oarlock.checkpoint"]
    job = subprocess.run([COMMAND, "run", *layout, __file__, "rank"], capture_output=True, text=True)
    assert job.returncode == 0 and "as planned" in job.stderr, job.stderr
    subprocess.run([COMMAND, "export", "restarted", "weights.safetensors"], check=True)
    expected = oarlock.spawn(train, 2, "undisturbed", timeout=120)[0]
    torch.testing.assert_close(load_file("weights.safetensors"), expected, rtol=0, atol=1e-4)
    print(f"Oarlock works on Python {sys.version.split()[0]} with PyTorch {torch.__version__}")


if __name__ == "__main__":
    train(oarlock.init(), "restarted", fail_after=2) if sys.argv[1:] == ["rank"] else main()
