"""Trains a small CNN on MNIST or Fashion-MNIST.

oarlock run -n 2 examples/mnist.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import struct
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import nn
from torch.utils.data import TensorDataset

import oarlock

WHERE_TO_GET_IT = (
    "Install Debian's dataset-fashion-mnist, which fills /usr/share/datasets/fashion-mnist, or download the "
    "four IDX files from https://github.com/zalandoresearch/fashion-mnist and give their folder as --data."
)


def read_idx(path):
    zipped = path.with_name(path.name + ".gz")
    if not path.is_file() and not zipped.is_file():
        raise SystemExit(f"There is no {path} or {zipped.name}. {WHERE_TO_GET_IT}")
    data = path.read_bytes() if path.is_file() else gzip.decompress(zipped.read_bytes())
    axes = data[3]
    shape = struct.unpack_from(f">{axes}I", data, 4)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=4 + 4 * axes).view(shape)


def read_split(folder, name):
    images = read_idx(folder / f"{name}-images-idx3-ubyte")
    labels = read_idx(folder / f"{name}-labels-idx1-ubyte")
    return TensorDataset(images.unsqueeze(1), labels.long())


def make_cnn():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * 5 * 5, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )


def loss_fn(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images / 255), labels)


def count_correct(model, batch):
    images, labels = batch
    return (model(images / 255).argmax(1) == labels).sum()


def main():
    parser = argparse.ArgumentParser(description="Train a small CNN on MNIST or Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks")
    parser.add_argument("--checkpoint", metavar="DIR", help="save here, and resume from here")
    args = parser.parse_args()
    train, test = read_split(args.data, "train"), read_split(args.data, "t10k")

    world = oarlock.init()
    world.print(world.summary())
    torch.manual_seed(0)
    model = oarlock.parallelize(make_cnn())
    batches = oarlock.Batches(train, args.batch_size, epochs=args.epochs)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    state = model, optimizer, schedule, batches
    if args.checkpoint and oarlock.load(args.checkpoint, *state, missing_ok=True):
        world.print(f"resumed at step {batches.step}")

    with Progress(disable=not world.is_primary) as progress:
        bar = progress.add_task("training", total=len(batches), completed=batches.step)
        for batch in batches:
            loss = model.forward_backward(loss_fn, batch)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.update(bar, advance=1, description=f"epoch {batches.epoch + 1} loss {loss:.3f}")
            if args.checkpoint and (batches.step % 100 == 0 or batches.step == len(batches)):
                oarlock.save(args.checkpoint, *state, wait=False)

    model.eval()
    correct = model.evaluate(count_correct, oarlock.Batches(test, 500, shuffle=False))
    world.print(f"test accuracy {correct / len(test):.4f}")


if __name__ == "__main__":
    main()
