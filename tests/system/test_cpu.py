import pytest

from oarlock.system.cpu import cgroup_cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/path/on/the/host", {"cpu.max": "400000 100000"}, 4),
        ("4:cpu:/a\n3:memory:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "10"}, None),
        ("4:cpu:/a\n3:memory:/a", {"cpu/a/cpu.cfs_quota_us": "20", "cpu/a/cpu.cfs_period_us": "10"}, 2),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, cores):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_cores(tmp_path) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cgroup_cores(tmp_path) is None
