"""The coordinator alone, given events in the orders that real nodes produce only by chance."""

from collections import defaultdict

from oarlock.config import ParallelConfig
from oarlock.launch.cluster.coordinator import Coordinator
from oarlock.launch.cluster.protocol import Beat, Join, Leave, Letter, Over, Ready, Refusal, Start
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.loop import Loop


class Meeting:
    def __init__(self, least, most, *, is_static, restarts):
        self.sent = defaultdict(list)
        rendezvous = Rendezvous("127.0.0.1", 1, least, most, 0 if is_static else None)
        self.coordinator = Coordinator(
            Loop(), rendezvous, ParallelConfig(), restarts, self._send, lambda: (None, 1)
        )
        for node_rank, name in enumerate("abc"[:most]):
            self.join(name, node_rank if is_static else None)

    def _send(self, name, message):
        self.sent[name].append(message)

    def join(self, name, node_rank):
        self.say(name, Join(name, 1, node_rank, "127.0.0.1", None, {}, 60, None))

    def say(self, name, message):
        self.coordinator.hear(Letter(name, message))

    def let_all_but_the_first_fall_silent(self):
        for _ in range(9):
            self.say("a", Beat())
            self.coordinator._tick()

    def told(self, name, kind):
        return [message for message in self.sent[name] if isinstance(message, kind)]


def test_a_replacement_may_come_before_the_dead_node_is_missed():
    meeting = Meeting(2, 2, is_static=True, restarts=1)
    meeting.join("replacement", 1)
    meeting.let_all_but_the_first_fall_silent()
    meeting.say("a", Ready())
    assert not meeting.told("replacement", Refusal)
    assert meeting.told("replacement", Start)[0].placement.first_rank == 1


def test_two_losses_at_once_end_a_job_that_may_not_restart():
    meeting = Meeting(2, 3, is_static=False, restarts=0)
    for name in "bc":
        meeting.say(name, Leave("was killed"))
    shrinking, ending = meeting.told("a", Over)
    assert (shrinking.report.culprits, shrinking.sequel) == ([1], "restart with 2 nodes")
    assert (ending.report.culprits, ending.sequel) == ([2], "")


def test_a_coordinator_that_was_frozen_blames_itself_for_the_silence_that_follows():
    meeting = Meeting(2, 2, is_static=True, restarts=0)
    meeting.coordinator._ticked_at -= 60
    meeting.let_all_but_the_first_fall_silent()
    (over,) = meeting.told("a", Over)
    assert over.report.culprits == [0]
    assert "was frozen" in over.report.message
