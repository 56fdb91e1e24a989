"""Times all-reduce on 2 hosts of 2 ranks, at two levels and on flat Gloo, and counts the bytes on the link.

`make bench-cluster` prints the table. The hosts are network namespaces, so it needs root.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support.hosts import LINK, network


def in_rank(path, sizes, rounds):
    import torch
    import torch.distributed as dist

    from oarlock.transport import transport_of

    dist.init_process_group("gloo")
    os.environ["OARLOCK_COLLECTIVES"] = "gloo"
    groups = {transport_of(group): group for group in (dist.group.WORLD, dist.new_group())}

    def sample(group, tensor, calls=5):
        dist.barrier(group)
        sent, start = psutil.net_io_counters(pernic=True)[LINK].bytes_sent, time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
        seconds = time.perf_counter() - start
        dist.barrier(group)
        return seconds / calls, (psutil.net_io_counters(pernic=True)[LINK].bytes_sent - sent) / calls

    rows = []
    for nbytes in sizes:
        samples = {name: [] for name in groups}
        for _ in range(rounds):
            for name, group in groups.items():
                tensor = torch.ones(nbytes // 4)
                samples[name].append(sample(group, tensor))
                assert (tensor == 4**5).all()
        for name, pairs in samples.items():
            seconds, sent = map(statistics.median, zip(*pairs, strict=True))
            rows.append({"bytes": nbytes, "transport": name, "ms": seconds * 1e3, "sent": sent / nbytes})
    if dist.get_rank() == 0:
        Path(path).write_text(json.dumps(rows))
    dist.destroy_process_group()


def measure(sizes, rounds):
    """`sent` is what one host puts on the link in a call, as a multiple of the tensor."""
    with network(2) as hosts, tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        run = [
            sys.executable,
            "-m",
            "oarlock",
            "run",
            "-n",
            2,
            "--nnodes",
            2,
            "--master-addr",
            hosts[0].address,
        ]
        script = ["-m", "support.two_levels", json.dumps([str(results), sizes, rounds])]
        launchers = [
            subprocess.Popen(host.command(*run, "--node-rank", index, *script), cwd=Path(__file__).parents[1])
            for index, host in enumerate(hosts)
        ]
        assert [launcher.wait(170) for launcher in launchers] == [0, 0]
        return json.loads(results.read_text())


if __name__ == "__main__" and sys.argv[1:]:
    in_rank(*json.loads(sys.argv[1]))
elif __name__ == "__main__":
    for row in measure([4, 1 << 20, 16 << 20], rounds=15):
        print("{bytes:>10,} B  {transport:9} {ms:8.2f} ms  {sent:7.2f} tensors on the link".format(**row))
