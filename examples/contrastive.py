"""Two towers learn to match Python's own functions with their docstrings, taught also by a moving average.

oarlock run -n 2 --fsdp examples/contrastive.py
oarlock run -n 2 --pp 2 --set microbatches=4 examples/contrastive.py    # the same losses
"""

import argparse
import ast
import copy
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import oarlock

LENGTH, WIDTH = 64, 96
MODULES = (
    "argparse calendar configparser difflib ftplib imaplib inspect mailbox pathlib statistics tarfile turtle"
)
PLAN = {"*.blocks.*.up": "colwise", "*.blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(self.mix(x.mT).mT))))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, text):
        return F.normalize(self.head(self.blocks(self.bytes(text)).mean(1)))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.code, self.prose = Tower(), Tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, code, prose):
        return self.code(code), self.prose(prose)


def pairs():
    def encode(text):
        return torch.tensor(list(text.lower().encode()[:LENGTH].ljust(LENGTH)))

    for name in MODULES.split():
        for path in Path(sysconfig.get_path("stdlib")).glob(f"{name}.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (prose := ast.get_docstring(node)):
                    yield encode(f"{node.name}({ast.unparse(node.args)})"), encode(prose)


def main():
    parser = argparse.ArgumentParser(description="Train two towers with a loss over the whole batch.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    args = parser.parse_args()

    world = oarlock.init()
    world.print(world.summary())
    torch.manual_seed(0)
    model = oarlock.parallelize(Towers(), tensor_plan=PLAN)
    teacher = copy.deepcopy(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    data = list(pairs())
    held_out, training = data[::10], [pair for index, pair in enumerate(data) if index % 10]

    def embed(module, batch):
        return *module(*batch["pair"]), *batch["teacher"]

    def contrast(rows):
        code, prose, teacher_code, teacher_prose = rows
        logits = code @ prose.T * model.module.log_scale.exp()
        right = torch.eye(len(logits), device=logits.device)
        targets = 0.8 * right + 0.2 * (10 * teacher_code @ teacher_prose.T).softmax(1)
        loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, right)) / 2
        return loss, {"matched": (logits.argmax(1) == right.argmax(1)).float().mean()}

    batches = oarlock.Batches(training, args.batch_size, epochs=args.epochs)
    for pair in batches:
        with torch.no_grad():
            batch = {"pair": pair, "teacher": teacher(*pair)}
        loss, metrics = model.forward_backward(embed, batch, combine=contrast)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average, new in zip(teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(new, 0.05)
        world.print(f"step {batches.step:4} loss {loss:.4f} matched {metrics['matched']:.2f}")

    rows = model.predict(lambda module, pair: module(*pair), oarlock.Batches(held_out, 32, shuffle=False))
    if world.is_primary:
        found = (rows[0] @ rows[1].T).argmax(1) == torch.arange(len(held_out))
        print(f"held out: {found.sum()} of {len(held_out)} functions find their docstring")


if __name__ == "__main__":
    main()
