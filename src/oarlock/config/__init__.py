"""The `[parallel]` config, and the runtime and topology that follow from it. Needs no torch."""

from oarlock.config.runtime import Runtime, resolve
from oarlock.config.schema import ParallelConfig
from oarlock.config.sources import ConfigSource, load_config
from oarlock.config.topology import RankLayout, Topology

__all__ = ["ConfigSource", "ParallelConfig", "RankLayout", "Runtime", "Topology", "load_config", "resolve"]
