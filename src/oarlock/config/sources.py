"""Reads the places where a config can be given, and merges them key by key."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.config.schema import ParallelConfig
from oarlock.config.tables import Settings, flatten, normal_key
from oarlock.errors import ConfigError

ConfigSource = ParallelConfig | Mapping[str, Any] | str | os.PathLike[str] | None

FILE_VARIABLE = "OARLOCK_CONFIG"
FLAGS_VARIABLE = "OARLOCK_CONFIG_FLAGS"
"""How the launcher hands its `--config` file and its flags to the ranks: settings, as JSON."""

_MAX_BYTES = 16 << 20


def load_config(given: ConfigSource, environ: Mapping[str, str]) -> ParallelConfig:
    """The file in OARLOCK_CONFIG, overridden by `given`, overridden by the launcher's command line."""
    settings = settings_of(environ.get(FILE_VARIABLE) or None) | settings_of(given)
    return ParallelConfig.from_settings(settings | _flags(environ))


def settings_of(source: ConfigSource) -> Settings:
    if source is None:
        return {}
    if isinstance(source, ParallelConfig):
        return source.settings()
    if isinstance(source, Mapping):
        has_header = isinstance(source.get("parallel"), Mapping)
        return ParallelConfig.parse(source["parallel"] if has_header else source)
    if isinstance(source, str | os.PathLike):
        return read_settings(source)
    raise ConfigError(f"config must be a ParallelConfig, a mapping or a path, not {source!r}")


def _flags(environ: Mapping[str, str]) -> Settings:
    text = environ.get(FLAGS_VARIABLE) or "{}"
    try:
        return ParallelConfig.parse(dict(json.loads(text)))
    except (TypeError, ValueError):
        raise ConfigError(f"{FLAGS_VARIABLE}={text!r} is not what `oarlock run` wrote; unset it") from None


def read_settings(path: str | os.PathLike[str]) -> Settings:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {os.fspath(path)}: {error.strerror}") from None
    try:
        return _parallel_table(_parse(_decode(data)))
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(path)}: {error}") from None


def _decode(data: bytes) -> str:
    # Keys and values are ASCII, so a byte of a legacy encoding can only be harmless or fail loudly.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if len(data) > _MAX_BYTES or "\0" in text:
        raise ConfigError("this is not a text file; a config is TOML with a [parallel] table")
    # Files that were joined with `cat` have byte-order marks inside, and web pages give hard spaces.
    return re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").replace("\xa0", " ")


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(error))
        number = int(place[1]) if place and place[1] else len(text.rstrip().split("\n"))
        problem = str(error)[: place.start()] if place else str(error)
        line = lines[number - 1].strip()
        raise ConfigError(f"line {number}: {problem} in {line[:80]!r}{_syntax_hint(line)}") from None


def _syntax_hint(line: str) -> str:
    if re.match(r"\{|---|[\"\w.-]+\s*:", line):
        return "; a config is TOML (key = value), not JSON or YAML"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '; use straight quotes (")'
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "; write true or false in lower case"
    if bare := re.search(r"=\s*(\d*[A-Za-z][^\s#]*)", line):
        return "" if bare[1] in ("true", "false") else f'; text needs quotes: "{bare[1]}"'
    return ""


def _parallel_table(document: dict[str, Any]) -> Settings:
    ours = {name: value for name, value in document.items() if normal_key(name).split(".")[0] == "parallel"}
    _refuse_strays({name: value for name, value in document.items() if name not in ours})
    if document and not ours:
        nested = [key for key, _ in flatten(document) if ".parallel." in key]
        found = f"[{nested[0].partition('.parallel.')[0]}.parallel]" if nested else ", ".join(document)
        raise ConfigError(f"there is no [parallel] table, only {found}; put the keys under [parallel]")
    if "parallel" in dict(flatten(ours)):
        raise ConfigError("parallel must be one table; write its header as [parallel]")
    return ParallelConfig.parse(ours, "parallel.")


def _refuse_strays(others: dict[str, Any]) -> None:
    """Other tables belong to other programs, unless all that they hold would be valid as ours."""
    for name, value in others.items():
        is_misspelt = difflib.get_close_matches(normal_key(name), ["parallel"], cutoff=0.75)
        if is_misspelt and isinstance(value, dict) and _is_ours(value):
            raise ConfigError(f"unknown table [{name}]; did you mean [parallel]?")
        if value != {} and _is_ours({name: value}):
            if isinstance(value, dict):
                raise ConfigError(f"[{name}] is outside [parallel]; write its header as [parallel.{name}]")
            raise ConfigError(f"{name} is outside [parallel]; put the header [parallel] above it")


def _is_ours(table: dict[str, Any]) -> bool:
    try:
        return bool(ParallelConfig.parse(table))
    except ConfigError:
        return False
