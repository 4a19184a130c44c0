"""Seeded faults, one a round, under jobs and a computation whose answer is known. Needs root.

    .venv/bin/python tests/chaos.py --rounds 200 --seed 1

The seed fixes the faults, their victims and the data; the timing is the machine's.
"""

import contextlib
import hashlib
import json
import random
import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass

from chaos_mounts import FAULTS, MountFaults
from chaos_script import Counts, main
from faults import STRAYS, Session, commands, find, is_alive, own_files, start, status_when
from job_helpers import jobs, submit
from lab import CHECKOUT, wait_until

HOSTS = ("a", "b", "c")
GPUS = 2
WORKERS = {f"{host}-gpu{index}" for host in HOSTS for index in range(GPUS)}
WIDTH, DEPTH = 24, 8
TROUBLE = "/tmp/trouble"
SETTINGS = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "10s"}

# Every step needs two blocks of the layer before, so data keeps crossing between hosts. The last
# layers are submitted only after the fault, which therefore always meets unfinished work.
COMPUTATION = """
import hashlib

def step(left, right):
    time.sleep(0.01)
    return hashlib.shake_128(left + right).digest(2**14)

def advance(layer, count):
    for _ in range(count):
        layer = client.map(step, layer, layer[1:] + layer[:1])
    return layer

def begin(seeds, count):
    first = client.map(str.encode, seeds)
    wait(first, 60)
    return advance(first, count)

def finish(layer, count):
    last = advance(layer, count)
    digest = client.submit(lambda parts: hashlib.sha256(b"".join(parts)).hexdigest(), last)
    return digest.result(100)
"""

# A job holds one lock for its number and one for its GPU, and leaves a process that holds both
# after it has ended. It waits for its round's gate, so the fault meets running and queued jobs.
JOB = """
exec 8>"$0/job-$1-$GPULAUNCH_JOB_ID" 9>"$0/gpu-$(hostname)-$CUDA_VISIBLE_DEVICES"
flock -n 8 && flock -n 9 || echo "$1 $GPULAUNCH_JOB_ID" >>"$0/overlaps"
setsid sleep 86397 &
until [ -e "$0/gate-$1" ]; do sleep 0.1; done
echo "$1 $GPULAUNCH_JOB_ID $2" >>"$0/done"
"""
JOBS_A_ROUND = len(WORKERS) + 2


def expected(seeds):
    layer = [seed.encode() for seed in seeds]
    for _ in range(DEPTH):
        pairs = zip(layer, layer[1:] + layer[:1], strict=True)
        layer = [hashlib.shake_128(left + right).digest(2**14) for left, right in pairs]
    return hashlib.sha256(b"".join(layer)).hexdigest()


@dataclass
class Figures(Counts):
    wrong_results: int = 0
    processes_left: int = 0
    files_left: int = 0
    bystanders_harmed: int = 0
    jobs_harmed: int = 0
    """Jobs that did not succeed in the end, or failed on the way except with their host."""
    jobs_lost_silently: int = 0
    jobs_run_twice: int = 0
    """At once, or on a GPU that another job held, or again after they had succeeded."""
    jobs_left_running: int = 0


class Bystanders:
    """Lookalikes on `a` and `b`, which never reboot; on `b` also a cluster and a `dask worker`.

    That cluster has one host, or the partitions would harm it.
    """

    def __init__(self, lab):
        self._lab = lab
        start(lab, "b", "--name=other", "--arch=cpu", "--nworkers=1", "--protocol=tcp")
        address = lab.status("--name=other")["scheduler"]["address"]
        log = (lab.directory / "bystander.log").open("w")
        with log:
            by_hand = (sys.executable, "-m", "dask", "worker", address, "--no-nanny", "--name=hand")
            lab["b"].popen(*by_hand, "--nthreads=1", stdout=log, stderr=log)
        for host in "ab":
            lab[host].popen("bash", "-c", "exec -a 'gpulaunch agent default' sleep 99999")
        lab.client("client.wait_for_workers(2, 100)", name="other")
        wait_until(lambda: not self._logins(), "the logins to end")
        self.processes = {process for host in "ab" for process in lab[host].processes()}
        self.files = {name for host in "ab" for name in own_files(lab[host])}

    def count_harmed(self):
        harmed = {process for process in self.processes if not is_alive(process)}
        self.processes -= harmed
        return len(harmed)

    def leave(self):
        """Returns how many of the other cluster's workers can no longer compute."""
        answering = self._lab.client("len(client.run(lambda: 1))", name="other")
        self._lab.gpulaunch("stop", "--name=other", "--grace=0")
        for host in "ab":
            self._lab[host].kill_processes()
        return 2 - answering

    def _logins(self):
        return [p for host in "ab" for p, argv in commands(self._lab[host]).items() if "-c" in argv]


class Jobs:
    """One sweep a round. `folder` is shared by all hosts, so their locks meet."""

    def __init__(self, lab, folder, figures):
        self._lab, self._folder, self._figures = lab, folder, figures
        self._sweep, self.numbers = 0, []

    def begin(self):
        self._sweep += 1
        each = f"--each=n={','.join(map(str, range(JOBS_A_ROUND)))}"
        command = ["sh", "-c", JOB, self._folder, self._sweep, "{n}"]
        self.numbers = submit(self._lab, "--gpus=1", "--retries=1", each, "--", *command)

    def finish(self, may_be_cancelled=False):
        """Let them end, and compare what they did with what gpulaunch says of them."""
        if not self.numbers:
            return
        (self._folder / f"gate-{self._sweep}").touch()
        self._lab.gpulaunch("wait", *self.numbers, check=False)
        done = Counter(int(number) for number, _ in self._lines("done"))
        for job in jobs(self._lab, *self.numbers):
            has_succeeded = job["state"] == "succeeded"
            is_excused = may_be_cancelled and job["state"] == "cancelled"
            self._figures.jobs_harmed += not (has_succeeded or is_excused)
            self._figures.jobs_lost_silently += has_succeeded and not done[job["id"]]
            self._figures.jobs_run_twice += done[job["id"]] > 1
            earlier = [each["state"] for each in job["earlier_attempts"]]
            self._figures.jobs_harmed += earlier not in ([], ["lost"])
        self._figures.jobs_run_twice += len(self._lines("overlaps"))
        everything = [argv for host in self._lab.computers() for argv in commands(host).values()]
        self._figures.jobs_left_running += sum(argv[-1:] == ["86397"] for argv in everything)
        self.numbers = []

    def _lines(self, name):
        """The words of this sweep's lines."""
        path = self._folder / name
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [rest for sweep, *rest in lines if sweep == str(self._sweep)]


class Chaos:
    def __init__(self, lab, seed, shared_folder):
        self.lab, self.random, self.figures = lab, random.Random(seed), Figures()
        lab.controller.setenv(PYTHONPATH=CHECKOUT)
        self.hosts = lab.hosts(*HOSTS, gpus=GPUS)
        self.bystanders = Bystanders(lab)
        self.jobs = Jobs(lab, shared_folder, self.figures)
        self.session = None
        self._seeds = []

    def run(self, rounds, say=lambda line: None):
        self._start()
        deck = []
        for number in range(rounds):
            deck = deck or self.random.sample(DECK, len(DECK))
            fault, begun = deck.pop(), time.monotonic()
            self._seeds = [f"{self.random.random()}" for _ in range(WIDTH)]
            self._begin_computing()
            self.jobs.begin()
            fault(self)
            self.jobs.finish()
            answer = self.session(f"finish(layer, {DEPTH // 2})")
            self.session("del layer")
            self._await_health()
            self.figures.faults[fault.__name__] += 1
            self.figures.wrong_results += answer != expected(self._seeds)
            self.figures.bystanders_harmed += self.bystanders.count_harmed()
            say(f"{number + 1:4} {fault.__name__:30} {time.monotonic() - begun:5.1f} s")
        self._stop()
        self.figures.bystanders_harmed += self.bystanders.count_harmed() + self.bystanders.leave()
        return self.figures

    # Faults that the cluster mends by itself

    def crash_worker(self):
        name, pid = self._any_worker()
        self._process(name, pid).send_signal(self.random.choice([signal.SIGSEGV, signal.SIGKILL]))
        self.session.await_replacement(name, pid)

    def crash_all_of_a_host(self):
        host = self.random.choice(HOSTS)
        victims = {name: pid for name, pid in self.session.workers().items() if name[0] == host}
        find(self.lab[host], "fork-server").kill()
        for name, pid in victims.items():
            self._process(name, pid).kill()
        for name, pid in victims.items():
            self.session.await_replacement(name, pid)

    def deadly_tasks(self):
        """More deaths in a row than there are workers. Dask blames whatever shares their queue."""
        self.session("wait(layer, 100); client.replicate(layer)")
        self.session("wait(client.map(lambda n: os._exit(1), range(8), pure=False), 100); None")

    def passing_trouble(self):
        """A host's workers cannot even start for a while."""
        host = self.random.choice(self.hosts)
        host.path(TROUBLE).touch()
        for name, pid in self.session.workers().items():
            if name[0] == host.name:
                self._process(name, pid).kill()

        def keeps_failing(status):
            return any("times in a row" in (w["reason"] or "") for w in status["workers"])

        status_when(self.lab, keeps_failing, "failed starts")
        host.path(TROUBLE).unlink()

    def hang_worker(self):
        name, pid = self._any_worker()
        self._process(name, pid).suspend()
        self.session.await_replacement(name, pid)

    def pause_agent(self):
        agent = find(self.random.choice(self.hosts), "agent")
        agent.suspend()
        assert self.lab.status()["state"] == "degraded"
        agent.resume()

    def partition(self):
        with self.lab.partition(self.random.choice("bc"), self.random.choice([None, "a"])):
            status_when(self.lab, "degraded", "status to see the partition")

    def clean_tmp(self):
        host = self.random.choice(self.hosts)
        directory = find(host, "agent").cmdline()[-4]
        shutil.rmtree(host.path(directory), ignore_errors=True)

    def leave_strays(self):
        self.session(f"on({self._any_worker()[0]!r}, leave_strays)")

    def harm_mounts(self):
        MountFaults(self.lab, self.random, self.figures).meet(self.random.choice(FAULTS))

    # Faults and changes that take a command

    def restart_worker(self):
        self.lab.gpulaunch("restart", "--worker", self._any_worker()[0])

    def second_start(self):
        refused = start(self.lab, ",".join(HOSTS), check=False)
        assert f"is running job {self.jobs.numbers[0]} " in refused.stderr, refused.stderr

    def stop_from_a_stale_record(self):
        """Another controller's record names an earlier run of this name on these hosts."""
        state = self.lab.controller.home / "stale"
        shutil.rmtree(state, ignore_errors=True)
        shutil.copytree(self.lab.controller.home / ".local/state/gpulaunch", state / "gpulaunch")
        path = state / "gpulaunch/clusters/default/record.json"
        path.write_text(path.read_text().replace(json.loads(path.read_text())["run"], "earlier"))
        assert "was left alone" in self.lab.gpulaunch("stop", env={"XDG_STATE_HOME": state}).stderr

    def restart_all(self):
        self.lab.gpulaunch("restart")

    def remove_and_add(self):
        host = self.random.choice("bc")
        assert "would end job" in self.lab.gpulaunch("remove", host, check=False).stderr
        self.jobs.finish()
        self.lab.gpulaunch("remove", host)
        self._count_left(self.lab[host])
        self.lab.gpulaunch("add", host)

    def reboot(self):
        self.lab["c"].reboot()
        self.lab.gpulaunch("add", "c")

    def kill_agent(self):
        host = self.lab[self.random.choice("bc")]
        find(host, "agent").kill()
        self._count_left(host, files=False)
        self.lab.gpulaunch("add", host.name)

    # Faults that lose the computation, which is then begun again

    def kill_scheduler(self):
        old = self.lab.status()["scheduler"]["pid"]
        self.lab["a"].process(old).kill()
        wait_until(lambda: self.session("layer[0].cancelled()"), "the client to notice")

        def is_back(status):
            return status["state"] == "running" and status["scheduler"]["pid"] != old

        status_when(self.lab, is_back, "a new scheduler")
        self._begin_computing()

    def kill_master(self):
        find(self.lab["a"], "agent").kill()
        status_when(self.lab, "failed", "status to see the master's end")
        self.session.__exit__()
        self.lab.gpulaunch("resume")
        self._connect()
        self._begin_computing()

    def stop_and_interrupt_a_start(self):
        self._stop()
        starting = self.lab.spawn("start", "--hosts", ",".join(HOSTS), env=SETTINGS)
        host, role = self.random.choice(self.hosts), self.random.choice(["agent", "fork-server"])
        wait_until(lambda: find(host, role), f"the {role} to appear")
        starting.send_signal(self.random.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
        starting.communicate(timeout=120)
        if starting.returncode == 0:
            self._stop()
        self._count_left(*self.hosts)
        self._start_again()

    # The stage

    def _start(self):
        preload = self.lab.controller.home / "picky.py"
        preload.write_text(f"import os\nassert not os.path.exists({TROUBLE!r})\n")
        start(self.lab, ",".join(HOSTS), "--preload", preload, env=SETTINGS)
        self._connect()

    def _connect(self):
        self.session = Session(self.lab)
        self.session(COMPUTATION + STRAYS)

    def _start_again(self):
        self.session.__exit__()
        self._start()
        self._begin_computing()

    def _stop(self):
        self.session.__exit__()
        self.lab.gpulaunch("stop", "--grace=0")
        self.jobs.finish(may_be_cancelled=True)
        self._count_left(*self.hosts)

    def _begin_computing(self):
        self.session(f"layer = begin({self._seeds}, {DEPTH // 2})")

    def _any_worker(self):
        name = self.random.choice(sorted(WORKERS))
        return name, wait_until(lambda: self.session.workers().get(name), f"{name} to be there")

    def _process(self, name, pid):
        return self.lab[name[0]].process(pid)

    def _await_health(self):
        """Every worker is registered, under its number, and alone on its own GPU."""

        def is_whole(status):
            contexts = {host.name: host.gpu_contexts() for host in self.hosts}
            return (
                status["state"] == "running"
                and [(w["id"], w["name"]) for w in status["workers"]]
                == list(enumerate(sorted(WORKERS)))
                and {w["name"]: w["pid"] for w in status["workers"]} == self.session.workers()
                and all(
                    contexts[w["host"]].get(int(w["device"])) == [w["pid"]]
                    for w in status["workers"]
                )
            )

        wait_until(lambda: self.session.workers().keys() == WORKERS, "all workers", 120)
        status_when(self.lab, is_whole, "the cluster to be whole", timeout=120)
        for host in self.hosts:
            wait_until(lambda host=host: find(host, "fork-server"), "a fork server")

    def _count_left(self, *hosts, files=True):
        def left():
            return {p for host in hosts for p in host.processes()} - self.bystanders.processes

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not left(), "processes to end")
        for process in left():
            print(f"left behind: {process.cmdline()}", file=sys.stderr)
            self.figures.processes_left += 1
            process.kill()
        if files:
            names = {name for host in hosts for name in own_files(host)}
            self.figures.files_left += len(names - self.bystanders.files)


DECK = [
    *[Chaos.crash_worker] * 4,
    *[Chaos.harm_mounts] * 2,
    *[Chaos.leave_strays, Chaos.partition, Chaos.restart_worker] * 2,
    *[Chaos.crash_all_of_a_host, Chaos.hang_worker, Chaos.pause_agent, Chaos.clean_tmp],
    *[Chaos.restart_all, Chaos.remove_and_add, Chaos.reboot, Chaos.kill_agent],
    *[Chaos.deadly_tasks, Chaos.passing_trouble],
    *[Chaos.second_start, Chaos.stop_from_a_stale_record],
    *[Chaos.kill_scheduler, Chaos.kill_master, Chaos.stop_and_interrupt_a_start],
]
"""Shuffled, and dealt to its end before it is shuffled again."""


if __name__ == "__main__":
    sys.exit(main(Chaos, __doc__, 200, ["logs", "-n", "150"]))
