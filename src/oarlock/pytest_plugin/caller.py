"""Sends a test to its ranks, and gives pytest their outcome."""

import inspect
import sys
from typing import Any, NoReturn

import cloudpickle
import pytest

from oarlock.errors import ConfigError
from oarlock.launch.spawn.call import SpawnOutcome, UnpicklableArgument, run_on_ranks
from oarlock.pytest_plugin.rank import Failed, RankFixture, Skipped, run_in_rank

_MOST_DIFF_LINES = 12
_ARGUMENTS_BEFORE_FIXTURES = 2


def run_test(item: pytest.Function, marker: pytest.Mark) -> None:
    __tracebackhide__ = True
    # Imported by name, the test would lose pytest's rewritten assertions.
    if module := sys.modules.get(item.function.__module__):
        cloudpickle.register_pickle_by_value(module)
    wanted = inspect.signature(item.obj).parameters
    fixtures = {
        name: _for_ranks(value)
        for name, value in item.funcargs.items()
        if name in wanted or isinstance(value, RankFixture)
    }
    names = [name if name in wanted else None for name in fixtures]
    nproc = _rank_count(item, marker)
    options = marker.kwargs
    timeout = options.get("timeout", float(item.config.getini("ranks_timeout")))
    try:
        arguments = (item.obj, names, *fixtures.values())
        outcome = run_on_ranks(
            run_in_rank, nproc, arguments, options.get("config"), options.get("start_method"), timeout
        )
    except UnpicklableArgument as error:
        index = error.index - _ARGUMENTS_BEFORE_FIXTURES - 1
        what = (
            f"the fixture `{list(fixtures)[index]}`" if index >= 0 else "the test, or a global that it uses,"
        )
        problem = f"{what} cannot be sent to the ranks: {error.__cause__}. Make that object inside the test"
    except ConfigError as error:
        problem = str(error)
    else:
        if outcome.failure:
            _raise_outcome(item, outcome, nproc)
        return
    _fail(problem)


def _fail(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)


def _for_ranks(value: Any) -> Any:
    """A rank's patches are its own, and end with it."""
    if isinstance(value, RankFixture):
        value.arguments = {name: _for_ranks(argument) for name, argument in value.arguments.items()}
    return pytest.MonkeyPatch() if isinstance(value, pytest.MonkeyPatch) else value


def _rank_count(item: pytest.Function, marker: pytest.Mark) -> Any:
    if len(marker.args) == 1:
        return marker.args[0]
    if not hasattr(item, "callspec") or "world" not in item.callspec.params:
        _fail("inside pytest.param, `ranks` takes one number of ranks")
    return item.callspec.params["world"]


def _raise_outcome(item: pytest.Function, outcome: SpawnOutcome, nproc: int) -> NoReturn:
    __tracebackhide__ = True
    failure, errors = outcome.failure, outcome.exceptions
    assert failure is not None
    skips = [error for error in errors.values() if isinstance(error, Skipped)]
    if failure.kind == "exit" and len(skips) == len(failure.culprits):
        skip = skips[0]
        raise getattr(pytest, skip.name).Exception(skip.reason).with_traceback(skip.__traceback__)
    failed = {rank: error for rank, error in errors.items() if not isinstance(error, SystemExit)}
    if failure.kind != "exception" or not failed:
        _fail(str(failure))
    rank, error = next(iter(failed.items()))
    if isinstance(error, Failed):
        error = pytest.fail.Exception(str(error)).with_traceback(error.__traceback__)
    elif isinstance(error, AssertionError) and (comparison := vars(error).pop("comparison", None)):
        _add_diff(item, error, *comparison)
    others = ", ".join(str(other) for other in failed if other != rank)
    error.add_note(f"on rank {rank} of {nproc}" + (f" (also failed: {others})" if others else ""))
    raise error


def _add_diff(
    item: pytest.Function, error: BaseException, operator: str, left: object, right: object
) -> None:
    answers = item.ihook.pytest_assertrepr_compare(config=item.config, op=operator, left=left, right=right)
    lines = [line for line in next(filter(None, answers), [])[1:] if line]
    if len(lines) > _MOST_DIFF_LINES and item.config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS) < 2:
        lines[_MOST_DIFF_LINES:] = ["...Full output truncated, use '-vv' to show"]
    if lines:
        error.add_note("\n".join(f"  {line}" for line in lines))
