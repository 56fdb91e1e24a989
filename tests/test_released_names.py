"""What release 0.1.0 offered is still there. Later releases may add to it, but not take from it.

That release wrote released-0.1.0.json by running this file. Never change it: add a file for each release.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import oarlock
from oarlock.cli.main import main

LIST = Path(__file__).with_name("released-0.1.0.json")
KEYWORD_KINDS = ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")


def arguments_of(function):
    """The name, kind and default of each."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def flags_of(command):
    """Every spelling, those that --help leaves out too, with the choices and whether it takes a value."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([*command.split(), "--help"])
    actions = print_help.call_args.args[0]._actions
    return {flag: [a.nargs != 0, list(a.choices or ())] for a in actions for flag in a.option_strings}


def keys_of(table, prefix=""):
    keys = {}
    for field in dataclasses.fields(table):
        value = getattr(table, field.name)
        key = prefix + field.name
        keys |= keys_of(value, f"{key}.") if dataclasses.is_dataclass(value) else {key: value}
    return keys


def printed_json(*argv):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
        main(list(argv))
    return json.loads(output.buffer.getvalue())


def examples(world):
    """An instance of each public class."""
    return {
        "World": world,
        "World.runtime": world.runtime,
        "World.layout": world.layout,
        "World.memory()": world.memory(),
        "ParallelModel": oarlock.parallelize(torch.nn.Linear(1, 1)),
        "Batches": oarlock.Batches(range(2), 1),
        "JobFailed": oarlock.JobFailed(""),
    }


def found(path):
    value = oarlock
    for name in path.split("."):
        value = getattr(value, name)
    return value


def variables():
    sources = "".join(path.read_text() for path in Path(oarlock.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r"OARLOCK_[A-Z_]+", sources)))


@pytest.fixture
def released():
    return json.loads(LIST.read_text())


def test_names_and_exceptions(released):
    assert set(released["names"]) <= set(oarlock.__all__)
    assert all(map(found, released["names"]))
    for name, bases in released["exceptions"].items():
        assert set(bases) <= {base.__name__ for base in found(name).__mro__}


def test_arguments_keep_their_order_kind_and_default(released):
    for path, old in released["arguments"].items():
        new = arguments_of(found(path))
        by_name = {name: (kind, default) for name, kind, default in new}
        for index, (name, kind, default) in enumerate(old):
            if kind == "KEYWORD_ONLY":
                assert name in by_name and by_name[name][0] in KEYWORD_KINDS, (path, name)
            elif kind == "VAR_KEYWORD":
                assert new[-1][1] == kind, path
                continue
            else:
                assert new[index][:2] == [name, kind], (path, name)
            assert default in (None, by_name[name][1]), (path, name)
        for name, (kind, default) in by_name.items():
            is_new = name not in [argument[0] for argument in old]
            assert not is_new or default or kind.startswith("VAR_"), f"{path} now needs {name}"


def test_attributes(released):
    with oarlock.init() as world:
        for owner, instance in examples(world).items():
            assert [name for name in released["attributes"][owner] if not hasattr(instance, name)] == []


def test_commands_and_flags(released):
    for command, old in released["flags"].items():
        new = flags_of(command)
        for flag, (takes_value, choices) in old.items():
            assert flag in new and new[flag][0] == takes_value, (command, flag)
            assert not new[flag][1] or (choices and set(choices) <= set(new[flag][1])), (command, flag)


def test_config_keys_and_their_values(released):
    assert released["defaults"].items() <= keys_of(oarlock.ParallelConfig()).items()
    for key, values in released["choices"].items():
        table, _, name = key.rpartition(".")
        for value in values:
            config = oarlock.ParallelConfig(**({table: {name: value}} if table else {name: value}))
            assert keys_of(config)[key] == value


def test_the_json_of_plan(released):
    new, old = printed_json("plan", "-n", "4", "--pp", "2", "--json"), released["plan"]
    for now, then in zip(new.pop("ranks"), old.pop("ranks"), strict=True):
        assert then.items() <= now.items()
    assert old.pop("pipeline").items() <= new.pop("pipeline").items()
    assert old.items() <= new.items()


def test_variables_and_the_pytest_plugin(released, pytestconfig):
    assert set(released["variables"]) <= set(variables())
    markers = "\n".join(pytestconfig.getini("markers"))
    assert re.search(r"^ranks\(\*counts, config=None, timeout=None, start_method=None", markers, re.MULTILINE)
    assert pytestconfig.getini("ranks_timeout") is not None


def describe(world):
    plan = printed_json("plan", "-n", "4", "--pp", "2", "--json")
    attributes = {
        owner: [name for name in dir(instance) if name[0] != "_" or name in SPECIAL]
        for owner, instance in examples(world).items()
    }
    attributes["World.runtime"] = list(plan)
    attributes["JobFailed"] = ["kind", "culprits"]
    methods = [
        f"{owner}.{name}"
        for owner in ("World", "ParallelModel", "Batches")
        for name in attributes[owner]
        if name[0] != "_" and inspect.isfunction(getattr(found(owner), name, None))
    ]
    functions = [name for name in oarlock.__all__ if name.islower()]
    errors = [name for name in oarlock.__all__ if name.endswith(("Error", "Failed"))]
    benchmarks = ("collectives", "train", "launch", "checkpoint", "rendezvous")
    commands = ["", "run", "plan", "status", "export", *(f"bench {name}" for name in benchmarks)]
    return {
        "names": oarlock.__all__,
        "exceptions": {name: [base.__name__ for base in found(name).__mro__[1:-2]] for name in errors},
        "arguments": {
            path: arguments_of(found(path)) for path in [*functions, "Batches", "JobFailed", *methods]
        },
        "attributes": attributes,
        "flags": {command: flags_of(command) for command in commands},
        "defaults": keys_of(oarlock.ParallelConfig()),
        "choices": {
            "mode": ["single", "ddp", "fsdp"],
            "precision": ["fp32", "bf16"],
            "data.backend": ["auto", "gloo", "nccl", "xccl"],
            "pipeline.schedule": ["1f1b", "gpipe"],
        },
        "plan": plan,
        "variables": variables(),
    }


SPECIAL = ("__len__", "__iter__", "__enter__", "__exit__")

if __name__ == "__main__":
    with oarlock.init() as world, LIST.open("x") as file:
        sections = []
        for title, section in describe(world).items():
            text = json.dumps(section)
            if isinstance(section, dict):
                text = ",".join(
                    f"\n  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items()
                )
                text = f"{{{text}\n}}"
            sections.append(f'"{title}": {text}')
        file.write("{\n" + ",\n".join(sections) + "\n}\n")
