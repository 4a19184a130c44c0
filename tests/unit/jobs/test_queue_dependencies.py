"""Jobs that wait for others: --after, --after-any and --from."""

from unittest.mock import AsyncMock, Mock

import pytest

from gpulaunch.base.rpc import RemoteError


async def test_a_pipeline_runs_in_order_and_holds_up_nothing_else(cluster):
    await cluster.start(a=3)
    await cluster.submit(2, name="prep")
    await cluster.submit(after=["prep"])
    await cluster.submit(after=["3"])
    await cluster.submit()
    waits = [job["waiting_for"] for job in await cluster.all_jobs()]
    assert waits == [None, None, "jobs 1-2 to end", "job 3 to end", None]
    await cluster.end(1)
    assert not cluster.running(3)
    await cluster.end(2)
    await cluster.end(3)
    assert cluster.running(4)


async def test_a_failure_cancels_what_needed_it_and_its_retry_queues_that_again(cluster):
    await cluster.start(a=2)
    await cluster.submit(retries=1)
    await cluster.submit(after=["1"])
    await cluster.submit(after=["2"])
    await cluster.submit(after_any=["1"])
    await cluster.end(1, 1)
    assert await cluster.states() == ["running", "queued", "queued", "queued"]
    await cluster.end(1, 1)
    await cluster.submit(after=["1"])
    assert await cluster.states() == ["failed", "cancelled", "cancelled", "running", "cancelled"]
    assert (await cluster.job(3))["cause"]["what"] == "it needed job 2, which did not succeed"
    assert await cluster.retry(2) == ([], ["job 2 needs job 1, so retry that one"])

    assert await cluster.retry(1) == ([1, 2, 3, 5], [])

    await cluster.end(1)
    job = await cluster.job(2)
    assert (job["state"], job["attempt"]) == ("running", 1)


async def test_a_job_that_needs_two_failed_ones_comes_back_with_the_second(cluster):
    await cluster.start(a=2)
    await cluster.submit(2)
    await cluster.submit(after=["1-2"])
    await cluster.end(1, 1)
    await cluster.end(2, 1)
    assert await cluster.retry(1) == ([1], [])
    assert await cluster.retry(2) == ([2, 3], [])


async def test_a_job_waits_again_if_what_it_waited_for_is_retried(cluster):
    await cluster.start(a=1)
    await cluster.end(await cluster.submit())
    await cluster.submit()
    await cluster.submit(after=["1"])
    await cluster.retry(1)
    await cluster.end(2)
    assert await cluster.states() == ["running", "succeeded", "queued"]


async def test_a_name_means_its_latest_submit(cluster):
    await cluster.start(a=4)
    await cluster.end(await cluster.submit(name="prep"), 1)
    await cluster.submit(2, name="prep")
    job = await cluster.job(await cluster.submit(after=["prep"]))
    assert job["waiting_for"] == "jobs 2-3 to end"
    with pytest.raises(RemoteError, match="has no job 'train'"):
        await cluster.submit(after=["train"])


async def test_a_long_chain_is_cancelled_whole(cluster, monkeypatch):
    await cluster.start(a=1)
    monkeypatch.setattr("simulation._check", lambda _: None)
    await cluster.submit()
    for number in range(1, 1200):
        await cluster.jobs.submit_jobs([{"command": ["x"], "gpus": 1, "after": [str(number)]}])
    await cluster.end(1, 1)
    assert set(await cluster.states()) == {"failed", "cancelled"}


async def test_from_tells_the_host_where_the_files_are(cluster):
    await cluster.start(a=1, b=1)
    with pytest.raises(RemoteError, match="only a synced cluster"):
        await cluster.submit(from_jobs=["1"])
    cluster.master.agent.workload.queue._code = AsyncMock(snapshot="digest")
    await cluster.submit(hosts=["b"])
    with pytest.raises(RemoteError, match="must lie within"):
        await cluster.submit(from_jobs=["1:../2"])
    await cluster.submit(hosts=["a"], from_jobs=["1:out/a:b"])
    await cluster.end(1)
    (source,) = cluster["a"].prepared[-1]["inputs"]
    assert (source["start"], source["job"], source["path"]) == (1, 1, "out/a:b")
    assert source["attempt"]["processes"][0]["host"] == "b"


async def test_a_job_waits_for_the_host_that_has_its_input(cluster):
    await cluster.start(a=1, b=1)
    queue = cluster.master.agent.workload.queue
    queue._code = queue.dispatcher._code = AsyncMock(snapshot="digest", forget_ended_jobs=Mock())
    await cluster.end(await cluster.submit(hosts=["b"]))
    cluster["b"].cut_off()
    await cluster.advance(10)
    await cluster.submit(from_jobs=["1"])
    assert not cluster["a"].prepared
    await cluster["b"].reconnect()
    assert cluster.running(2)
