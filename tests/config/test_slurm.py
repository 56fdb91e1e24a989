import pytest

from oarlock import ConfigError
from oarlock.config.slurm import expand_hosts


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("login", ["login"]),
        ("a,b-1.example", ["a", "b-1.example"]),
        ("gpu[08-10,7],cpu1", ["gpu08", "gpu09", "gpu10", "gpu7", "cpu1"]),
        ("n[9-10]-ib", ["n9-ib", "n10-ib"]),
        ("r[1-2]n[1,3]", ["r1n1", "r1n3", "r2n1", "r2n3"]),
    ],
)
def test_a_host_list_expands_in_order(hosts, names):
    assert expand_hosts(hosts) == names


@pytest.mark.parametrize("hosts", ["", "gpu[1-", "gpu[a-b]", "a,,b"])
def test_a_broken_host_list_is_refused(hosts):
    with pytest.raises(ConfigError, match="is not a Slurm host list"):
        expand_hosts(hosts)
