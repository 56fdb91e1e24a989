"""Merges the places where a config can be given, key by key."""

import json
import os
from collections.abc import Mapping
from typing import Any

from oarlock.config.files import read_settings
from oarlock.config.schema import ParallelConfig
from oarlock.config.tables import Settings
from oarlock.errors import ConfigError

ConfigSource = ParallelConfig | Mapping[str, Any] | str | os.PathLike[str] | None

FILE_VARIABLE = "OARLOCK_CONFIG"
FLAGS_VARIABLE = "OARLOCK_CONFIG_FLAGS"
"""How the launcher hands its `--config` file and its flags to the ranks: settings, as JSON."""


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
        whole_file = isinstance(source.get("parallel"), Mapping)
        return ParallelConfig.parse(source["parallel"] if whole_file else source)
    if isinstance(source, str | os.PathLike):
        return read_settings(source)
    raise ConfigError(f"config must be a ParallelConfig, a mapping or a path, not {source!r}")


def _flags(environ: Mapping[str, str]) -> Settings:
    text = environ.get(FLAGS_VARIABLE) or "{}"
    try:
        return ParallelConfig.parse(dict(json.loads(text)))
    except (TypeError, ValueError):
        raise ConfigError(f"{FLAGS_VARIABLE}={text!r} is not what `oarlock run` wrote; unset it") from None
