"""The detector with set clocks, and no process."""

import time

import pytest

from oarlock.monitor.activity import Wait
from oarlock.monitor.detector import FailureDetector, StackRequest, Timeouts
from oarlock.monitor.state import Ending, RankState, RecordedCall
from oarlock.system.process import AwakeClock


def waiting(rank, peer, seconds, *, blocked_for=None, progress=0):
    wait = Wait("0", (0, 1), "recv()", (peer,), False, seconds, 1, progress)
    return RankState(rank, "host", waits=[wait], blocked_for=blocked_for)


def running(rank, **facts):
    return RankState(rank, "host", **facts)


def detector_of(*states, **timeouts):
    """Two nodes of one rank each, heard of at time 0."""
    detector = FailureDetector([("a", 1), ("b", 1)], Timeouts(**timeouts), now=0)
    for state in states:
        detector.record(state.rank, [state], 0, now=0)
    return detector


def confirm(detector, now, *states, delay=0.01):
    """Expects a request at this time, answers it, and returns what comes of that."""
    request = detector.poll(now)
    assert isinstance(request, StackRequest)
    for state in states:
        assert detector.poll(now) is None
        detector.record(state.rank, [state], request.number, now + delay)
    return detector.poll(now + delay)


def test_a_stall_is_noticed_once_and_ends_the_job_only_at_the_limit():
    detector = detector_of(waiting(0, 1, 1), wait=600)
    assert detector.poll(58) is None
    assert confirm(detector, 59, waiting(0, 1, 60), running(1)).action == "notice"
    assert detector.poll(590) is None
    finding = confirm(detector, 600, waiting(0, 1, 601), running(1))
    assert (finding.action, finding.report.kind, finding.report.culprits) == ("end", "timeout", [1])


def test_the_ranks_own_clock_has_the_last_word():
    assert confirm(detector_of(waiting(0, 1, 1), wait=30), 50, waiting(0, 1, 2), running(1)) is None


def test_a_short_wait_does_not_grow_old():
    assert detector_of(waiting(0, 1, 0.01), wait=30).poll(1000) is None


@pytest.mark.parametrize(("blocked_for", "action"), [(6, "end"), (4, "recheck")])
def test_a_cycle_is_a_deadlock_only_if_every_wait_is_older_than_the_request(blocked_for, action):
    cycle = waiting(0, 1, 9, blocked_for=9), waiting(1, 0, 9, blocked_for=blocked_for)
    finding = confirm(detector_of(*cycle), 1, *cycle, delay=5)
    assert (finding.action, finding.report.kind) == (action, "deadlock")


def test_a_cycle_of_stale_heartbeats_is_nothing():
    cycle = waiting(0, 1, 9, blocked_for=9), waiting(1, 0, 9, blocked_for=9)
    assert confirm(detector_of(*cycle), 1, running(0), cycle[1]) is None


def test_a_victim_that_is_heard_of_first_is_not_blamed():
    victim = running(0, ending=Ending(1, 0, traceback="...", collective_error="peer_left"))
    detector = detector_of(victim)
    assert confirm(detector, 0, victim, running(1)).action == "recheck"
    finding = confirm(detector, 0.5, victim, running(1, exit_code=-9))
    assert (finding.action, finding.report.kind, finding.report.culprits) == ("end", "signal", [1])


@pytest.mark.parametrize(("group", "action"), [("gloo:0", "end"), ("nccl:0", "notice")])
def test_only_gloos_record_can_fail_a_job_that_exits_with_0(group, action):
    calls = [RecordedCall(group, (0, 1), 1, name, name, 1) for name in ("barrier", "broadcast")]
    states = [running(rank, exit_code=0, calls=[call]) for rank, call in enumerate(calls)]
    detector = detector_of(*states)
    assert confirm(detector, 0, *states).action == action
    if action == "notice":
        assert detector.poll(1).report is None


def test_the_awake_clock_leaves_out_a_suspension(monkeypatch):
    readings = iter([100, 100, 100.5, 4000, 4000.25])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(readings))
        clock = AwakeClock()
        times = [clock() for _ in range(4)]
    assert times == [100, 100.5, 101.5, 101.75]
