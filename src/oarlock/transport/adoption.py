"""Decides what each new process group runs on, and sees it out."""

import atexit
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache

import torch.distributed as dist

from oarlock._torch_compat import c10d as compat
from oarlock._torch_compat.c10d import GroupRequest
from oarlock.errors import ConfigError
from oarlock.monitor import activity
from oarlock.monitor.wording import numbered
from oarlock.transport import pinning
from oarlock.transport.attach import CannotShare, Introduction
from oarlock.transport.channel import Channel
from oarlock.transport.gloo_exit import let_workers_finish
from oarlock.transport.group import Group
from oarlock.transport.pinning import pin
from oarlock.transport.relay import Relay
from oarlock.transport.transport import Transport
from oarlock.transport.two_level import TwoLevel, polite_threads

MODES = ("auto", "shm", "gloo")

_groups: weakref.WeakSet[Group] = weakref.WeakSet()
_known_reasons: set[str] = set()


def use_shared_memory() -> None:
    """Makes the CPU process groups that are created from now on use shared memory.

    Call it before `init_process_group`, in every rank. `oarlock run`, `spawn` and `init` call it for
    you. OARLOCK_COLLECTIVES decides: `auto` uses shared memory where it can, `shm` fails where it
    cannot, and `gloo` never does.
    """
    mode, is_first_call = _mode(), not _install.cache_info().currsize
    missing = _install()
    if mode == "gloo":
        return
    if missing:
        _do_without(mode, f"this release of PyTorch lacks {missing}", os.environ.get("RANK", "0") == "0")
    elif is_first_call and dist.is_initialized() and dist.get_backend_config().startswith("cpu:gloo"):
        reason = "init_process_group came first (call oarlock.use_shared_memory() before it)"
        _do_without(mode, reason, dist.get_rank() == 0)


def transport_of(group: dist.ProcessGroup) -> str:
    """What moves the group's tensors: "shm", "shm+gloo", or the name of PyTorch's backend."""
    return group.transport.kind if isinstance(group, Group) else str(dist.get_backend(group))


def _mode() -> str:
    mode = os.environ.get("OARLOCK_COLLECTIVES", "").strip().lower() or "auto"
    if mode not in MODES:
        raise ConfigError(f"OARLOCK_COLLECTIVES is {mode!r}; set it to auto, shm or gloo")
    return mode


@cache
def _install() -> str | None:
    """Returns the private name of PyTorch for lack of which it could not."""
    if missing := compat.missing_name():
        return missing
    compat.intercept_new_groups(_adopt, pinning.renew)
    activity.add_source(_waits)
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_groups.clear)
    os.register_at_fork(after_in_child=pinning.forget_in_child)
    return None


def _do_without(mode: str, reason: str, tell: bool) -> None:
    if mode == "shm":
        raise ConfigError(
            f"OARLOCK_COLLECTIVES=shm (--collectives shm) asks for shared memory, but {reason}; "
            "use auto to run on Gloo instead"
        )
    is_news = reason not in _known_reasons
    _known_reasons.add(reason)
    if tell and is_news:
        print(f"oarlock: CPU collectives run on Gloo, without shared memory: {reason}", file=sys.stderr)


def _adopt(request: GroupRequest, make_stock: Callable[[], dist.ProcessGroup]) -> dist.ProcessGroup:
    if request.backends.get("cpu") != "gloo":
        return make_stock()
    mode = _mode()
    if mode == "gloo":
        return pin(make_stock())
    if others := set(request.backends.values()) - {"gloo"}:
        # PyTorch batches NCCL's sends and receives only for its own class of group.
        _do_without(mode, f"a group that also uses {others.pop()} stays PyTorch's own", tell=False)
        return pin(make_stock())

    with closing(Introduction(request)) as introduction:
        stock = make_stock()
        if isinstance(stock, Group):  # a tag has found a group that exists
            return stock
        try:
            transport = _connect(request, stock, introduction, mode)
        except CannotShare as reason:
            _do_without(mode, str(reason), tell=request.rank == 0)
            return pin(stock)
    group = Group(stock, transport)
    compat.take_the_place_of(stock, group)
    _groups.add(group)
    return pin(group)


def _connect(
    request: GroupRequest, stock: dist.ProcessGroup, introduction: Introduction, mode: str
) -> Transport:
    segment, hosts = introduction.attach()
    gloo = compat.gloo_of(stock)

    def timeout() -> float:
        return (compat.timeout_of(gloo) if gloo else request.timeout).total_seconds()

    if len(hosts) == 1:
        return Channel(segment, request.name, request.members, timeout)
    shares = len(hosts) < len(request.members)
    if mode == "shm" and not shares:
        segment.close()
        raise CannotShare(
            f"{numbered('rank', request.members)} of group {request.name!r} are each on a host of their own"
        )

    host = next(index for index, ranks in enumerate(hosts) if request.rank in ranks)
    # The relay keeps the time: it knows what the user called, and with which timeout.
    local = Channel(segment, request.name, [request.members[rank] for rank in hosts[host]], lambda: math.inf)
    store, leaders = introduction.fresh_store(), None
    if segment.rank == 0:
        with polite_threads():
            leaders = dist.ProcessGroupGloo(store, host, len(hosts), request.timeout)
        pin(stock, leaders)
    levels = TwoLevel(request.rank, hosts, local, leaders, stock)
    return Relay(levels, "shm+gloo" if shares else "gloo", request, store, timeout)


def _waits() -> Iterator[activity.Wait]:
    for group in list(_groups):
        yield from group.transport.waits()


def _at_exit() -> None:
    for group in list(_groups):
        group.prepare_for_exit()
    let_workers_finish()
    pinning.release_at_exit()
