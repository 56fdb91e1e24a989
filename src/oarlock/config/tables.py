"""Frozen dataclasses as tables of settings, read in the spellings that people use."""

import dataclasses
import difflib
import json
import numbers
from collections.abc import Iterator, Mapping
from functools import cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

import msgspec

from oarlock.errors import ConfigError

Settings = dict[str, Any]
"""Values by their dotted key below `parallel.`, such as {"tensor.size": 2}."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose fields are values or further tables. Every whole number in it is at least 1."""

    @classmethod
    def parse(cls, table: Mapping[str, Any], prefix: str = "") -> Settings:
        """Checks each key and value of a nested or dotted mapping, but not how they fit together."""
        kinds = cls.kinds()
        settings: Settings = {}
        for key, value in flatten(table):
            key = key.removeprefix(prefix)
            if value is None:
                continue
            if key not in kinds:
                raise ConfigError(_unknown(key, value, list(kinds)))
            value = _convert(key, value, kinds[key])
            if settings.setdefault(key, value) != value:
                raise ConfigError(
                    f"{quote(key, settings[key])} is set again, to {show(value)}; keep one of them"
                )
        return settings

    @classmethod
    @cache
    def kinds(cls) -> dict[str, Any]:
        """The type of each dotted key."""
        kinds: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            kind: Any = field.type
            if _is_table(kind):
                kinds.update({f"{field.name}.{key}": inner for key, inner in kind.kinds().items()})
            elif get_origin(kind) in (Union, UnionType):
                (kinds[field.name],) = set(get_args(kind)) - {NoneType}
            else:
                kinds[field.name] = kind
        return kinds

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(**cls._arguments(settings))

    @classmethod
    def _arguments(cls, settings: Settings, prefix: str = "") -> dict[str, Any]:
        arguments = {}
        for field in dataclasses.fields(cls):
            kind: Any = field.type
            if _is_table(kind):
                arguments[field.name] = kind(**kind._arguments(settings, f"{prefix}{field.name}."))
            else:
                arguments[field.name] = settings.get(prefix + field.name, field.default)
        return arguments

    def value_of(self, key: str) -> Any:
        return attrgetter(key)(self)


def show(value: object) -> str:
    """A value as TOML spells it."""
    return json.dumps(value, default=str, ensure_ascii=False)


def quote(key: str, value: object) -> str:
    return f"parallel.{key} = {show(value)}"


def normal_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + normal_key(name)
        if isinstance(value, Table):
            value = vars(value)
        if isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Table)


def _convert(key: str, given: Any, kind: Any) -> Any:
    value = given
    if isinstance(value, str):
        value = value.strip() if kind is str else value.strip().lower()
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = int(value)
    try:
        value = msgspec.convert(value, kind, strict=False)
        if value != "" and (kind is not int or value >= 1):
            return value
    except msgspec.ValidationError:
        pass
    if get_origin(kind) is Literal:
        expected = "one of " + ", ".join(map(show, get_args(kind)))
    else:
        expected = {int: "a whole number, 1 or more", bool: "true or false", str: "some text"}[kind]
    raise ConfigError(f"{quote(key, given)} is not valid; give {expected}")


def _unknown(key: str, value: Any, keys: list[str]) -> str:
    if inside := [known for known in keys if known.startswith(f"{key}.")]:
        hint = 'set parallel.mode = "fsdp"' if key == "fsdp" else f"its keys are {', '.join(inside)}"
        return f"{quote(key, value)}: parallel.{key} is a table, not a value; {hint}"
    # A right name in the wrong table is the commonest slip.
    name = key.rpartition(".")[2]
    namesakes = [known for known in keys if known.rpartition(".")[2] == name]
    by_name = {known.rpartition(".")[2]: known for known in keys}
    nearest = (
        [_OTHER_NAMES[key]]
        if key in _OTHER_NAMES
        else difflib.get_close_matches(key, namesakes, n=1, cutoff=0)
        or difflib.get_close_matches(key, keys, n=1)
        or [by_name[match] for match in difflib.get_close_matches(name, by_name, n=1)]
    )
    hint = f"did you mean parallel.{nearest[0]}?" if nearest else f"the keys are {', '.join(keys)}"
    return f"unknown key parallel.{key}; {hint}"


# What flags and other frameworks call our keys, where spelling alone would suggest the wrong one.
_OTHER_NAMES = {
    "dp": "data.size",
    "tp": "tensor.size",
    "pp": "pipeline.stage_count",
    "size": "world_size",
    "data_parallel_size": "data.size",
    "tensor_parallel_size": "tensor.size",
    "pipeline_parallel_size": "pipeline.stage_count",
    "pipeline.size": "pipeline.stage_count",
}
