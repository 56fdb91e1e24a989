"""Runs a test inside a rank."""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import pytest
from _pytest.assertion import util as assertion_util


class WorldFixture:
    """Stands for the world in pytest's own process."""


class RankFixture:
    """Stands for a fixture that each rank sets up for itself."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.function, self.arguments = function, arguments


class Failed(Exception):
    """Stands for the exception of `pytest.fail`, which does not pickle."""


class Skipped(SystemExit):
    """A skip or an xfail. The rank exits quietly, so the others run on and can still fail the test."""

    name: str
    reason: str


def run_in_rank(world: object, test: Callable[..., Any], names: Sequence[str | None], *values: Any) -> None:
    """`values` are the test's fixtures. Those without a name are set up, but are not its arguments."""
    __tracebackhide__ = True
    comparisons: list[tuple[FrameType, int, tuple[str, Any, Any]]] = []

    def keep_comparison(operator: str, left: object, right: object) -> None:
        frame = sys._getframe(2)
        comparisons[:] = [(frame, frame.f_lineno, (operator, left, right))]

    # The only way to the operands of a failed assertion. pytest's own process turns them into a diff.
    assertion_util._reprcompare = keep_comparison
    try:
        with ExitStack() as teardown:
            set_up = _Fixtures(world, teardown).value_of
            arguments = dict(zip(names, map(set_up, values), strict=True))
            test(**{name: value for name, value in arguments.items() if name})
    except (pytest.skip.Exception, pytest.xfail.Exception) as error:
        skip = Skipped()
        skip.name = "skip" if isinstance(error, pytest.skip.Exception) else "xfail"
        skip.reason = error.msg or ""
        raise skip.with_traceback(error.__traceback__) from None
    except pytest.fail.Exception as error:
        raise Failed(error.msg or "").with_traceback(error.__traceback__) from None
    except AssertionError as error:
        *_, place = traceback.walk_tb(error.__traceback__)
        if comparisons and comparisons[0][:2] == place:
            vars(error)["comparison"] = comparisons[0][2]
        raise


class _Fixtures:
    def __init__(self, world: object, teardown: ExitStack) -> None:
        self._world, self._teardown = world, teardown
        self._made: dict[RankFixture, Any] = {}

    def value_of(self, sent: Any) -> Any:
        if isinstance(sent, WorldFixture):
            return self._world
        if not isinstance(sent, RankFixture):
            return sent
        if sent not in self._made:
            value = sent.function(**{name: self.value_of(one) for name, one in sent.arguments.items()})
            if inspect.isgenerator(value):
                self._teardown.callback(next, value, None)
                value = next(value)
            self._made[sent] = value
        return self._made[sent]
