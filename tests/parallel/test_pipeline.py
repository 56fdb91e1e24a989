import pytest
import torch
from support import real_models
from support.odd_models import Net, points, squared_error
from support.parity import layout
from torch import nn

import oarlock
from oarlock.parallel.state import state_of


@pytest.mark.ranks(4, config=layout(pp=4, microbatches=2))
def test_a_stage_borrows_only_what_it_needs(world):
    torch.manual_seed(0)
    model = oarlock.parallelize(real_models.llama())
    model.forward_backward(real_models.own_loss, real_models.text(4, 0))
    (route,) = model._engine._routes.values()
    assert {slot.name: stages for slot, stages in route.borrowers.items()} == {
        "model.embed_tokens.weight": [3]
    }
    assert {name.split(".")[2] for name, _ in model.named_parameters() if "layers" in name} == {
        str(world.rank)
    }
    assert state_of(model).module.state_dict()[f"model.layers.{3 - world.rank}.mlp.up_proj.weight"].is_meta


def norm_with_dropout(world):
    def body(net, x):
        for block in net.blocks:
            x = nn.functional.dropout(block(x), 0.3) + nn.functional.dropout(x, 0.3)
        return x

    torch.manual_seed(0)
    net = Net(body)
    for block in net.blocks:
        block.norm = nn.Dropout(0.3)
    model = oarlock.parallelize(net)
    return model.forward_backward(squared_error, points(8, 0)).item(), model.clip_grad_norm(1).item()


def test_dropout_does_not_depend_on_where_the_stages_are_cut():
    two = layout(pp=2, microbatches=2, activation_checkpointing=True)
    expected = oarlock.spawn(norm_with_dropout, 2, config=two, timeout=120)[0]
    four = layout(pp=4, microbatches=2)
    assert oarlock.spawn(norm_with_dropout, 4, config=four, timeout=120)[0] == pytest.approx(expected)


@pytest.mark.ranks(2, config=layout(pp=2))
def test_a_loss_that_stages_cannot_repeat_is_refused(world):
    generator = torch.Generator().manual_seed(0)
    model = oarlock.parallelize(Net())
    with pytest.raises(oarlock.ConfigError, match="random generators of its own"):
        model.forward_backward(
            lambda net, x: net(torch.randn(x.shape, generator=generator)).sum(), torch.ones(2, 4)
        )
