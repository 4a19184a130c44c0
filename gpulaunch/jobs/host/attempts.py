"""The course of a job and of its attempts, as a part of `transitions.apply`.

An attempt first *prepares* on all of its hosts, which reserve its GPUs and make its directory. If
one refuses, the job goes back to its place in the queue as if nothing had happened. Otherwise it
*runs*, until its processes have ended or are told to *stop*.
"""

from __future__ import annotations

from ...base import timeouts
from ..messages import CANNOT_RUN, JOB_CAUSE_TIMEOUT, AttemptReport, JobState, Refusal
from . import events as e
from .job import Attempt, QueuedJob, outside_cause
from .queue import ProcessPlace
from .state import QueueState

_JOBS_END_TIMEOUT = 5.0
"""Within this, the jobs on a host have been killed once its agent has died or given up."""
_HOST_TRIAL_TIMEOUT = 10.0
"""After this, a host that could not start a job is given another to try."""


def enqueue(state: QueueState, job: QueuedJob) -> None:
    state.unfinished[job.id] = job
    state.note_outcome(job)
    failed = [number for number in job.after if state.has_failed(number)]
    if failed:
        _block(state, job, failed[0])
        _finish(state, job)
    else:
        state.line_up(job)
        announce(state, job)


def place(state: QueueState, event: e.Placed) -> None:
    job = state.placed[event.job] = state.unfinished[event.job]
    places = [ProcessPlace(host, tuple(slots)) for host, slots in event.places]
    job.attempt = Attempt(event.ticket, places, state.is_leased or job.retries_left > 0)
    state.queue.discard(job.id)
    state.queue.hold(job.id, places)
    for label in job.attempt.hosts:
        if state.queue.hosts[label].fault:
            _put_on_trial_later(state, label)
    state.todo.append(e.Timer(e.TimeIsUp("max-time", job.id), job.spec.max_time))
    sync(state, job)


def take_report(state: QueueState, label: str, report: AttemptReport) -> None:
    if not state.has_ticket(report["job"], report["ticket"]):
        state.todo.append(e.CloseAttempt(label, report["ticket"]))
        return
    job = state.placed[report["job"]]
    attempt = job.attempt
    assert attempt
    job.status["notes"] += [each for each in report["notes"] if each not in job.status["notes"]]
    if report["has_written"] and label not in job.status["written_on"]:
        job.status["written_on"].append(label)
    if attempt.phase != "prepare":
        job.note_processes(report, state.now)
    elif report["refusal"]:
        _take_refusal(state, job, label, report["refusal"])
        return
    elif report["processes"]:  # Its host has ended it, as it does when it stops.
        put_back(state, job)
        return
    elif report["is_ready"] and label not in attempt.ready:
        attempt.ready.append(label)
        if not job.spec.is_plain_exec:
            state.queue.hosts[label].fault = None
        if label == attempt.hosts[0]:
            attempt.offer = report["offer"]
            if len(attempt.hosts) > 1:
                sync(state, job)
    advance(state, job)


def _take_refusal(state: QueueState, job: QueuedJob, label: str, refusal: Refusal) -> None:
    host = state.queue.hosts[label]
    if refusal["blames"] == "job" or job.spec.is_plain_exec:
        what = f"it could not start on {label}: {refusal['what']}"
        end_now(state, job, "failed", what, CANNOT_RUN)
        return
    if refusal["blames"] == "gpus":
        slots = [each["slot"] for each in refusal["obstacles"]]
        others = [each for each in host.obstacles if each["slot"] not in slots]
        host.obstacles = others + refusal["obstacles"]
    else:
        if not host.fault:
            state.troubled_at = state.now
        host.fault = refusal["what"]
        _put_on_trial_later(state, label)
    put_back(state, job)


def _put_on_trial_later(state: QueueState, label: str) -> None:
    state.queue.hosts[label].is_on_trial = False
    state.todo.append(e.Timer(e.TimeIsUp("fault", host=label), _HOST_TRIAL_TIMEOUT))


def advance(state: QueueState, job: QueuedJob) -> None:
    """Take the attempt as far as what is known of it allows."""
    attempt = job.attempt
    assert attempt
    announce(state, job)
    if attempt.phase == "prepare":
        _begin_if_ready(state, job, attempt)
        return
    if state.cut_off_hosts(attempt):
        _make_do_without_hosts(state, job, attempt)
    if not attempt.pending_hosts:
        _conclude(state, job, attempt)
    elif attempt.phase == "run" and "max-time" in attempt.expired:
        _save_stacks(state, job, attempt, "the job is past its --max-time")
    elif attempt.phase == "run" and job.spec.has_ranks and attempt.failures:
        # Ranks that have only lost a peer fail first, so the cause may be yet to come.
        if "cause" in attempt.expired or not all(f.has_lost_a_peer for f in attempt.failures):
            _save_stacks(state, job, attempt, "another rank has failed")
        elif "cause" not in attempt.timers:
            attempt.timers.append("cause")
            state.todo.append(e.Timer(e.TimeIsUp("cause", job.id), JOB_CAUSE_TIMEOUT))


def _begin_if_ready(state: QueueState, job: QueuedJob, attempt: Attempt) -> None:
    if "max-time" in attempt.expired:
        _release(state, job)
        job.end_for_time(state.now)
        _finish(state, job)
    elif set(attempt.hosts) <= set(attempt.ready):
        job.begin(state.queue.hosts, state.now)
        state.todo.append(e.Timer(e.TimeIsUp("max-time", job.id), job.spec.max_time))
        sync(state, job)


def _make_do_without_hosts(state: QueueState, job: QueuedJob, attempt: Attempt) -> None:
    """Free the slots that it no longer uses, and give up the hosts that must have ended it.

    If it could not be tried again without them, there is no hurry: they may yet bring its result.
    """
    finished = [k for k in attempt.hosts if k not in (*attempt.pending_hosts, *attempt.released)]
    attempt.released += finished
    state.queue.release_slots(job.id, [each for each in attempt.places if each.host in finished])
    is_tied = job.may_be_retried and state.queue.without(attempt.silent).why_never(job.need)
    if state.is_leased or not is_tied:
        what = f"was lost with its host, which was cut off for {state.silence_timeout:g} s"
        for label in set(attempt.silent).intersection(attempt.pending_hosts):
            job.lose_host(label, what, state.now - promised_end(state, job))
            attempt.is_free = True


def promised_end(state: QueueState, job: QueuedJob) -> float:
    """How long after we have lost a host it has surely noticed that, and ended the job."""
    noticing = 2 * timeouts.AGENT_SILENCE + state.silence_timeout
    ending = min(job.spec.grace, JOB_CAUSE_TIMEOUT) + job.spec.grace + _JOBS_END_TIMEOUT
    return noticing + ending


def _save_stacks(state: QueueState, job: QueuedJob, attempt: Attempt, reason: str) -> None:
    """On all hosts before any rank is ended, since that would move the others."""
    if "stacks" not in attempt.timers:
        attempt.timers.append("stacks")
        state.todo.append(e.SaveStacks(job.id, attempt.ticket, attempt.pending_hosts, reason))


def stop(state: QueueState, job: QueuedJob) -> None:
    assert job.attempt
    job.attempt.phase = "stop"
    sync(state, job)


def lose(state: QueueState, job: QueuedJob, label: str, what: str) -> None:
    """Nothing of the job's attempt is left on that host."""
    assert job.attempt
    if job.attempt.phase == "prepare":
        put_back(state, job)
    else:
        job.lose_host(label, what, state.now)
        advance(state, job)


def _conclude(state: QueueState, job: QueuedJob, attempt: Attempt) -> None:
    job.judge(state.now)
    is_retried = job.status["state"] in ("failed", "lost") and job.may_be_retried
    _release(state, job)
    if not is_retried:
        _finish(state, job)
        return
    if not (attempt.is_free and job.status["state"] == "lost"):
        job.retries_left -= 1
    job.queue_again(state.now)
    enqueue(state, job)


def put_back(state: QueueState, job: QueuedJob) -> None:
    """Let a job that has not started wait again."""
    _release(state, job)
    job.status["notes"] = []
    job.status["written_on"] = []
    enqueue(state, job)


def end_now(
    state: QueueState, job: QueuedJob, outcome: JobState, what: str, exit_code: int | None = None
) -> None:
    _release(state, job)
    job.end(outcome, outside_cause(what), exit_code, state.now)
    _finish(state, job)


def _release(state: QueueState, job: QueuedJob) -> None:
    """Take it out of where it waits or, if it has an attempt, free all that this holds."""
    state.dependencies.discard(job.id)
    state.queue.discard(job.id)
    attempt = job.attempt
    if not attempt:
        return
    job.attempt = None
    del state.placed[job.id]
    state.queue.release(job.id, attempt.places)
    timers = [e.TimeIsUp("max-time", job.id), e.TimeIsUp("cause", job.id)]
    timers += [e.TimeIsUp("silence", job.id, label) for label in attempt.hosts]
    state.todo += [e.Timer(each, None) for each in timers]
    state.todo += [e.CloseAttempt(label, attempt.ticket) for label in attempt.hosts]


def _finish(state: QueueState, job: QueuedJob) -> None:
    """It has its final state. So have the jobs that needed its success, if there was none."""
    ended = [job]
    for each in ended:  # It grows meanwhile.
        state.ended[each.id] = state.unfinished.pop(each.id)
        state.impatient.discard(each.id)
        state.note_outcome(each)
        announce(state, each)
        for number in state.dependencies.note_end(each.id):
            dependant = state.unfinished[number]
            if state.has_failed(each.id) and each.id in dependant.after:
                _block(state, dependant, each.id)
                ended.append(dependant)
            elif number not in state.dependencies.awaited:
                dependant.queued_at = state.now
                state.line_up(dependant)
                announce(state, dependant)


def _block(state: QueueState, job: QueuedJob, culprit: int) -> None:
    _release(state, job)
    state.blocked[job.id] = culprit
    what = f"it needed job {culprit}, which did not succeed"
    job.end("cancelled", outside_cause(what), None, state.now)


def sync(state: QueueState, job: QueuedJob) -> None:
    """A host that is out of reach learns what it has missed when it registers."""
    assert job.attempt
    launch = job.launch(state.now, outlives_master=not state.is_leased)
    state.todo += [e.SyncAttempt(label, launch) for label in job.attempt.pending_hosts]
    announce(state, job)


def announce(state: QueueState, job: QueuedJob) -> None:
    state.todo.append(e.Announce(job.id, is_lasting=not job.spec.is_attached))
