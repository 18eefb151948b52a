"""Against a real Slurm of one node, which listens on loopback only."""

import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cspbench.sweep.slurm import Slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(monkeypatch, wait_for):
    host = socket.gethostname().partition(".")[0]
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))) or os.geteuid():
        pytest.skip("this needs Slurm's daemons, and root")
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm would listen on this host's address, with no authentication")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [x.getsockname()[1] for x in (a, b)]
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        configuration = Path(folder, "slurm.conf")
        configuration.write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
        monkeypatch.setenv("SLURM_CONF", str(configuration))
        monkeypatch.setattr(Slurm, "seconds_between_polls", 0.3)
        daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        try:
            wait_for(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
            yield
        finally:
            slurm("scancel", "--me")
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


def test_a_preempted_job_resumes_and_a_failed_one_is_reported(
    cluster, command, sweep_flags, wait_for
):
    def positions():
        path = Path("learned")
        return [line[0] for line in path.read_text().splitlines()] if path.exists() else []

    def preempt():
        wait_for(lambda: positions().count("1") == 2 and slurm("squeue", "-hr", "-o%t") == "R")
        job = slurm("squeue", "--noheader", "--format=%i")
        slurm("sbatch", "--partition=urgent", "--exclusive", "--wait", "--wrap=rm hold")
        wait_for(lambda: slurm("squeue", "--noheader", "--format=%t") == "PD")
        slurm("scontrol", "update", f"job={job}", "StartTime=now")  # Slurm would wait two minutes.
        return job

    sweep = ["sweep", "--methods=probe.py,probe.py:fail=true", "--orders=0-1", *sweep_flags]
    refused = command(*sweep, "--slurm", "--sbatch=partition=nowhere")
    assert refused.status == 2 and "partition" in refused.err

    Path("hold").touch()
    with ThreadPoolExecutor() as pool:
        preempted = pool.submit(preempt)
        shown = command(*sweep, "--slurm", "--sbatch=time=20")
    assert preempted.result().endswith("_0")
    assert shown.status == 1 and "1 done, 1 failed" in shown.out and "on purpose" in shown.err
    assert sorted(positions()) == ["0", "0", "1", "1", "1"]
