"""Seeded losses of the master, one a round, under a sweep and a pipeline. Needs root.

    .venv/bin/python tests/chaos_queue.py --rounds 100 --seed 1

The seed fixes each fault and when it comes, which may be in the middle of a `submit`.
"""

import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from chaos_script import Counts, main
from faults import find, start
from job_helpers import jobs
from lab import CHECKOUT, wait_until

HOSTS = ("a", "b", "c")
LATEST_FAULT = 6.0
"""Seconds into a round."""

# Each process notes its start, and holds a lock that another attempt of it would find taken. It
# adds its round's code and its stage to what it has got, and the last stage publishes the result.
STAGE = """
me="$GPULAUNCH_JOB_ID.${{RANK:-0}}"
exec 8>"{folder}/lock-$me"
flock -n 8 || echo "$me" >>"{folder}/overlaps"
echo "$me $GPULAUNCH_JOB_ATTEMPT" >>"{folder}/starts"
sleep 0.4
case $1 in
    sweep) echo "{code} $2" >"{folder}/result-$GPULAUNCH_JOB_ID" ;;
    prep) echo "{code} $SECRET" >prepared ;;
    train) [ "$RANK" = 1 ] || echo "$(cat prepared) {code} trained" >model ;;
    eval) echo "$(cat model) {code} evaluated" >"{folder}/result-$GPULAUNCH_JOB_ID" ;;
esac
"""


@dataclass
class Figures(Counts):
    jobs_lost: int = 0
    """Numbered jobs that are forgotten, or did not succeed even after a `retry`."""
    jobs_harmed: int = 0
    """Attempts that did not succeed, although none of their hosts was hit."""
    jobs_run_twice: int = 0
    """At once, or under one attempt's number, or more often than their retries allow."""
    wrong_files: int = 0


class QueueChaos:
    """`folder` is shared by all hosts, so that their locks and notes meet."""

    def __init__(self, lab, seed, folder):
        self.lab, self.random, self.figures = lab, random.Random(seed), Figures()
        self.folder = folder
        self.project = lab.controller.home / "project"
        self.project.mkdir()
        lab.controller.setenv(PYTHONPATH=CHECKOUT)
        lab.hosts(*HOSTS, gpus=1)

    def run(self, rounds, say=lambda line: None):
        (self.project / "stage.sh").touch()
        start(self.lab, ",".join(HOSTS), "--no-dask", "--sync-dir=.", cwd=self.project)
        for number in range(rounds):
            fault, begun = self.random.choice(FAULTS), time.monotonic()
            self._round(f"round{number}", fault)
            self.figures.faults[fault.__name__] += 1
            say(f"{number + 1:4} {fault.__name__:30} {time.monotonic() - begun:5.1f} s")
        self.lab.gpulaunch("stop")
        self.figures.jobs_run_twice += len(self._lines("overlaps"))
        self.figures.jobs_run_twice += sum(n > 1 for n in Counter(self._lines("starts")).values())
        return self.figures

    def kill_master(self):
        find(self.lab["a"], "agent").kill()
        return {"a"}

    def shut_down_master(self):
        find(self.lab["a"], "agent").send_signal(signal.SIGTERM)
        wait_until(lambda: not find(self.lab["a"], "agent"), "the master's agent to end")
        return self.reboot_master()

    def reboot_master(self):
        self.lab["a"].reboot()
        return {"a"}

    def reboot_all(self):
        for host in HOSTS:
            self.lab[host].reboot()
        return set(HOSTS)

    def _round(self, code, fault):
        (self.project / "stage.sh").write_text(STAGE.format(folder=self.folder, code=code))
        retries, delay = self.random.choice([0, 1]), self.random.uniform(0, LATEST_FAULT)
        numbers = {}
        with ThreadPoolExecutor() as threads:
            hitting = threads.submit(lambda: time.sleep(delay) or fault(self))
            self._submit(numbers, retries, check=False)
        hit = hitting.result()
        self.lab.gpulaunch("resume")
        self._submit(numbers, retries, check=True)
        (self.project / "stage.sh").write_text("exit 9")
        ours = [number for each in numbers.values() for number in each]

        self.lab.gpulaunch("wait", "--all", check=False)
        for job in jobs(self.lab, *ours):
            self.figures.jobs_run_twice += job["attempt"] > retries + 1
            for attempt in (*job["earlier_attempts"], job):
                hosts = {process["host"] for process in attempt["processes"]}
                is_harmed = attempt["state"] in ("failed", "lost") and hosts.isdisjoint(hit)
                self.figures.jobs_harmed += is_harmed
        failed = [job["id"] for job in jobs(self.lab, *ours) if job["state"] in ("failed", "lost")]
        if failed:
            self.lab.gpulaunch("retry", *failed)
            self.lab.gpulaunch("wait", "--all", check=False)
        ended = jobs(self.lab, *ours)
        self.figures.jobs_lost += len(ours) - sum(job["state"] == "succeeded" for job in ended)
        expected = {number: f"{code} {n}" for n, number in enumerate(numbers["sweep"])}
        expected[numbers["eval"][0]] = f"{code} hush {code} trained {code} evaluated"
        for number, text in expected.items():
            self.figures.wrong_files += self._lines(f"result-{number}") != [text]

    def _submit(self, numbers, retries, check):
        """The stages that have no numbers yet. A `submit` that broke off may have queued one."""
        for stage, flags in {
            "prep": ["--gpus=1", "--env=SECRET=hush"],
            "train": ["--per-gpu", "--gpus=2", "--from={prep[0]}"],
            "sweep": ["--gpus=1", "--each=n=0,1,2,3,4,5"],
            "eval": ["--gpus=1", "--from={train[0]}:model"],
        }.items():
            if stage not in numbers:
                flags = [f"--retries={retries}", *(each.format(**numbers) for each in flags)]
                command = ["sh", "stage.sh", stage, "{n}"]
                result = self.lab.gpulaunch(
                    "submit", *flags, "--", *command, cwd=self.project, check=check
                )
                if result.returncode:
                    return
                numbers[stage] = [int(line) for line in result.stdout.splitlines()]

    def _lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []


FAULTS = [
    QueueChaos.kill_master,
    QueueChaos.shut_down_master,
    QueueChaos.reboot_master,
    QueueChaos.reboot_all,
]


if __name__ == "__main__":
    sys.exit(main(QueueChaos, __doc__, 100, ["jobs", "--json"]))
