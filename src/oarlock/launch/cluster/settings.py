"""Where and how the nodes of a job meet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    min_nodes: int
    max_nodes: int
    node_rank: int | None
    """Given in a static rendezvous. Otherwise the coordinator numbers the nodes."""
    run_id: str = "none"
    local_addr: str | None = None
    store_port: int | None = None
    """For the ranks' store, if this node gets rank 0."""
    is_host: bool | None = None
    """Whether this node serves the meeting place; None to find out."""
    join_timeout: float = 600.0
    last_call_timeout: float = 30.0
    """How long a job that has its fewest nodes first waits for more."""
    close_timeout: float = 10.0
    """Longer than `silence_limit`, or a node that is paused at the end would miss the news of success."""
    keep_alive_interval: float = 1.0
    keep_alive_max_attempt: float = 8

    @property
    def silence_limit(self) -> float:
        return self.keep_alive_interval * self.keep_alive_max_attempt

    @property
    def node_range(self) -> str:
        return str(self.min_nodes) + (f":{self.max_nodes}" if self.max_nodes > self.min_nodes else "")
