import sys

import pytest
import torch

from oarlock._torch_compat import optim


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, torch.optim.Rprop])
def test_the_update_is_called_with_lists_of_an_entry_a_parameter(kind, monkeypatch):
    for module_name, name in optim._NEED_WHOLE_TENSORS.items():
        module = sys.modules[f"torch.optim.{module_name}"]
        monkeypatch.setattr(module, name, getattr(module, name))  # to be put back
    calls = []
    optim.wrap_updates_that_need_whole_tensors(lambda _: lambda *lists, **_: calls.append(lists))
    parameters = [torch.ones(2, 3, requires_grad=True) for _ in range(2)]
    sum(parameters).sum().backward()
    kind(parameters).step()
    (lists,) = calls
    assert [len(entries) for entries in lists] == [2] * len(lists)
    assert lists[0][1] is parameters[1]
    assert lists[1][1] is parameters[1].grad
