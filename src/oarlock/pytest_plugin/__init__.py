"""Runs a test on several ranks: `@pytest.mark.ranks(2)` and the `world` fixture.

pytest loads this in every project that has Oarlock installed, so the rest is imported by the first such test.
"""

import inspect
import sys
from types import MethodType, SimpleNamespace
from typing import Any

import pytest

from oarlock.pytest_plugin.rank import RankFixture, WorldFixture

_OPTIONS = ("config", "timeout", "start_method")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("ranks_timeout", "seconds after which a test marked `ranks` fails", default="120")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*counts, config=None, timeout=None, start_method=None): "
        "run the test on each of these numbers of ranks, with the `world` fixture",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker and len(marker.args) > 1:
        if "world" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world")
        metafunc.parametrize(
            "world", marker.args, ids=[f"{count}ranks" for count in marker.args], indirect=True
        )


@pytest.fixture
def world(request: pytest.FixtureRequest) -> WorldFixture:
    """This rank's `oarlock.World`, in a test marked `ranks`."""
    if not request.node.get_closest_marker("ranks"):
        pytest.fail("the `world` fixture needs a test marked like @pytest.mark.ranks(2)", pytrace=False)
    return WorldFixture()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> object:
    """Puts off the fixtures that build on `world` until they are in the ranks."""
    if not (isinstance(request.node, pytest.Function) and request.node.get_closest_marker("ranks")):
        return None
    arguments = {name: request.getfixturevalue(name) for name in fixturedef.argnames}
    if not any(isinstance(value, WorldFixture | RankFixture) for value in arguments.values()):
        return None
    if "request" in arguments:
        arguments["request"] = SimpleNamespace(param=getattr(request, "param", None))
    function = fixturedef.func
    # A class's fixture was found on some other instance than the one that runs the test.
    if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
        function = MethodType(function.__func__, request.instance)
    deferred = RankFixture(function, arguments)
    fixturedef.cached_result = (deferred, fixturedef.cache_key(request), None)  # type: ignore[arg-type]
    return deferred


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("ranks")
    if not (marker and isinstance(item, pytest.Function)):
        return
    if not marker.args:
        pytest.fail("`ranks` needs a number of ranks, as in @pytest.mark.ranks(2)", pytrace=False)
    if unknown := sorted(marker.kwargs.keys() - _OPTIONS):
        pytest.fail(f"`ranks` has no option {unknown[0]}; it takes {', '.join(_OPTIONS)}", pytrace=False)
    # pytest would run these in one process, or not at all, and they would pass.
    unittest = sys.modules.get("unittest")
    if inspect.iscoroutinefunction(item.obj) or (unittest and isinstance(item.instance, unittest.TestCase)):
        pytest.fail("`ranks` cannot run async tests or unittest classes; use a plain function", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    if marker := pyfuncitem.get_closest_marker("ranks"):
        from oarlock.pytest_plugin.caller import run_test

        run_test(pyfuncitem, marker)
        return True
    return None
