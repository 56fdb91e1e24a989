import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.collectives import group_on_hosts

from oarlock import CollectiveError

LARGER_THAN_A_LANE = 1_500_000


@pytest.mark.ranks(2)
def test_tags_match_in_any_order(world):
    counts = [0, 1, 20_000, LARGER_THAN_A_LANE, 3, LARGER_THAN_A_LANE]
    messages = [torch.arange(count) + tag for tag, count in enumerate(counts)]
    for seed in range(6):
        if world.rank == 0:
            for work in [dist.isend(message, 1, tag=tag) for tag, message in enumerate(messages)]:
                work.wait()
        else:
            for tag in random.Random(seed).sample(range(len(counts)), len(counts)):
                got = torch.empty_like(messages[tag])
                dist.recv(got, 0, tag=tag)
                assert torch.equal(got, messages[tag])
        dist.barrier()


@pytest.mark.ranks(2)
def test_one_tag_keeps_its_order(world):
    numbers = [torch.tensor(number if world.rank == 0 else -1) for number in range(200)]
    start = dist.isend if world.rank == 0 else dist.irecv
    for work in reversed([start(number, 1 - world.rank) for number in numbers]):
        work.wait()
    assert [number.item() for number in numbers] == list(range(200))


@pytest.mark.ranks(4)
def test_any_source_goes_on_after_a_sender_has_left(world):
    if world.rank:
        time.sleep(0.2 * (world.rank == 3))
        dist.send(torch.full((70_000,), world.rank), 0)
        return
    senders = []
    for _ in range(3):
        got = torch.zeros(70_000, dtype=torch.int64)
        senders.append(dist.recv(got))
        assert (got == senders[-1]).all()
    assert sorted(senders) == [1, 2, 3]
    with pytest.raises(CollectiveError, match="from any rank"):
        dist.recv(got)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_a_batch_around_a_ring(world, hosts):
    group = group_on_hosts(hosts)
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
    ours, got = torch.full((LARGER_THAN_A_LANE,), world.rank + 0.0), torch.empty(LARGER_THAN_A_LANE)
    batch = [dist.P2POp(dist.isend, ours, after, group), dist.P2POp(dist.irecv, got, before, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert (got == before).all()


@pytest.mark.ranks(2)
def test_a_send_moves_while_its_caller_blocks_in_another_group(world):
    other, tensor = dist.new_group(), torch.full((4 * LARGER_THAN_A_LANE,), world.rank + 0.0)
    if world.rank == 0:
        work = dist.isend(tensor, 1)
        assert not work.is_completed()
        dist.barrier(other)
        dist.barrier(other)
        assert work.is_completed()
    else:
        dist.barrier(other)
        dist.recv(tensor, 0)
        dist.barrier(other)
    assert not tensor.any()


@pytest.mark.ranks(2)
def test_strided_tensors_and_futures(world):
    table = torch.arange(6).view(3, 2) * (world.rank == 0)
    if world.rank == 0:
        time.sleep(0.05)
        dist.send(table[:, 1], 1)
    else:
        dist.irecv(table[:, 0], 0).get_future().wait()
        assert table.tolist() == [[1, 0], [3, 0], [5, 0]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "sent", [torch.ones(LARGER_THAN_A_LANE), torch.ones(3), torch.ones(4, dtype=torch.int32)]
)
def test_a_receive_refuses_another_count_or_dtype(world, sent):
    if world.rank == 0:
        dist.send(sent, 1)
        dist.send(torch.ones(4), 1)
        return
    got = torch.zeros(4)
    with pytest.raises(
        CollectiveError, match=rf"rank 0: send\({len(sent)} x .*\n.*rank 1: recv\(4 x float32"
    ):
        dist.recv(got, 0)
    assert not got.any()
    dist.recv(got, 0)
    assert got.all()


@pytest.mark.ranks(2)
def test_an_interrupted_receive_takes_no_message(world):
    first, second = torch.zeros(1), torch.zeros(1)
    if world.rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            dist.recv(first, 0)
    dist.barrier()
    if world.rank == 0:
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(second, 0)
        assert (first.item(), second.item()) == (0, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_tensors_that_are_not_contiguous_pair_up_in_row_major_order(world, hosts):
    group, table = group_on_hosts(hosts), torch.arange(6.0).view(2, 3)
    if world.rank == 0:
        for tensor in (table.t(), table[:, 1], torch.tensor([1 + 2j]).conj().imag, table[0, :1].expand(2)):
            dist.send(tensor, 1, group)
        return
    got = torch.full((4, 6), -1.0)
    dist.recv(got[:3, :2], 0, group)
    assert dist.recv(got[:2, 2], group=group) == 0
    dist.irecv(got[0, 3:4], 0, group).wait()
    dist.batch_isend_irecv([dist.P2POp(dist.irecv, got[2:, 5], 0, group)])[0].wait()
    assert got.tolist() == [
        [0, 3, 1, -2, -1, -1],
        [1, 4, 4, -1, -1, -1],
        [2, 5, -1, -1, -1, 0],
        [*[-1] * 5, 0],
    ]
