"""The store on which ranks meet, and the check that they mean the same job."""

import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from oarlock.config import ParallelConfig, Runtime, slurm
from oarlock.config.address import join_endpoint
from oarlock.config.meeting import FileMeeting, Meeting
from oarlock.config.tables import show
from oarlock.errors import CollectiveError, ConfigError
from oarlock.monitor.activity import Wait, add_source
from oarlock.monitor.waits import JOINING
from oarlock.system.dns import without_dns

# Kept until exit. Were rank 0 to stop serving at close(), a faster rank's next init() could meet the
# old server, and a slower rank could lose it in the middle of this one.
_opened: dict[tuple[int, Meeting], dist.Store] = {}

_joining: list[Wait] = []
add_source(_joining.copy)


def job_store(runtime: Runtime, given: dist.Store | None, timeout: timedelta) -> dist.Store:
    """A store without keys from an earlier `init()` or an earlier attempt."""
    if given is None and runtime.meeting is None:
        return dist.HashStore()
    if given is None:
        assert runtime.meeting is not None
        key = os.getpid(), runtime.meeting  # A forked child cannot share its parent's connection.
        if key not in _opened:
            _opened[key] = _open(runtime.meeting, runtime, timeout)
        given = _opened[key]
    # torchrun keeps one store over its restarts. Only on one host do all ranks count those alike.
    one_host = runtime.local_world_size == runtime.world_size
    prefix = f"oarlock/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '') if one_host else ''}"
    visit = given.add(f"{prefix}/visits/{runtime.global_rank}", 1)
    return dist.PrefixStore(f"{prefix}/{visit}", given)


def _open(meeting: Meeting, runtime: Runtime, timeout: timedelta) -> dist.Store:
    if isinstance(meeting, FileMeeting):
        return dist.FileStore(meeting.path)
    host = slurm.node_address(meeting.host) if runtime.scheduler else meeting.host
    serves = runtime.global_rank == 0 and not meeting.served
    try:
        with without_dns(host):
            return dist.TCPStore(
                host,
                meeting.port,
                is_master=serves,
                timeout=timeout,
                wait_for_workers=False,
                multi_tenant=True,
            )
    except dist.DistError as error:
        place, reason = join_endpoint(host, meeting.port), str(error).partition("\n")[0]
        if serves:
            raise ConfigError(
                f"rank 0 cannot listen at {place}; choose another MASTER_PORT ({reason})"
            ) from None
        raise CollectiveError(
            f"rank {runtime.global_rank} cannot reach the job's store at {place}; check that rank 0 "
            f"has started and that MASTER_ADDR is its host ({reason})"
        ) from None


def agree_on_config(store: dist.Store, runtime: Runtime, backend: str, timeout: timedelta) -> None:
    """Raises the same error on every rank if their configs differ. The traffic is linear in the ranks."""
    rank, size = runtime.global_rank, runtime.world_size
    store.set(f"config/{rank}", json.dumps(runtime.config.settings() | {"data.backend": backend}))
    keys = [f"config/{member}" for member in range(size)]
    try:
        with _seen_joining(rank, size):
            if rank == 0:
                _wait(store, keys, timeout)
                store.set("verdict", _disagreement([store.get(key) for key in keys]))
            _wait(store, ["verdict"], timeout)
    except (RuntimeError, TimeoutError) as error:
        raise CollectiveError(_absent(store, keys, timeout)) from error
    if verdict := store.get("verdict").decode():
        # Rank 0 may be serving the store, so it stays until the others have read the verdict.
        if store.add("told", 1) == size:
            store.set("all told", "")
        if rank == 0:
            _wait(store, ["all told"], timeout)
        raise ConfigError(verdict)


@contextmanager
def _seen_joining(rank: int, size: int) -> Iterator[None]:
    """Lets the launcher tell who has not reached `init()`, and end a job whose missing rank has exited."""
    members, thread = tuple(range(size)), threading.get_ident()
    others = members[:rank] + members[rank + 1 :]
    _joining.append(
        Wait("job", members, JOINING, others, False, math.inf, thread, 0, exact=False, sequence=0)
    )
    try:
        yield
    finally:
        _joining.pop()


def _wait(store: dist.Store, keys: list[str], timeout: timedelta) -> None:
    """Polls ever more slowly, since Ctrl-C cannot interrupt the store's own wait."""
    start = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimeoutError
        time.sleep(min(0.5, 0.0005 + waited / 20))


def _absent(store: dist.Store, keys: list[str], timeout: timedelta) -> str:
    try:
        missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
    except RuntimeError:
        return "the job's store went away during init(); see why rank 0 or the launcher ended"
    ranks = f"rank{'s' * (len(missing) != 1)} {', '.join(missing[:16])}{', ...' * (len(missing) > 16)}"
    return f"{ranks} of {len(keys)} did not call init() within {timeout.total_seconds():g} s"


def _disagreement(texts: list[bytes]) -> str:
    configs = {text: ParallelConfig.from_settings(json.loads(text)) for text in set(texts)}
    usual = Counter(texts).most_common(1)[0][0]
    for text in dict.fromkeys(texts):
        if differences := configs[usual].differences(configs[text]):
            listed = "; ".join(
                f"parallel.{key} is {show(ours)} on rank {texts.index(usual)} "
                f"but {show(theirs)} on rank {texts.index(text)}"
                for key, (ours, theirs) in differences.items()
            )
            return f"the ranks' configs differ: {listed}. Give every rank the same config"
    return ""
