import torch

from oarlock._torch_compat.dynamo import uncompiled


def test_the_module_is_found_behind_the_wrapper():
    module = torch.nn.Linear(1, 1)
    assert uncompiled(torch.compile(module, backend="eager")) is module
    assert uncompiled(module) is module
