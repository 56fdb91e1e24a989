"""What each layout stores and sends."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.odd_models import Net, points, squared_error
from support.parity import layout
from torch import nn

import oarlock
from oarlock.parallel.slots import local


def held_share(world):
    before = world.memory().reserved_bytes
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    whole = sum(parameter.nbytes for parameter in net.parameters())
    model = oarlock.parallelize(net)
    resident = (world.memory().reserved_bytes - before) / whole
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.forward_backward(lambda net, x: net(x).mean(), torch.ones(2, 1024))
    optimizer.step()
    tensors = [*model.parameters(), *(each.grad for each in net.parameters() if each.grad is not None)]
    tensors += [state["momentum_buffer"] for state in optimizer.state.values()]
    storages = {local(tensor).untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages) / (3 * whole), resident


@pytest.mark.parametrize("config", [layout(fsdp=True), layout(pp=4)], ids=["fsdp", "pipeline"])
def test_a_rank_of_four_holds_a_quarter_and_returns_the_rest(config):
    for held, resident in oarlock.spawn(held_share, 4, config=config, timeout=120):
        assert held == pytest.approx(0.25, abs=0.001)
        assert resident < 0.75


def elements_reduced(world):
    model = oarlock.parallelize(net := Net())
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        model.forward_backward(squared_error, points(8, 0))
    sizes = [
        call.args[0].numel() for call in all_reduce.call_args_list if call.args[0].dtype == torch.float32
    ]
    return sizes, sum(parameter.numel() for parameter in net.parameters())


@pytest.mark.parametrize("collectives", ["auto", "gloo"])
def test_gradients_are_reduced_once_a_step_in_a_bucket(collectives, monkeypatch):
    monkeypatch.setenv("OARLOCK_COLLECTIVES", collectives)
    for sizes, parameters in oarlock.spawn(elements_reduced, 2, config=layout(microbatches=4), timeout=120):
        assert sizes == [parameters, 3]  # The second holds the loss.
