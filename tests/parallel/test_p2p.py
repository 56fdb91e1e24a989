import pytest
import torch
import torch.distributed as dist

from oarlock.parallel.axes import Axis
from oarlock.parallel.pipeline.p2p import P2P


@pytest.mark.ranks(2)
def test_messages_arrive_in_order_with_their_layout(world):
    torch.manual_seed(0)
    dense = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(2, 3, 4).permute(1, 2, 0),
        torch.randn(300, 1000).bfloat16(),
        torch.tensor(True),
        torch.ones(3, dtype=torch.int16),
    ]
    others = [torch.empty(0, 3), torch.randn(4).expand(3, 4), torch.randn(4, 6)[:, ::2]]
    messages = [("short", dense), ("long" * 2000, others), (None, []), ("short", dense)]
    p2p = P2P(Axis(dist.group.WORLD, world.device))
    for header, tensors in messages:
        if world.rank == 1:
            p2p.send(0, header, tensors)
            continue
        received_header, received = p2p.receive(1)
        assert received_header == header
        torch.testing.assert_close(received, tensors, rtol=0, atol=0, check_stride=tensors is dense)
    p2p.flush()
