import platform
import resource

import pytest
import torch

import oarlock


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
@pytest.mark.ranks(1)
def test_what_a_step_frees_is_kept_for_the_next(world):
    def page_faults_of_a_step():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        activations = [torch.ones(1 << 20) for _ in range(32)]
        del activations
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    oarlock.parallelize(torch.nn.Linear(1, 1))
    first, *later = [page_faults_of_a_step() for _ in range(4)]
    assert min(later) < first / 10
