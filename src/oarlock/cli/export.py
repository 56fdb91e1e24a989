"""`oarlock export`."""

import sys
import warnings
from pathlib import Path

from oarlock.cli.usage import Parser


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="oarlock export",
        description="Write a checkpoint's weights as one safetensors file, under the module's own keys.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder of checkpoints, or one")
    parser.add_argument("out", type=Path, metavar="OUT.safetensors")
    parser.add_argument("--model", type=int, default=1, metavar="N", help="which, if several were saved (1)")
    args = parser.parse_args(argv)
    if args.out.is_dir():
        parser.error(f"{args.out} is a folder; name a file, such as {args.out / 'model.safetensors'}")
    if args.out.suffix != ".safetensors":
        parser.error(f"{args.out} must end in .safetensors")

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    from oarlock.checkpoint.export import export

    progress = Progress("{task.description}", BarColumn(), DownloadColumn(), console=Console(stderr=True))
    task = progress.add_task("exporting", total=None)

    def report(done: int, total: int) -> None:
        progress.start()  # only now, so that a refusal comes without a bar
        progress.update(task, completed=done, total=total)

    model = "model" if args.model == 1 else f"model {args.model}"
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"oarlock export: {message}", file=sys.stderr)
        try:
            checkpoint, count = export(args.checkpoint, args.out, model, report)
        finally:
            if progress.live.is_started:
                progress.stop()
    print(f"wrote {count} tensors from {checkpoint} to {args.out}")
    return 0
