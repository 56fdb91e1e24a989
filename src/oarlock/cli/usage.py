"""The argument parser that every command shares."""

import argparse
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    """Answers bad usage with one line and exit code 2."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")
