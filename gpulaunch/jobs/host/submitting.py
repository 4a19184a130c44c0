"""From what a controller asks to the events that queue jobs. Refusals queue nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...base.rpc import RemoteError
from ..messages import MOST_UNFINISHED, JobSource
from ..spec import JobSpec
from .events import Retried, Submitted
from .history import History, Start
from .job import QueuedJob
from .queue import Need
from .state import QueueState

_MOST_DEPENDENCIES = 1_000_000
_DETACHED: dict[str, Any] = {
    "is_attached": False,
    "stdin_rank": None,
    "terminal": None,
    "max_wait": None,
}
"""No command shows a job that `retry` has queued."""


async def submission(history: History, specs: list[JobSpec]) -> Submitted:
    """The specs are those of one `submit`, so all wait for the same jobs."""
    state = history.current.state
    spec = specs[0]
    after = await _awaited(history, spec.after, must_succeed=True)
    after_any = await _awaited(history, spec.after_any, must_succeed=False)
    sources = []
    for text in spec.from_jobs:
        word, _, path = text.partition(":")
        if path.startswith("/") or ".." in path.split("/"):
            what = f"--from {text}: the path must lie within the job's directory"
            raise RemoteError(what, "give it relative to that, as in --from 3:out")
        after += await _awaited(history, [word], must_succeed=True)
        found = await history.select(word, [history.current.number], only_latest=True)
        sources += [JobSource(start=k, job=job, path=path) for k in found for job in found[k]]
    if len(specs) * (len(after) + len(after_any)) > _MOST_DEPENDENCIES:
        what = f"the jobs of one submit can have at most {_MOST_DEPENDENCIES:,} dependencies in all"
        raise RemoteError(what, "let them wait for one job, which waits for the others")
    require_room(state, sum(not each.is_attached for each in specs))
    for need in {Need.of(each) for each in specs}:
        why = state.queue.why_never(need)
        if why:
            fix = "ask for less, or `gpulaunch add` a host; `gpulaunch status` shows them"
            raise RemoteError(f"this job could never run: {why}", fix)
    return Submitted([each.as_json() for each in specs], after, after_any, sources)


async def retrial(
    history: History, start: Start, numbers: list[int], changes: dict[str, Any]
) -> tuple[Retried, list[str]]:
    """Also returns why some cannot be. Jobs that were cancelled because of these come along.

    `changes` are for the specs. Jobs of an earlier start get new numbers.
    """
    state = history.current.state
    is_earlier = start is not history.current
    jobs = await start.jobs(start.state.with_blocked(numbers))
    require_room(state, len(jobs))
    named = set(numbers)
    suffix = f"@{start.number}" if is_earlier else ""
    chosen = []
    refusals = []
    renumbered: dict[int, int] = {}
    for job in jobs:
        label = f"{job.id}{suffix}"
        unmet = [n for n in job.after if n not in renumbered and start.state.has_failed(n)]
        why = state.queue.why_never(job.need)
        if job.id in start.state.unfinished:
            refusals.append(_why_unfinished(start, job))
        elif not job.spec.command:
            refusals.append(f"job {label} is of an earlier release, which kept no requests")
        elif why:
            refusals.append(f"job {label} could not run again: {why}")
        elif unmet and (is_earlier or job.id in named):
            refusals.append(f"job {label} needs job {unmet[0]}{suffix}, so retry that one")
        else:
            again = QueuedJob.from_json(job.as_json())
            again.spec = replace(job.spec, **changes, **_DETACHED)
            renumbered[job.id] = job.id
            if is_earlier:
                renumbered[job.id] = state.last_number + len(renumbered)
                again = _carried_over(again, start.number, history.current.number, renumbered)
            chosen.append(again.as_json())
    return Retried(chosen), refusals


def require_room(state: QueueState, count: int) -> None:
    if state.interrupted is not None:
        raise RemoteError("the cluster is stopping")
    if count and len(state.unfinished) + count > MOST_UNFINISHED:
        what = f"at most {MOST_UNFINISHED:,} jobs can be unfinished at a time"
        raise RemoteError(what, "submit the rest later, or let each job do more")


async def _awaited(history: History, words: Iterable[str], must_succeed: bool) -> list[int]:
    """The current start's jobs among these. An earlier start's have ended for good."""
    numbers: list[int] = []
    current = history.current.number
    for word in words:
        for number, jobs in (await history.select(word, [current], only_latest=True)).items():
            if number == current:
                numbers += jobs
            elif must_succeed:
                _require_success(await history.start(number), jobs)
    return numbers


def _require_success(start: Start, numbers: Sequence[int]) -> None:
    for number in numbers:
        if start.state.has_failed(number):
            label = f"{number}@{start.number}"
            fix = f"`gpulaunch retry {label}` gives it a new number to wait for"
            raise RemoteError(f"job {label} did not succeed", fix)


def _why_unfinished(start: Start, job: QueuedJob) -> str:
    (status,) = start.state.statuses([job])
    if status["state"] == "unknown":
        return f"job {job.id} may still be running on {status['waiting_for']}"
    return f"job {job.id} is still {status['state']}"


def _carried_over(job: QueuedJob, old: int, new: int, renumbered: dict[int, int]) -> QueuedJob:
    """A job of the `old` start as one of the `new`. It waits for those that come with it."""
    carried = QueuedJob.new(renumbered[job.id], replace(job.spec, stops_cluster=False), 0, 0)
    carried.status["retry_of"] = f"{job.id}@{old}"
    carried.first_of_submit = min(renumbered.values())
    carried.inherited = job.this_attempt() if job.status["processes"] else job.last_attempt
    carried.after = [renumbered[n] for n in job.after if n in renumbered]
    carried.after_any = [renumbered[n] for n in job.after_any if n in renumbered]
    for source in job.sources:
        if source["start"] == old and source["job"] in renumbered:
            source = {**source, "start": new, "job": renumbered[source["job"]]}
        carried.sources.append(source)
    return carried
