"""Lazy tensors give the values and gradients of plain ones, and fetch only what is used."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import ConfigError
from oarlock.parallel import lazy

OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a.clone(),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(2),
    lambda a, b: (a[1].sub_(b[:, 0].clone()), a)[1],
    lambda a, b: (a.__setitem__((slice(None), 2), b.sum(0)), a)[1],
    lambda a, b: a.clone().unsqueeze_(0).squeeze_(0),
    lambda a, b: torch.cat(a.chunk(2)[::-1]) + torch.ones_like(b),
    lambda a, b: a.clone() @ b.clone(),
    lambda a, b: a + b[b > 0].sum(),
    lambda a, b: a + b.max(1).indices,
]


class Pass:
    defers, inside = True, None

    def __init__(self):
        self.required = set()

    def require(self, sources, *, expired):
        assert not expired
        self.required |= sources


def remote(name, value):
    return lazy.remote(value, value.device, name, lambda: value, is_parameter=False)


def run(program, leaves):
    tensors = [leaf.clone() for leaf in leaves]
    for operation, first, second in program:
        tensors.append(OPERATIONS[operation](tensors[first % len(tensors)], tensors[second % len(tensors)]))
    return tensors


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(0, 9), st.integers(0, 9)), max_size=7)
)
def test_any_program_with_views_and_writes(program):
    values = torch.randn(3, 3, 3, generator=torch.Generator().manual_seed(0))
    plain = [value.clone().requires_grad_() for value in values]
    expected = torch.stack(run(program, plain))
    try:
        expected.square().sum().backward()
    except RuntimeError:  # The program overwrites what autograd has saved.
        plain = []
    with lazy.running(current := Pass()):
        leaves = [remote(0, values[0].clone()), remote(1, values[1].clone()), values[2].clone()]
        tensors = run(program, [leaf.requires_grad_() for leaf in leaves])
        current.defers = False
        torch.testing.assert_close(found := torch.stack(tensors), expected)
        if plain:
            found.square().sum().backward()
            torch.testing.assert_close([leaf.grad for leaf in leaves], [leaf.grad for leaf in plain])


def test_only_what_is_used_is_fetched_and_nothing_outside_a_pass():
    with lazy.running(current := Pass()):
        used, unused = remote("used", torch.ones(2)) * 2, remote("unused", torch.ones(2)).exp().add_(1)
        shaped = torch.ones(2).type_as(unused) + unused.new_ones(unused.shape)
        assert not current.required
        assert (used * shaped).sum().item() == 8 and current.required == {"used"}
    for use in (torch.Tensor.argmax, lambda tensor: tensor.tolist(), lambda tensor: tensor > 0):
        with pytest.raises(ConfigError, match="computed on another pipeline stage"):
            use(unused)
