"""One job as the queue keeps it, and how an attempt of it is judged. It does no I/O."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from ..messages import (
    TIMED_OUT,
    AttemptLaunch,
    AttemptPhase,
    AttemptReport,
    JobAttempt,
    JobCause,
    JobProcess,
    JobSource,
    JobState,
    JobStatus,
    ProcessExit,
    unrun_exit,
)
from ..spec import JobSpec
from .cause import RankExit, find_cause
from .queue import Need, ProcessPlace, QueueHost


@dataclass
class Attempt:
    """A job's attempt, from when it gets its places until it is over on all of them."""

    ticket: str
    """What names it between hosts. Its number does not: a refused attempt's is used again."""
    places: list[ProcessPlace]
    ends_in_silence: bool
    """Whether a host that loses the master ends it after --silence-timeout, so that it can be
    tried again elsewhere. Otherwise it runs on, and only its host can say that it is over."""
    phase: AttemptPhase = "prepare"
    ready: list[str] = field(default_factory=list)
    """The hosts that have prepared."""
    offer: dict[str, Any] | None = None
    exits: dict[int, RankExit] = field(default_factory=dict)
    timers: list[str] = field(default_factory=list)
    """The limits that have been set, and `stacks` once those are being saved."""
    expired: list[str] = field(default_factory=list)
    """Those of them that have run out."""
    grace: float | None = None
    """That of a `cancel`, in place of the job's own."""
    silent: list[str] = field(default_factory=list)
    """The hosts that have been out of reach for so long that they must have ended it."""
    released: list[str] = field(default_factory=list)
    """The hosts whose slots were freed early, while it waited for one that is cut off."""
    is_free: bool = False
    """Whether an outage has ended it, so that it uses up no retry."""

    @property
    def hosts(self) -> list[str]:
        """Those of its processes, in the order of their ranks."""
        return list(dict.fromkeys(place.host for place in self.places))

    @property
    def directory_host(self) -> str | None:
        return self.offer.get("directory_host") if self.offer else None

    @property
    def pending_hosts(self) -> list[str]:
        """Those with a process that is not known to have ended."""
        pending = (place.host for rank, place in enumerate(self.places) if rank not in self.exits)
        return list(dict.fromkeys(pending))

    @property
    def held_places(self) -> list[ProcessPlace]:
        return [place for place in self.places if place.host not in self.released]

    @property
    def failures(self) -> list[RankExit]:
        return [each for each in self.exits.values() if each.has_failed]


@dataclass
class QueuedJob:
    """queued ──▶ running ──▶ succeeded, failed, cancelled or lost; a retry queues it again.

    It counts as queued until all hosts of its attempt have prepared.
    """

    spec: JobSpec
    status: JobStatus
    retries_left: int
    turn: int
    """Its place in the queue, which it keeps through refusals and automatic retries."""
    queued_at: float
    attempt: Attempt | None = None
    cancelled_for: str | None = None
    first_of_submit: int = 0
    """The first of the jobs that were submitted with it."""
    after: list[int] = field(default_factory=list)
    """The jobs that must succeed first."""
    after_any: list[int] = field(default_factory=list)
    """The jobs that must end first."""
    sources: list[JobSource] = field(default_factory=list)
    """The jobs with whose files it begins."""
    inherited: JobAttempt | None = None
    """If it is the retry of an earlier start's job, the last attempt of that one."""

    @classmethod
    def new(cls, number: int, spec: JobSpec, turn: int, now: float) -> QueuedJob:
        status = JobStatus(
            **_new_attempt(1),
            id=number,
            start=0,
            run="",
            retry_of=None,
            name=spec.name,
            command=spec.command,
            env=sorted(spec.env),
            code=spec.code,
            git_commit=spec.git_commit,
            values=spec.values,
            grace=spec.grace,
            submitted=now,
            is_attached=spec.is_attached or spec.stdin_rank is not None,
            waiting_for=None,
            findings=None,
            earlier_attempts=[],
        )
        return cls(spec, status, spec.retries, turn, now)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> QueuedJob:
        fields: dict[str, Any] = data | {"spec": JobSpec.from_json(data["spec"])}
        job = cls(**fields)
        job.status = copy.deepcopy(job.status)
        attempt = data["attempt"]
        if attempt:
            places = [ProcessPlace(host, tuple(slots)) for host, slots in attempt["places"]]
            exits = {int(rank): RankExit(*each) for rank, each in attempt["exits"].items()}
            job.attempt = Attempt(**attempt | {"places": places, "exits": exits})
        return job

    def as_json(self) -> dict[str, Any]:
        attempt = vars(self.attempt) if self.attempt else None
        return vars(self) | {"spec": self.spec.as_json(), "attempt": attempt}

    @property
    def id(self) -> int:
        return self.status["id"]

    @property
    def need(self) -> Need:
        last = self.last_attempt
        hosts = [process["host"] for process in last["processes"]] if last else []
        return Need.of(self.spec, dict.fromkeys(hosts))

    @property
    def last_attempt(self) -> JobAttempt | None:
        """Of those before the present one, the last that ran."""
        for attempt in reversed(self.status["earlier_attempts"]):
            if attempt["processes"]:
                return attempt
        return self.inherited

    @property
    def may_be_retried(self) -> bool:
        assert self.attempt
        has_timed_out = "max-time" in self.attempt.expired
        return self.retries_left > 0 and not self.cancelled_for and not has_timed_out

    def launch(self, now: float, outlives_master: bool) -> AttemptLaunch:
        """What its hosts are to do now."""
        assert self.attempt
        return AttemptLaunch(
            ticket=self.attempt.ticket,
            job=self.id,
            attempt=self.status["attempt"],
            spec=self.spec.as_json(),
            places=[(place.host, place.slots) for place in self.attempt.places],
            phase=self.attempt.phase,
            offer=self.attempt.offer,
            grace=self.spec.grace if self.attempt.grace is None else self.attempt.grace,
            waited=now - self.queued_at,
            earlier=self.last_attempt,
            inputs=[],
            outlives_master=outlives_master,
            ends_in_silence=self.attempt.ends_in_silence,
        )

    def begin(self, hosts: Mapping[str, QueueHost], now: float) -> None:
        """All of its hosts are ready."""
        assert self.attempt
        self.attempt.phase = "run"
        self.status |= {"state": "running", "started": now}
        self.status["directory_host"] = self.attempt.directory_host
        for rank, place in enumerate(self.attempt.places):
            host = hosts[place.host].assignment
            devices = [host["gpus"][slot]["index"] for slot in place.slots] if host["gpus"] else []
            jobs = host.get("jobs_directory")
            own = f"{jobs}/{self.id}" if jobs else host["workdir"]
            self.status["processes"].append(
                JobProcess(
                    rank=rank,
                    host=place.host,
                    pid=None,
                    devices=devices,
                    exit_code=None,
                    directory=self.spec.directory or own,
                )
            )

    def note_processes(self, report: AttemptReport, now: float) -> None:
        assert self.attempt
        for process in report["processes"]:
            rank = process["rank"]
            ended = process["exit"]
            if rank in self.attempt.exits:
                continue
            self.status["processes"][rank]["pid"] = process["pid"]
            is_unasked = ended and ended["was_stopped"] and self.attempt.phase != "stop"
            if is_unasked and report["was_orphaned"]:
                ended = unrun_exit(None, "was ended, since its host had lost the master")
                self.attempt.is_free = True
            elif is_unasked:
                ended = unrun_exit(None, "was lost when its host's agent stopped")
            if ended:
                self._note_exit(rank, ended, now)

    def lose_host(self, host: str, what: str, since: float) -> None:
        assert self.attempt
        for rank, place in enumerate(self.attempt.places):
            if place.host == host and rank not in self.attempt.exits:
                self._note_exit(rank, unrun_exit(None, what), since)

    def judge(self, now: float) -> None:
        """Give the attempt its final state. Its processes have all ended."""
        assert self.attempt
        exits = self.attempt.exits
        was_stopped = any(each.exit["was_stopped"] for each in exits.values())
        if self.cancelled_for and was_stopped:
            code = max(each.exit["exit_code"] or 0 for each in exits.values())
            self.end("cancelled", outside_cause(self.cancelled_for), code, now)
        elif "max-time" in self.attempt.expired and was_stopped:
            self.end_for_time(now)
        elif self.attempt.failures:
            cause, status = find_cause(exits if self.spec.has_ranks else _worst_exit(exits))
            self.end("lost" if status is None else "failed", cause, status, now)
        else:
            self.end("succeeded", None, 0, now)

    def end_for_time(self, now: float) -> None:
        what = f"it ran past its --max-time of {self.spec.max_time:g} s"
        self.end("failed", outside_cause(what), TIMED_OUT, now)

    def end(
        self, state: JobState, cause: JobCause | None, code: int | None, now: float | None
    ) -> None:
        self.status |= {"state": state, "exit_code": code, "cause": cause, "ended": now}

    def this_attempt(self) -> JobAttempt:
        keys = JobAttempt.__annotations__
        return cast(JobAttempt, {key: value for key, value in self.status.items() if key in keys})

    def queue_again(self, now: float, is_new_attempt: bool = True) -> None:
        if is_new_attempt:
            self.status["earlier_attempts"].append(self.this_attempt())
        number = len(self.status["earlier_attempts"]) + 1
        self.status = {**self.status, **_new_attempt(number)}
        self.cancelled_for = None
        self.queued_at = now

    def _note_exit(self, rank: int, ended: ProcessExit, when: float) -> None:
        assert self.attempt
        self.attempt.exits[rank] = RankExit(self.attempt.places[rank].host, ended, when)
        self.status["processes"][rank]["exit_code"] = ended["exit_code"]
        if ended["was_killed"]:
            self.status["killed"].append(rank)
        if ended["findings"] is not None:
            self.status["findings"] = (self.status["findings"] or 0) + ended["findings"]


def outside_cause(what: str) -> JobCause:
    """The cause of an end that was no process's doing."""
    return JobCause(rank=None, host=None, what=what, last_lines=[], followers=[], stopped=[])


def _worst_exit(exits: Mapping[int, RankExit]) -> dict[int, RankExit]:
    """Of processes that do not depend on each other, the one with the highest exit code."""
    failed = [rank for rank, each in exits.items() if each.has_failed]
    rank = max(failed, key=lambda each: exits[each].exit["exit_code"] or 256)
    return {rank: exits[rank]}


def _new_attempt(number: int) -> JobAttempt:
    return JobAttempt(
        attempt=number,
        state="queued",
        exit_code=None,
        started=None,
        ended=None,
        cause=None,
        processes=[],
        killed=[],
        directory_host=None,
        written_on=[],
        notes=[],
    )
