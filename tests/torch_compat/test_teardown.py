import inspect

from torch.distributed import distributed_c10d


def test_all_groups_can_be_aborted_without_arguments():
    parameters = inspect.signature(distributed_c10d._abort_process_group).parameters
    assert [parameter.default for parameter in parameters.values()] == [None]
