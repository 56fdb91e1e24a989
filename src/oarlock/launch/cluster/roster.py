"""The nodes that have joined a job, and which of them can make an attempt."""

from dataclasses import dataclass, field

from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError
from oarlock.launch.cluster.protocol import Join
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.monitor.wording import listed, numbered


@dataclass
class Member:
    name: str
    join: Join
    node_rank: int = 0
    ranks: range = range(0)
    """With `node_rank`, its place in the latest attempt. A spare has no ranks."""
    is_ready: bool = True
    missed_beats: int = 0
    rivals: list["Member"] = field(default_factory=list)
    """Nodes that have claimed its node rank since it was last heard. They may be its replacement."""


class Roster:
    """In the order of joining, which puts the coordinator's own node first."""

    def __init__(self, rendezvous: Rendezvous, config: ParallelConfig) -> None:
        self._rendezvous, self._config = rendezvous, config
        self.members: dict[str, Member] = {}
        self._by_node_rank: dict[int, Member] = {}

    def objection(self, join: Join) -> str | None:
        """Why this node cannot be of the same job as those that have joined."""
        if not self.members:
            return None
        first = next(iter(self.members.values())).join
        for key in {**first.agreed, **join.agreed}:
            if first.agreed.get(key) != join.agreed.get(key):
                values = (
                    f"{_named(node)} has {node.agreed.get(key, 'the default')}" for node in (first, join)
                )
                return f"the nodes disagree on {key}: {', and '.join(values)}; give them all the same"
        if holder := self.holder_of(join):
            return (
                f"two launchers claim --node-rank {join.node_rank}, on {holder.join.host} and {join.host}; "
                f"give each its own, from 0 to {self._rendezvous.max_nodes - 1}"
            )
        return None

    def holder_of(self, join: Join) -> Member | None:
        """The member that has the node rank which this node claims."""
        return None if join.node_rank is None else self._by_node_rank.get(join.node_rank)

    def add(self, member: Member) -> None:
        self.members[member.name] = member
        if member.join.node_rank is not None:
            self._by_node_rank[member.join.node_rank] = member

    def remove(self, member: Member) -> None:
        del self.members[member.name]
        if member.join.node_rank is not None:
            del self._by_node_rank[member.join.node_rank]

    def team(self) -> list[Member]:
        """The most nodes whose ranks fit the config, by node rank; none while there are too few.

        Raises ConfigError if no further node could help.
        """
        least, most = self._rendezvous.min_nodes, self._rendezvous.max_nodes
        if len(self.members) < least:
            return []
        team = sorted(self.members.values(), key=lambda member: member.join.node_rank or 0)[:most]
        for count in range(len(team), least - 1, -1):
            ranks = sum(member.join.nproc for member in team[:count])
            try:
                self._config.resolved(ranks, f"the {ranks} ranks of {count} nodes")
                return team[:count]
            except ConfigError:
                if count == least and len(team) == most:
                    raise
        return []

    def absent(self) -> str:
        """Whom a job with too few nodes is waiting for."""
        rendezvous = self._rendezvous
        if rendezvous.node_rank is not None:
            missing = set(range(rendezvous.max_nodes)) - self._by_node_rank.keys()
            return f"{numbered('node', missing)} of {rendezvous.max_nodes}"
        count = max(1, rendezvous.min_nodes - len(self.members))
        hosts = listed([member.join.host for member in self.members.values()], 6)
        return f"{count} more node{'s' * (count > 1)} of {rendezvous.node_range} (so far: {hosts})"


def _named(join: Join) -> str:
    return join.host if join.node_rank is None else f"node {join.node_rank} on {join.host}"
