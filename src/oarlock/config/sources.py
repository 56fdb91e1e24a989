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
from oarlock.config.tables import (
    MAX_KEY_PARTS,
    TOO_MANY_DIGITS,
    TOO_MANY_PARTS,
    Settings,
    excerpt,
    flatten,
    normal_key,
)
from oarlock.errors import ConfigError

ConfigSource = ParallelConfig | Mapping[str, Any] | str | os.PathLike[str] | None

FILE_VARIABLE = "OARLOCK_CONFIG"
FLAGS_VARIABLE = "OARLOCK_CONFIG_FLAGS"
"""How the launcher hands its `--config` file and its flags to the ranks: settings, as JSON."""

_MAX_BYTES = 16 << 20
# tomllib's time grows with the square of a key's parts, so these must not reach it.
_LONG_KEY = re.compile(
    rf"""(?<![\w.-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_KEY_PARTS}}}"""
)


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
    raise ConfigError(f"config must be a ParallelConfig, a mapping or a path, not {excerpt(repr(source))}")


def _flags(environ: Mapping[str, str]) -> Settings:
    text = environ.get(FLAGS_VARIABLE) or "{}"
    try:
        return ParallelConfig.parse(dict(json.loads(text)))
    except (TypeError, ValueError, RecursionError):
        raise ConfigError(
            f"{FLAGS_VARIABLE}={excerpt(repr(text))} is not what `oarlock run` wrote; unset it"
        ) from None


def read_settings(path: str | os.PathLike[str]) -> Settings:
    name = os.fsdecode(path)
    name = name if name.isprintable() and len(name) <= 4096 else excerpt(name)
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {name}: {error.strerror}") from None
    try:
        return _parallel_table(_parse(_decode(data)))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _decode(data: bytes) -> str:
    # Keys and values are ASCII, so a byte of a legacy encoding can only be harmless or fail loudly.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ConfigError("this is not a text file; a config is TOML with a [parallel] table")
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"the file is larger than {_MAX_BYTES >> 20} MiB, which is the limit")
    text = re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")
    # Files that were joined with `cat` have byte-order marks inside, and web pages give hard spaces.
    return text.replace("\ufeff", "").replace("\xa0", " ")


def _parse(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise ConfigError(TOO_MANY_PARTS)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(error))
        number = int(place[1]) if place and place[1] else len(text.rstrip().split("\n"))
        problem = str(error)[: place.start()] if place else str(error)
        line = lines[number - 1].strip()[:200]
        raise ConfigError(f"line {number}: {excerpt(problem)} in {line[:80]!r}{_syntax_hint(line)}") from None
    except RecursionError:
        raise ConfigError("arrays or inline tables are nested too deeply; the limit is 200 levels") from None
    except ValueError:  # from int()
        raise ConfigError(TOO_MANY_DIGITS) from None


def _syntax_hint(line: str) -> str:
    if re.match(r"\{|---|[\"\w.-]+\s*:", line):
        return "; a config is TOML (key = value), not JSON or YAML"
    if line.startswith("```"):
        return "; remove the Markdown fences"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '; use straight quotes (")'
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "; write true or false in lower case"
    if bare := re.search(r"=\s*(\d*[A-Za-z][^\s#]*)", line):
        return "" if bare[1] in ("true", "false") else f'; text needs quotes: "{excerpt(bare[1])}"'
    return ""


def _parallel_table(document: dict[str, Any]) -> Settings:
    ours = {name: value for name, value in document.items() if normal_key(name).split(".")[0] == "parallel"}
    _refuse_strays({name: value for name, value in document.items() if name not in ours})
    if document and not ours:
        nested = [key for key, _ in flatten(document) if ".parallel." in key]
        found = f"[{nested[0].partition('.parallel.')[0]}.parallel]" if nested else ", ".join(document)
        raise ConfigError(
            f"there is no [parallel] table, only {excerpt(found)}; put the keys under [parallel]"
        )
    if "parallel" in dict(flatten(ours)):
        raise ConfigError("parallel must be one table; write its header as [parallel]")
    return ParallelConfig.parse(ours, "parallel.")


def _refuse_strays(others: dict[str, Any]) -> None:
    """Other tables belong to other programs, unless all that they hold would be valid as ours."""
    for name, value in others.items():
        is_misspelt = difflib.get_close_matches(normal_key(name)[:20], ["parallel"], cutoff=0.75)
        if is_misspelt and isinstance(value, dict) and _is_ours(value):
            raise ConfigError(f"unknown table [{excerpt(name)}]; did you mean [parallel]?")
        if value != {} and _is_ours({name: value}):
            name = excerpt(name)
            if isinstance(value, dict):
                raise ConfigError(f"[{name}] is outside [parallel]; write its header as [parallel.{name}]")
            raise ConfigError(f"{name} is outside [parallel]; put the header [parallel] above it")


def _is_ours(table: dict[str, Any]) -> bool:
    try:
        is_known = all(key in ParallelConfig.kinds() for key, _ in flatten(table))
        return is_known and bool(ParallelConfig.parse(table))
    except ConfigError:
        return False
