"""The queue with several hosts, in `Simulation`: what becomes of jobs when things go wrong."""

import asyncio
import errno

import pytest
from simulation import GRACE, LONG, SILENCE

from gpulaunch.base import timeouts
from gpulaunch.base.rpc import RemoteError
from gpulaunch.jobs.host import attempts
from gpulaunch.jobs.messages import JOB_CAUSE_TIMEOUT

LOST_A_PEER = ["RuntimeError: Connection closed by peer"]


def hosts_of(job):
    return [process["host"] for process in job["processes"]]


async def test_a_sweep_takes_the_gpus_in_turn(cluster):
    await cluster.start(a=2, b=1)
    await cluster.submit(5)
    assert await cluster.states() == ["running"] * 3 + ["queued"] * 2
    waits = [job["waiting_for"] for job in await cluster.all_jobs()]
    assert waits[3:] == ["1 GPU (0 free)", "job 4, which is ahead of it"]
    await cluster.end(2, 11)
    assert await cluster.states() == ["running", "failed", "running", "running", "queued"]
    assert (await cluster.job(4))["processes"][0]["devices"] == ["0"]


async def test_ranks_meet_on_their_first_host_and_end_with_the_one_that_fails(cluster):
    await cluster.start(a=1, b=1, c=1)
    await cluster.submit(placement="per-gpu", gpus=None)
    first, second, third = cluster.running()
    assert len({each.spec["env"]["MASTER_PORT"] for each in cluster.running()}) == 1
    first.exit(1, last_lines=LOST_A_PEER)
    await cluster.advance(JOB_CAUSE_TIMEOUT - 1)
    assert second.is_alive  # It may be the cause, and still be on its way out.
    second.exit(7)
    job = await cluster.job(1)
    assert (job["state"], job["exit_code"], third.is_alive) == ("failed", 7, False)
    assert [job["cause"][key] for key in ("rank", "followers", "stopped")] == [1, [0], [2]]


async def test_each_host_gives_a_rank_per_host_its_own_gpus(cluster):
    await cluster.start(a=2, b=3)
    with pytest.raises(RemoteError, match="3 GPUs on each host, and one has only 2"):
        await cluster.submit(placement="per-host", gpus=3, hosts=["a", "b"])
    await cluster.submit(2, placement="per-host", gpus=2, hosts=["a", "b"])
    first, second = await cluster.all_jobs()
    assert [each["devices"] for each in first["processes"]] == [["0", "1"]] * 2
    assert second["waiting_for"] == "2 GPUs on each host (1 free)"


async def test_gpus_are_reserved_on_all_hosts_or_on_none(cluster):
    await cluster.start(a=1, b=1)
    cluster["b"].block(0)
    await cluster.submit(placement="per-gpu", gpus=2)
    assert (await cluster.job(1))["waiting_for"] == "a stranger to leave GPU 0 on b"
    assert not (cluster.processes or cluster["a"].reserved_slots or cluster["a"].open_directories)
    await cluster.end(await cluster.submit())  # It is not held up.

    await cluster.advance(LONG)
    cluster["b"].blocked.clear()
    await cluster.advance(2)

    job = await cluster.job(1)
    assert (job["state"], job["attempt"], job["earlier_attempts"]) == ("running", 1, [])


async def test_a_host_that_comes_back_gets_the_jobs_that_waited_for_it(cluster):
    await cluster.start(a=1, b=1)
    await cluster.submit(hosts=["b"])
    await cluster.submit(placement="per-gpu", gpus=2)
    cluster["b"].cut_off()
    cluster["b"].kill()
    cluster["b"].is_cut_off = False

    await cluster["b"].start()

    assert await cluster.states() == ["lost", "running"]
    assert (await cluster.job(1))["cause"]["what"] == "was lost with its host's agent"


@pytest.mark.parametrize("needs_repair", [False, True])
async def test_a_retry_waits_for_its_own_host_unless_that_cannot_run_it(cluster, needs_repair):
    await cluster.start(a=1, b=1)
    await cluster.submit(2, retries=1)
    await cluster.end(1)
    if needs_repair:
        cluster["b"].block(0, needs_repair)
    await cluster.end(2, 1)
    job = await cluster.job(2)
    assert (job["attempt"], hosts_of(job)) == (2, ["a" if needs_repair else "b"])


async def test_a_job_that_no_working_gpu_can_run_is_given_up_at_last(cluster):
    await cluster.start(a=1)
    cluster["a"].block(0, needs_repair=True)
    await cluster.submit()
    await cluster.advance(SILENCE - 1)
    assert (await cluster.job(1))["waiting_for"] == "the repair of GPU 0 on a"
    await cluster.advance(4)
    job = await cluster.job(1)
    assert job["state"] == "lost"
    assert job["cause"]["what"] == "it can no longer run: it needs the repair of GPU 0 on a"


async def test_a_job_with_a_longest_wait_fails_and_says_what_it_waited_for(cluster):
    await cluster.start(a=1)
    cluster["a"].block(0)
    await cluster.submit(max_wait=5)
    await cluster.advance(8)
    job = await cluster.job(1)
    assert job["state"] == "failed"
    assert job["cause"]["what"] == "it waited 5 s for a stranger to leave GPU 0 on a"


async def test_an_outage_while_its_directory_is_made_does_not_fail_a_job(cluster):
    await cluster.start(a=0, b=1)
    cluster["b"].disk_answers.clear()
    await cluster.submit()
    assert (await cluster.job(1))["waiting_for"] == "its start on b"
    cluster["b"].cut_off()
    await cluster.advance(timeouts.AGENT_SILENCE + 1)
    await cluster["b"].reconnect()
    assert not cluster.processes

    cluster["b"].disk_answers.set()

    job = await cluster.job(1)
    assert (job["state"], job["attempt"], cluster["b"].open_directories) == ("running", 1, [1])


async def test_cancel_and_max_time_end_a_job_whose_directory_is_being_made(cluster):
    await cluster.start(a=1, b=2)
    cluster["b"].disk_answers.clear()
    await cluster.submit(2, hosts=["b"], max_time=5)
    await cluster.end(await cluster.submit(gpus=None, hosts=["a"]))  # It is not held up.
    await cluster.jobs.cancel_jobs([1], None)
    assert await cluster.states() == ["cancelled", "queued", "succeeded"]
    await cluster.advance(5)
    assert (await cluster.job(2))["exit_code"] == 124
    assert not cluster["b"].reserved_slots


async def test_a_host_that_cannot_start_jobs_is_passed_over_until_it_can(cluster):
    await cluster.start(a=1, b=1)
    cluster["b"].disk_error = OSError(errno.ENOSPC, "No space left on device", "/jobs")
    await cluster.submit(4)
    pinned = await cluster.submit(hosts=["b"])
    await cluster.end(1)
    await cluster.advance(attempts._HOST_TRIAL_TIMEOUT + 1)
    assert await cluster.states() == ["succeeded", "running", "queued", "queued", "queued"]
    what = "b, which cannot start jobs (/jobs: No space left on device)"
    assert (await cluster.job(pinned))["waiting_for"] == what

    cluster["b"].disk_error = None
    await cluster.advance(attempts._HOST_TRIAL_TIMEOUT)

    job = await cluster.job(3)
    assert (job["state"], job["attempt"], hosts_of(job)) == ("running", 1, ["b"])


async def test_a_step_can_fail_the_job_and_leave_the_host_in_use(cluster):
    await cluster.start(a=1)
    cluster["a"].disk_error = RemoteError("the master no longer has this code")
    job = await cluster.job(await cluster.submit(retries=3))
    assert (job["state"], job["exit_code"], job["attempt"]) == ("failed", 127, 1)
    assert job["cause"]["what"] == "it could not start on a: the master no longer has this code"
    cluster["a"].disk_error = None
    await cluster.end(await cluster.submit())


async def test_an_end_during_an_outage_is_reported_afterwards_and_nothing_runs_twice(cluster):
    await cluster.start(a=0, b=1)
    await cluster.submit(2)
    cluster["b"].cut_off()
    await cluster.advance(timeouts.AGENT_SILENCE + 1)
    await cluster.end(1, 3)
    assert (await cluster.job(2))["waiting_for"] == "b, which is cut off"
    await cluster["b"].reconnect()
    assert (await cluster.job(1))["exit_code"] == 3
    assert [each.job for each in cluster.processes] == [1, 2]


@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_retry_begins_only_once_a_silent_host_must_have_ended_the_job(cluster, is_reset):
    await cluster.start(a=1, b=1)
    await cluster.submit(2, retries=1)
    await cluster.end(1)
    (old,) = cluster.running(2)
    old.ignores_sigterm = True
    cluster["b"].cut_off()
    if is_reset:
        cluster["b"].reset_connections()
    await cluster.advance(SILENCE + GRACE)
    assert cluster.running() == [old]
    await cluster.advance(LONG)
    job = await cluster.job(2)
    assert (job["state"], job["attempt"], hosts_of(job)) == ("running", 2, ["a"])
    assert job["earlier_attempts"][0]["state"] == "lost"


async def test_queued_jobs_that_need_a_host_are_given_up_once_that_is_down(cluster):
    await cluster.start(a=1, b=1)
    cluster["b"].kill()
    await cluster.submit(placement="per-gpu", gpus=2, hosts=["a", "b"])
    await cluster.advance(LONG)
    assert (await cluster.job(1))["cause"]["what"] == "it can no longer run: b is down"
    with pytest.raises(RemoteError, match="could never run: b is down"):
        await cluster.submit(hosts=["b"])


async def test_a_host_that_is_stopping_or_being_removed_gets_no_more_jobs(cluster):
    await cluster.start(a=0, b=1)
    await cluster.submit(2)
    closing = cluster.jobs.close_hosts(["b"])
    assert [job["id"] for job in await anext(closing)] == [1, 2]
    assert await cluster.jobs.hosts_that_take_jobs() == ["a"]
    await closing.aclose()
    await cluster.settle()
    assert await cluster.jobs.hosts_that_take_jobs() == ["a", "b"]

    cluster["b"].agent.begin_stop("it got SIGTERM")

    assert await cluster.states() == ["lost", "queued"]
    assert (await cluster.job(1))["cause"]["what"] == "was lost when its host's agent stopped"
    assert len(cluster.processes) == 1


async def test_each_end_gives_a_job_its_own_grace_unless_cancel_names_another(cluster):
    await cluster.start(a=3)
    await cluster.submit(2, grace=10)
    await cluster.submit(grace=10, max_time=1, retries=3)
    for process in cluster.running():
        process.ignores_sigterm = True
    await cluster.jobs.cancel_jobs([1], 2)
    await cluster.jobs.cancel_jobs([2], None)
    await cluster.advance(9)
    assert await cluster.states() == ["cancelled", "running", "running"]
    await cluster.advance(3)
    ends = [(job["state"], job["exit_code"], job["attempt"]) for job in await cluster.all_jobs()]
    assert ends == [("cancelled", 137, 1), ("cancelled", 137, 1), ("failed", 124, 1)]


async def test_retries_and_retry_count_attempts(cluster):
    await cluster.start(a=1)
    await cluster.submit(retries=2)
    for _ in range(3):
        await cluster.end(1, 1)
    job = await cluster.job(1)
    assert (job["state"], job["attempt"]) == ("failed", 3)
    assert await cluster.retry(1) == ([1], [])
    assert await cluster.retry(1) == ([], ["job 1 is still running"])
    await cluster.end(1)
    job = await cluster.job(1)
    assert (job["state"], job["attempt"], job["cause"]) == ("succeeded", 4, None)
    assert [each["exit_code"] for each in job["earlier_attempts"]] == [1, 1, 1]


async def test_a_job_whose_reader_has_gone_is_not_tried_again(cluster):
    await cluster.start(a=1)
    await cluster.submit(2, retries=5)
    watching = cluster.jobs.watch_jobs([1, 2], is_reader=True)
    await anext(watching)
    await watching.aclose()
    await cluster.settle()
    await cluster.end(1, 1)
    assert await cluster.states() == ["failed", "cancelled"]


async def test_a_watch_of_all_jobs_includes_later_ones_and_ends_with_the_last(cluster):
    async def watch():
        return {j["id"]: j["state"] async for jobs in cluster.jobs.watch_jobs(None) for j in jobs}

    await cluster.start(a=1)
    await cluster.end(await cluster.submit())
    await cluster.submit()
    watching = asyncio.create_task(watch())
    await cluster.submit()
    await cluster.end(2)
    assert not watching.done()
    await cluster.end(3, 1)
    assert await watching == {2: "succeeded", 3: "failed"}


async def test_refusals_queue_nothing(cluster):
    await cluster.start(a=2)
    fitting = {"command": ["true"], "gpus": 1}
    with pytest.raises(RemoteError, match="could never run: it needs 3 GPUs"):
        await cluster.jobs.submit_jobs([fitting, fitting | {"gpus": 3}])
    with pytest.raises(RemoteError, match="at most 10,000"):
        await cluster.jobs.submit_jobs([fitting] * 10_001)
    assert await cluster.all_jobs() == []


async def test_a_plain_exec_runs_on_a_host_that_cannot_start_other_jobs(cluster):
    await cluster.start(a=0, b=1)
    cluster["b"].disk_error = OSError(errno.ENOSPC, "No space left on device", "/jobs")
    await cluster.submit()
    job = await cluster.job(await cluster.submit(gpus=None, hosts=["b"], is_attached=True))
    assert job["state"] == "running"
    assert job["notes"] == ["on b it runs in /proc, since /jobs: No space left on device"]
    assert list(cluster.master.agent.workload.queue.summary()["faults"]) == ["b"]
