"""A real Slurm from a scratch config. It checks no credentials, so it runs only inside network namespaces."""

import contextlib
import subprocess
import time

CONFIG = """\
ClusterName=test
SlurmctldHost={controller}({address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def slurm(folder, hosts):
    """Runs a node on each of `hosts`; given one host twice, two nodes on its loopback.

    Yields a function that turns a Slurm command, such as srun, into the command line that runs it there.
    """
    addresses = ["127.0.0.1" if len(set(hosts)) == 1 else host.address for host in hosts]
    nodes = "\n".join(
        f"NodeName=node{index} NodeAddr={address} Port={6820 + index} CPUs=4"
        for index, address in enumerate(addresses)
    )
    for name in ("state", *(f"spool-node{index}" for index in range(len(hosts)))):
        (folder / name).mkdir(parents=True)
    config = folder / "slurm.conf"
    config.write_text(
        CONFIG.format(controller=hosts[0].name, address=addresses[0], folder=folder, nodes=nodes)
    )

    def command(*argv, host=hosts[0]):
        return host.command("env", f"SLURM_CONF={config}", *argv)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    daemons = [subprocess.Popen(command("slurmctld", "-D"), **quiet)]
    try:
        for index, host in enumerate(hosts):
            daemons.append(
                subprocess.Popen(command("slurmd", "-D", "-N", f"node{index}", host=host), **quiet)
            )
        deadline = time.monotonic() + 30
        states = command("sinfo", "--Node", "--noheader", "--format=%T")
        while subprocess.run(states, capture_output=True, timeout=60).stdout.split() != [b"idle"] * len(
            hosts
        ):
            logs = "".join(log.read_text() for log in folder.glob("*.log"))
            assert time.monotonic() < deadline, f"Slurm did not come up:\n{logs}"
            time.sleep(0.2)
        yield command
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
