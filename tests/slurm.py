"""A real Slurm on lab hosts, with one home for all of them, as on most clusters."""

import contextlib
import os
import textwrap
from pathlib import Path

from lab import wait_until

DRIVER = "/run/nvidia"  # srun hands one LD_LIBRARY_PATH to all nodes.
CGROUPS = "/run/cgroup"
FREEZER = Path("/sys/fs/cgroup/freezer")
CONFIG = """\
ClusterName=lab
SlurmctldHost=controller
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/var/tmp/slurmd
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs=4 RealMemory=1000 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """The lab's controller is the login node. `tracking` is `pgid` or `cgroup`."""

    def __init__(self, lab, nodes, home, tracking):
        self.lab, self.nodes, self.home, self._tracking = lab, nodes, home, tracking
        self.env = {"HOME": home, "LD_LIBRARY_PATH": DRIVER}
        self._freezer = FREEZER / f"gpulaunch-test-{os.urandom(4).hex()}"
        self._daemons = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        if self._freezer.exists():
            for node in self.nodes:
                node.kill_processes()
            for folder, _, _ in os.walk(self._freezer, topdown=False):
                os.rmdir(folder)

    def run(self, *argv, **options):
        """A command on the login node."""
        __tracebackhide__ = True
        return self.lab.controller.run(*argv, env=self.env, cwd=self.home, **options)

    def submit(self, script, *options):
        """Returns the id of the job. `script` is a path, or the lines of one."""
        text = None if isinstance(script, Path) else f"#!/bin/bash\n{textwrap.dedent(script)}"
        words = ["sbatch", "--parsable", "--output=%j.out", *options, *([] if text else [script])]
        return self.run(*words, input=text).stdout.strip()

    def output(self, job):
        with contextlib.suppress(FileNotFoundError):
            return (self.home / f"{job}.out").read_text()
        return ""

    def state(self, job):
        return self.run("squeue", "-h", "--states=all", "-o%T", f"-j{job}").stdout.strip()

    def wait(self, job, state="COMPLETED"):
        """Returns the job's output, once it has ended in that state."""
        __tracebackhide__ = True
        busy = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        wait_until(lambda: self.state(job) not in busy, f"job {job} to end", 180)
        assert self.state(job) == state, self.output(job)
        return self.output(job)

    def wait_for_output(self, job, text):
        __tracebackhide__ = True

        def has_appeared():
            assert self.state(job) in ("PENDING", "RUNNING"), self.output(job)
            return text in self.output(job)

        wait_until(has_appeared, f"job {job} to print {text!r}", 180)

    def leftovers(self):
        """Processes and files of gpulaunch on the nodes."""
        daemons = {daemon.pid for daemon in self._daemons}
        processes = [p for node in self.nodes for p in node.processes() if p.pid not in daemons]
        return processes + [f for node in self.nodes for f in node.path("/tmp").glob("gpulaunch*")]

    def _start(self):
        login, gpus = self.lab.controller, len(self.nodes[0].gpus)
        names = ",".join(node.name for node in self.nodes)
        files = {
            "slurm.conf": CONFIG.format(
                home=self.home, tracking=self._tracking, nodes=names, gpus=gpus
            ),
            "gres.conf": f"Name=gpu File=/run/dev/nvidia[0-{gpus - 1}]\n",
            "cgroup.conf": f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={CGROUPS}\n",
        }
        key = os.urandom(128)
        for host in (login, *self.nodes):
            for folder in ("/etc/slurm", "/run/munge", "/run/slurm", "/run/dev"):
                host.path(folder).mkdir(exist_ok=True)
            for name, text in files.items():
                host.path(f"/etc/slurm/{name}").write_text(text)
            host.path("/run/munge/key").touch(0o600)
            host.path("/run/munge/key").write_bytes(key)
            places = [f"--{kind}-file=/run/munge/{kind}" for kind in ("key", "pid", "seed")]
            self._daemon(host, "munged", "--foreground", "--force", *places)
            wait_until(host.path("/run/munge/munge.socket.2").exists, "munge to listen")
        self._daemon(login, "slurmctld", "-D")
        for node in self.nodes:
            node.path(DRIVER).symlink_to(node.environment["LD_LIBRARY_PATH"])
            for index in range(gpus):
                os.mknod(node.path(f"/run/dev/nvidia{index}"), 0o20666, os.makedev(1, 3))
            self._daemon(node, *self._confinement(node), "slurmd", "-D")

        def are_idle():
            states = self.run("sinfo", "-h", "-N", "-o%T", check=False).stdout.split()
            return states == ["idle"] * len(self.nodes)

        wait_until(are_idle, "Slurm's nodes to register")

    def _confinement(self, node):
        """Each slurmd sees a new freezer cgroup as the only one, and so touches no other."""
        if self._tracking != "cgroup":
            return []
        own = self._freezer / node.name
        own.mkdir(parents=True)
        mount = (
            f'mkdir -p {CGROUPS}/freezer; mount -t cgroup -o freezer - {CGROUPS}/freezer; exec "$@"'
        )
        enter = f'echo $$ > {own}/cgroup.procs; exec "$@"'
        return ["sh", "-ec", enter, "-", "unshare", "--cgroup", "sh", "-ec", mount, "-"]

    def _daemon(self, host, *argv):
        with (self.home / f"daemons-{host.name}.log").open("a") as log:
            self._daemons.append(host.popen(*argv, stdout=log, stderr=log))
