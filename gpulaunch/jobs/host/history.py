"""The jobs of all starts of a cluster's name, and the words by which users select them.

Start number N, whose run has the id RUN, is kept in `LOGS/NAME/.jobs/N-RUN` on its master.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.debug import ignoring
from ...base.disk import FileThread
from ...base.rpc import RemoteError
from ...cluster.host import rundir
from ..messages import UNFINISHED, JobPage, JobQuery, JobState, JobStatus
from ..spec import JobSpec
from . import journal
from .events import Abandoned
from .job import QueuedJob, outside_cause
from .state import QueueState
from .transitions import apply

OLD_JOURNAL = "jobs.jsonl"
"""Earlier releases kept only statuses, under this name in the run's log directory."""
_PAGE = 1000
_DISK = FileThread()


class NoSuchJobError(RemoteError):
    """A word names no job."""


@dataclass
class Start:
    """One start of the cluster. The ended jobs that its state lacks are in its archive."""

    number: int
    run: str
    directory: Path
    state: QueueState

    async def jobs(self, numbers: Sequence[int]) -> list[QueuedJob]:
        state = self.state
        found = {n: state.unfinished.get(n) or state.ended.get(n) for n in numbers}
        wanted = {number for number, job in found.items() if not job}
        if wanted:
            found |= await _DISK.run(
                self.directory, lambda: journal.read_archived(self.directory, wanted)
            )
        jobs = []
        for number, job in found.items():
            if not job:
                raise NoSuchJobError(f"there is no job {number}", "`gpulaunch jobs` lists them")
            jobs.append(state.unfinished.get(number) or state.ended.get(number) or job)
        return jobs

    async def statuses(self, numbers: Sequence[int]) -> list[JobStatus]:
        return self.statuses_of(await self.jobs(numbers))

    def statuses_of(self, jobs: Iterable[QueuedJob]) -> list[JobStatus]:
        return [
            each | {"start": self.number, "run": self.run} for each in self.state.statuses(jobs)
        ]

    async def named(self, name: str, only_latest: bool) -> list[int]:
        """The jobs of that name, or only those of the latest `submit` that had it."""
        in_memory = (self.state.unfinished | self.state.ended).values()
        numbers = {job.id for job in in_memory if job.status["name"] == name}
        lots = journal.find_archived(self.directory, name, self.state.last_number)
        first = 0
        while lot := await _DISK.run(self.directory, lambda: next(lots, None)):
            numbers |= lot
            if only_latest and min(lot) < await self._first_of_submit(max(numbers)):
                break
        if numbers and only_latest:
            first = await self._first_of_submit(max(numbers))
        return sorted(number for number in numbers if number >= first)

    async def _first_of_submit(self, number: int) -> int:
        return (await self.jobs([number]))[0].first_of_submit


class History:
    """All starts that one master has seen. `current` is the one whose log directory this is."""

    def __init__(self, current: Start, log_directory: Path) -> None:
        self.current = current
        self._log_directory = log_directory
        self._last_read: Start | None = None

    @classmethod
    async def open(cls, log_directory: Path, is_master: bool = False, after: int = 0) -> History:
        """A new start gets the next number, above `after`. Only the master writes anything."""

        def read() -> History:
            starts = list_starts(log_directory, is_master)
            run = log_directory.name
            number = next((k for k, (other, _) in starts.items() if other == run), None)
            number = number or max(after, *starts, 0) + 1
            directory = starts.get(number, (run, _directory_of(log_directory, number, run)))[1]
            return cls(Start(number, run, directory, _read_state(directory)), log_directory)

        return await _DISK.run(log_directory, read)

    async def start(self, number: int) -> Start:
        """Any but the current one is over, whatever its journal says."""
        if number == self.current.number:
            return self.current
        if not self._last_read or self._last_read.number != number:
            starts = await self._stored_starts()
            if number not in starts:
                what = f"the master knows of no start {number}; this one is {self.current.number}"
                raise NoSuchJobError(what, "gpulaunch jobs --all")
            run, directory = starts[number]
            state = await _DISK.run(directory, lambda: _read_state(directory))
            abandon(state)
            self._last_read = Start(number, run, directory, state)
        return self._last_read

    async def _stored_starts(self) -> dict[int, tuple[str, Path]]:
        """Others add and remove them: a controller after a change of masters, and `clean`."""
        return await _DISK.run(self._log_directory, lambda: list_starts(self._log_directory))

    async def select(
        self, word: str, starts: Sequence[int], only_latest: bool = False
    ) -> dict[int, Sequence[int]]:
        """By start, the jobs that a number, a range such as `3-7` or a name stands for.

        With `@N` at its end, the word means that start and not these.
        """
        found: dict[int, Sequence[int]] = {}
        text, at, suffix = word.rpartition("@")
        if at and re.fullmatch(r"[0-9]{1,9}", suffix):
            starts = [int(suffix)]
        else:
            text = word
        bounds = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
        last = 0
        for number in starts:
            start = await self.start(number)
            last = max(last, start.state.last_number)
            if not bounds:
                found[number] = await start.named(text, only_latest)
            elif int(bounds[1]) > 0 and int(bounds[2] or bounds[1]) <= start.state.last_number:
                found[number] = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)
        if not any(found.values()):
            have = f"its jobs are 1 to {last}" if last else "it has none"
            fix = "gpulaunch jobs --all" if self.current.number > 1 else "gpulaunch jobs"
            raise NoSuchJobError(f"the cluster has no job {word!r}; {have}", fix)
        return found

    async def list_jobs(self, query: JobQuery) -> AsyncGenerator[JobPage, None]:
        runs = {self.current.number: self.current.run}
        if query["run"] != self.current.run:
            runs |= {number: run for number, (run, _) in (await self._stored_starts()).items()}
        scope = sorted(k for k, run in runs.items() if query["run"] in (None, run))
        chosen: dict[int, Sequence[int]] = {}
        counts: Counter[JobState] = Counter()
        try:
            for word in query["words"]:
                for number, jobs in (await self.select(word, scope)).items():
                    chosen[number] = list(dict.fromkeys([*chosen.get(number, ()), *jobs]))
        except NoSuchJobError as error:
            yield JobPage(jobs=[], counts={}, no_such_job=(error.what, error.fix))
            return
        room = query["recent"]
        for number in reversed(list(chosen) or scope):
            state = (await self.start(number)).state
            counts.update(state.counts())
            jobs = chosen.get(number, range(1, state.last_number + 1))
            if query["states"] is not None:
                jobs = state.in_states(jobs, query["states"])
            if room is not None:
                jobs = state.most_recent(jobs, room)
                room = max(0, room - len(jobs))
            chosen[number] = jobs
        yield JobPage(jobs=[], counts=dict(counts), no_such_job=None)
        in_order = list(chosen) if query["words"] else scope
        for number in in_order:
            for first in range(0, len(chosen[number]), _PAGE):
                start = await self.start(number)
                statuses = await start.statuses(chosen[number][first : first + _PAGE])
                yield JobPage(jobs=statuses, counts={}, no_such_job=None)


def abandon(state: QueueState) -> None:
    """Make a state whose master is gone for good show that."""
    apply(state, Abandoned({}), state.now)
    for job in list(state.ended.values()):
        if job.status["state"] in UNFINISHED:  # From an earlier release's journal.
            what = f"it was {job.status['state']} when the master's agent was lost"
            job.end("lost", outside_cause(what), None, None)
            state.note_outcome(job)


def history_directory(log_directory: Path) -> Path:
    return log_directory.parents[1] / ".jobs"


def _directory_of(log_directory: Path, number: int, run: str) -> Path:
    return history_directory(log_directory) / f"{number}-{run}"


def list_starts(log_directory: Path, may_write: bool = False) -> dict[int, tuple[str, Path]]:
    """Each one's run and directory. Those of earlier releases get their numbers here."""
    starts = {}
    for directory in history_directory(log_directory).glob("[0-9]*-*"):
        digits, _, run = directory.name.partition("-")
        starts[int(digits)] = run, directory
    known = {run for run, _ in starts.values()}
    old = log_directory.parents[1].glob(f"[!.]*/*/{OLD_JOURNAL}")
    for path in sorted(old, key=lambda each: each.stat().st_mtime):
        run = path.parent.name
        if run not in known:
            number = max(starts, default=0) + 1
            starts[number] = run, path.parent
            if may_write:
                with ignoring(OSError):  # Then the next start tries again.
                    copy = _directory_of(log_directory, number, run) / OLD_JOURNAL
                    rundir.write_private(copy, path.read_bytes())
    return starts


def _read_state(directory: Path) -> QueueState:
    with suppress(FileNotFoundError):
        return _read_old_journal((directory / OLD_JOURNAL).read_bytes())
    try:
        return journal.read_state(directory)
    except (ValueError, KeyError, TypeError) as error:
        what = f"{directory / journal.FILE} is damaged: {error!r}"
        raise RemoteError(what, "move that directory away; its jobs are then forgotten") from None


def _read_old_journal(content: bytes) -> QueueState:
    """It has a job's whole status on a line at each change. A spec without a command marks it."""
    state = QueueState()
    blank = QueuedJob.new(0, JobSpec(command=[], grace=10), 0, 0)
    for line in content.splitlines():
        with suppress(ValueError):  # An empty line, or a torn one.
            status: Any = blank.status | json.loads(line)
            attempts = status["earlier_attempts"]
            status["earlier_attempts"] = [blank.this_attempt() | each for each in attempts]
            job = state.ended[status["id"]] = QueuedJob(blank.spec, status, 0, 0, 0)
            state.note_outcome(job)
    return state
