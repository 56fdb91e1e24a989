"""The `[parallel]` config, and the runtime and layout that follow from it. Needs no torch."""

from oarlock.config.layout import Layout, RankLayout
from oarlock.config.runtime import Runtime, resolve
from oarlock.config.schema import ParallelConfig
from oarlock.config.sources import ConfigSource, load_config

__all__ = ["ConfigSource", "Layout", "ParallelConfig", "RankLayout", "Runtime", "load_config", "resolve"]
