"""The queue's state, and what can be read from it. Only `transitions.apply` changes it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from ...base.text import fold_numbers
from ..messages import JobState, JobStatus
from .dependencies import Dependencies
from .events import GivenUp, Instruction
from .job import Attempt, QueuedJob
from .queue import JobQueue

_LETTERS: dict[JobState, int] = {
    "succeeded": ord("s"),
    "failed": ord("f"),
    "cancelled": ord("c"),
    "lost": ord("l"),
}
_UNFINISHED = ord(" ")
_MOST_NAMED = 5


class QueueState:
    """All jobs of one start of a cluster, and the hosts as far as they concern jobs.

    An unfinished job is in one place: it waits for other jobs, is in the queue, or has an attempt.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, QueuedJob] = {}
        self.dependencies = Dependencies()
        self.queue = JobQueue()
        self.placed: dict[int, QueuedJob] = {}
        """Those of the unfinished that have an attempt."""
        self.impatient: set[int] = set()
        """Those of the unfinished that have a longest wait."""
        self.ended: dict[int, QueuedJob] = {}
        """In the order in which they ended. No event needs them, so the journal archives them."""
        self.outcomes = bytearray()
        """A letter for each job that ever was, from job 1 on: how it has ended, or a space."""
        self.blocked: dict[int, int] = {}
        """By job that was cancelled because another did not succeed, that other."""
        self.last_turn = 0
        self.master = ""
        self.is_leased = False
        self.silence_timeout = 0.0
        self.troubled_at = 0.0
        """When a host last went out of order."""
        self.interrupted: list[int] | None = None
        """Once the master's agent is ending, the jobs that the stop has cancelled."""
        self.now = 0.0
        """The time of the latest event."""
        self.todo: list[Instruction] = []
        """What that event calls for."""

    @property
    def last_number(self) -> int:
        return len(self.outcomes)

    def line_up(self, job: QueuedJob) -> None:
        """Let an unfinished job wait for the jobs that it depends on, or else in the queue."""
        awaited = [each for each in (*job.after, *job.after_any) if each in self.unfinished]
        self.dependencies.add(job.id, awaited)
        if not awaited:
            self.queue.push(job.id, job.need, job.turn)
        if job.spec.max_wait is not None:
            self.impatient.add(job.id)

    def note_outcome(self, job: QueuedJob) -> None:
        self.outcomes.extend([_UNFINISHED] * (job.id - self.last_number))
        self.outcomes[job.id - 1] = _LETTERS.get(job.status["state"], _UNFINISHED)

    def has_failed(self, number: int) -> bool:
        """Whether it has ended in any way but success."""
        return self.outcomes[number - 1] not in (_LETTERS["succeeded"], _UNFINISHED)

    def has_ticket(self, job: int, ticket: str) -> bool:
        attempt = self.placed[job].attempt if job in self.placed else None
        return attempt is not None and attempt.ticket == ticket

    def cut_off_hosts(self, attempt: Attempt) -> list[str]:
        """Those out of reach on which it may still run. With any, the job is `unknown`."""
        return [k for k in attempt.pending_hosts if not self.queue.hosts[k].is_reachable]

    def statuses(self, jobs: Iterable[QueuedJob]) -> list[JobStatus]:
        """As users see them, with what the unfinished ones wait for."""
        jobs = list(jobs)
        reasons = self.queue.reasons(job.id for job in jobs)
        statuses = []
        for job in jobs:
            status = job.status.copy()
            status["waiting_for"] = reasons.get(job.id)
            if job.id in self.dependencies.awaited:
                status["waiting_for"] = _describe_awaited(self.dependencies.awaited[job.id])
            elif job.attempt and job.attempt.phase == "prepare":
                late = [label for label in job.attempt.hosts if label not in job.attempt.ready]
                status["waiting_for"] = f"its start on {', '.join(late[:_MOST_NAMED])}"
            elif job.attempt and self.cut_off_hosts(job.attempt):
                hosts = self.cut_off_hosts(job.attempt)
                verb = "is" if len(hosts) == 1 else "are"
                status["state"] = "unknown"
                status["waiting_for"] = f"{', '.join(hosts[:_MOST_NAMED])}, which {verb} cut off"
            statuses.append(status)
        return statuses

    def counts(self) -> dict[JobState, int]:
        counts = Counter(each["state"] for each in self.statuses(self.placed.values()))
        counts["queued"] += len(self.unfinished) - len(self.placed)
        counts.update({state: self.outcomes.count(letter) for state, letter in _LETTERS.items()})
        return {state: count for state, count in counts.items() if count}

    def in_states(self, numbers: Iterable[int], states: Collection[JobState]) -> list[int]:
        letters = {_LETTERS[each] for each in states if each in _LETTERS}
        statuses = self.statuses(self.unfinished.values())
        unfinished = {each["id"] for each in statuses if each["state"] in states}
        return [n for n in numbers if self.outcomes[n - 1] in letters or n in unfinished]

    def most_recent(self, numbers: Sequence[int], count: int) -> list[int]:
        """Of these, all that have an attempt, the next few that wait, and the last that ended."""
        among = numbers if isinstance(numbers, range) else set(numbers)
        waiting = (n for n in self.unfinished if n not in self.placed and n in among)
        ended = (n for n in reversed(numbers) if n not in self.unfinished)
        chosen = [number for number in self.placed if number in among]
        return sorted([*chosen, *itertools.islice(waiting, count), *itertools.islice(ended, count)])

    def with_blocked(self, numbers: Iterable[int]) -> list[int]:
        """These jobs, and those that were cancelled because of one of them, in order."""
        found = set(numbers)
        for number in sorted(self.blocked):
            if self.blocked[number] in found:
                found.add(number)
        return sorted(found)

    def jobs_that_need(self, labels: list[str]) -> list[int]:
        """The unfinished jobs that are on these hosts, or could never run without them.

        A host that is cut off does not count: removing it is how its jobs are given up.
        """
        leaving = {k for k, host in self.queue.hosts.items() if k in labels and host.is_reachable}
        rest = self.queue.without(leaving)
        needing = []
        for job in self.unfinished.values():
            is_there = job.attempt and leaving.intersection(job.attempt.hosts)
            if is_there or (rest.why_never(job.need) and not self.queue.why_never(job.need)):
                needing.append(job.id)
        return needing

    def stalled(self) -> set[int]:
        """The jobs that only a host which is down can bring to an end, and those behind them."""
        stalled = []
        for job in self.placed.values():
            assert job.attempt
            for label in self.cut_off_hosts(job.attempt):
                is_end_due = job.attempt.ends_in_silence and label not in job.attempt.silent
                if self.queue.hosts[label].is_down and not is_end_due:
                    stalled.append(job.id)
        return self.dependencies.with_dependants(stalled)

    def overdue(self, now: float) -> Iterator[GivenUp]:
        """The queued jobs that have waited too long, so that nobody waits for them for ever."""
        for number in self.impatient:
            job = self.unfinished[number]
            if now - job.queued_at > (job.spec.max_wait or 0) and number in self.queue:
                what = self.queue.reasons([number])[number]
                yield GivenUp([number], "failed", f"it waited {job.spec.max_wait:g} s for {what}")
        since = now - self.silence_timeout
        if self.troubled_at >= since:
            return
        for numbers, why in self.queue.stuck():
            jobs = [number for number in numbers if self.unfinished[number].queued_at < since]
            if jobs:
                yield GivenUp(jobs, "lost", f"it can no longer run: {why}")


def _describe_awaited(numbers: Collection[int]) -> str:
    if len(numbers) == 1:
        return f"job {min(numbers)} to end"
    folded = fold_numbers(numbers)
    if folded.count(",") < _MOST_NAMED:
        return f"jobs {folded} to end"
    return f"job {min(numbers)} and {len(numbers) - 1:,} others to end"
