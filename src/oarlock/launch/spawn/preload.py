"""Imported last by the warm server, to do once what would otherwise slow every call."""

import oarlock.world  # noqa: F401
from oarlock.config import ParallelConfig
from oarlock.system.cpu import physical_cores
from oarlock.system.process import use_huge_pages

physical_cores()
ParallelConfig().resolved(2)
use_huge_pages()
