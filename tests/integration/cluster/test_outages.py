"""A scheduler or an agent that dies or freezes, and hosts that cannot be reached."""

import pytest
from faults import (
    STRAYS,
    Session,
    assert_nothing_left,
    await_empty,
    find,
    host_of,
    start,
    status_when,
    strays,
)
from lab import wait_until

SILENCE = "--silence-timeout=6s"


def signal_scheduler(lab, how):
    getattr(lab["a"].process(lab.status()["scheduler"]["pid"]), how)()


def test_a_scheduler_that_dies_or_freezes_comes_back_empty_and_jobs_go_on(lab):
    lab.hosts("a", "b", gpus=1)
    start(lab, "a,b", SILENCE)
    lab.gpulaunch("submit", "--per-gpu", "--", "sleep", "600")
    address = lab.status()["scheduler"]["address"]
    with Session(lab) as session:
        session("slow = client.submit(time.sleep, 600)")
        for restarts, how, end in ((1, "kill", "SIGKILL"), (2, "suspend", "frozen for 6")):
            signal_scheduler(lab, how)

            def is_back(status, restarts=restarts):
                return status["state"] == "running" and status["scheduler"]["restarts"] == restarts

            status = status_when(lab, is_back, "the scheduler and its workers")
            assert end in status["scheduler"]["last_end"]
            assert status["scheduler"]["address"] == address
        wait_until(lambda: session("slow.status") == "cancelled", "the client to give the task up")
        assert session("on('b-gpu0', lambda: 6 * 7)") == 42

    assert "its tasks were lost" in lab.gpulaunch("status").stdout
    (job,) = lab.status()["jobs"]["shown"]
    assert (job["state"], job["attempt"]) == ("running", 1)


@pytest.mark.parametrize(
    ("how", "end"),
    [
        ("kill", "was killed"),
        pytest.param("suspend", "was frozen for 6 s", marks=pytest.mark.extended),
    ],
)
def test_an_agents_end_frees_its_gpus_and_the_masters_frees_all(lab, how, end):
    a, b, c = lab.hosts("a", "b", "c", gpus=1)
    start(lab, "a,b,c", SILENCE)

    getattr(find(c, "agent"), how)()

    await_empty(c)
    status = lab.status()
    assert (status["state"], status["reason"]) == ("degraded", "c is down")
    assert host_of(status, "c")["reason"] == f"its agent {end}"
    assert a.gpu_contexts() and b.gpu_contexts()

    getattr(find(a, "agent"), how)()

    await_empty(a, b)
    status = lab.status()
    assert (status["state"], status["reason"]) == ("failed", f"a: its agent {end}")
    assert "the master" in host_of(status, "b")["reason"]
    lab.gpulaunch("stop")
    assert_nothing_left(a, b, c)


@pytest.mark.extended
def test_client_shutdown_ends_the_whole_cluster_once_its_jobs_have_ended(lab):
    hosts = lab.hosts("a", "b", gpus=1)
    start(lab, "a,b", "--workdir=~")
    lab.gpulaunch("submit", "--", "sh", "-c", "until [ -e gate ]; do sleep 0.05; done")

    lab.client(STRAYS + "client.run(leave_strays)\nclient.shutdown()")

    status = status_when(lab, lambda s: s["scheduler"]["state"] == "stopped", "the shutdown")
    assert status["jobs"]["counts"] == {"running": 1}
    (hosts[0].home / "gate").touch()
    assert_nothing_left(*hosts)
    assert not any(map(strays, hosts))
    status = lab.status()
    assert (status["state"], status["reason"]) == ("stopped", "the scheduler was shut down")


@pytest.mark.extended
@pytest.mark.safety
def test_a_host_that_is_cut_off_rejoins_and_no_crash_is_counted(lab):
    _, b = lab.hosts("a", "b", gpus=1)
    start(lab, "a,b")
    with Session(lab) as session:
        session("squares = client.map(lambda n: n**2, range(20)); wait(squares); None")
        with lab.partition("a", "b"):
            status = status_when(lab, "degraded", "status to notice")
            assert host_of(status, "b")["state"] == "unreachable"
            assert host_of(status, "b")["reason"] == "it cannot reach the master"
            b.process(status["workers"][1]["pid"]).kill()
            status = status_when(lab, lambda s: s["workers"][1]["state"] == "restarting", "its end")
            assert "after losing the scheduler" in status["workers"][1]["reason"]
            assert not b.gpu_contexts()

        status = status_when(lab, "running", "b to rejoin")
        assert status["workers"][1]["restarts"] == 1
        assert session("client.submit(sum, squares).result(60)") == 2470

        b.process(status["workers"][1]["pid"]).kill()
        session.await_replacement("b-gpu0", status["workers"][1]["pid"])
        assert lab.status()["workers"][1]["last_end"] == "was killed by SIGKILL"


@pytest.mark.extended
def test_a_host_gives_up_after_the_stated_time_and_add_brings_it_back(lab):
    _, b = lab.hosts("a", "b", gpus=1)
    start(lab, "a,b", "--silence-timeout=4s")

    with lab.partition("a", "b"):
        assert_nothing_left(b)
        status = lab.status()
        assert (status["state"], host_of(status, "b")["state"]) == ("degraded", "down")
        assert host_of(status, "b")["reason"] == "the master was out of reach for 4 s"

    lab.gpulaunch("add", "b")
    assert lab.status()["state"] == "running"


@pytest.mark.extended
def test_status_ends_in_time_at_whatever_stage_a_host_stalls(lab):
    _, cut, slow, frozen = lab.hosts("a", "cut", "slow", "frozen", gpus=1)
    start(lab, "a,cut,slow,frozen")
    (slow.home / ".bashrc").write_text("read -t 100 <> <(:)\n")
    find(frozen, "agent").suspend()

    with lab.partition(cut):
        status = lab.status()

    assert status["state"] == "degraded"
    assert [host["state"] for host in status["hosts"]] == ["up"] + ["unreachable"] * 3
    reasons = [host_of(status, name)["reason"] for name in ("cut", "slow")]
    assert reasons == ["no login within 8 s", "the login shell did not finish in 8 s"]
    (slow.home / ".bashrc").unlink()
    find(frozen, "agent").resume()
    status_when(lab, "running", "all to be back")
    lab.gpulaunch("stop", "--grace=0")
    slow.kill_processes()


@pytest.mark.extended
def test_hosts_that_are_all_slow_together_are_waited_for(lab):
    hosts = lab.hosts(*(f"h{number}" for number in range(9)))
    start(lab, "h[0-8]", "--nworkers=1")
    for host in hosts:
        (host.home / ".bashrc").write_text("read -t 9 <> <(:)\n")  # Longer than status waits.

    assert {host["state"] for host in lab.status()["hosts"]} == {"up"}

    for host in hosts:
        (host.home / ".bashrc").unlink()


def test_min_workers_starts_without_the_bad_hosts(lab, tmp_path):
    _, _, refusing, crashing = lab.hosts("a", "b", "c", "d", gpus=1)
    (refusing.home / ".ssh/authorized_keys").write_text("")
    preload = tmp_path / "picky.py"
    preload.write_text("import socket\nassert socket.gethostname() != 'd', 'd is unwell'\n")

    result = start(lab, "a,b,c,d", "--min-workers=50%", "--preload", preload)

    assert "c: left out" in result.stderr and "d: left out" in result.stderr
    assert "d is unwell" in result.stderr
    status = lab.status()
    assert (status["state"], [host["host"] for host in status["hosts"]]) == ("running", ["a", "b"])
    assert_nothing_left(refusing, crashing)


def test_too_few_workers_roll_back(lab):
    hosts = lab.hosts("a", "b", gpus=1)
    (hosts[1].home / ".ssh/authorized_keys").write_text("")

    result = start(lab, "a,b", "--min-workers=2", check=False)

    assert result.returncode == 1
    assert "2 workers are needed, but only 1 can be had" in result.stderr
    assert_nothing_left(*hosts)


@pytest.mark.extended
def test_run_says_when_no_worker_is_left(machine, tmp_path):
    (tmp_path / "picky.py").write_text("import os\nassert not os.path.exists('poison'), 'unwell'\n")
    script = (
        "import os; from distributed import Client\n"
        "Client().submit(lambda: (open('poison', 'w'), os._exit(1))).result()"
    )
    options = ["--hosts=localhost", "--nworkers=1", "--preload", tmp_path / "picky.py"]
    running = machine.spawn("run", *options, "--", "python", "-c", script)

    assert any("no worker is left" in line for line in running.stderr)
    assert any("AssertionError: unwell" in line for line in running.stderr)
    running.terminate()
    running.communicate(timeout=100)


@pytest.mark.extended
def test_status_warns_of_packages_that_changed_under_the_cluster(machine, tmp_path):
    for name in ("changed-1.0", "gone-1.0", "same-1.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    start(machine, "localhost", "--nworkers=1", f"--env=PYTHONPATH={tmp_path}")
    assert machine.status()["hosts"][0]["changed_packages"] == []

    (tmp_path / "changed-1.0.dist-info").rename(tmp_path / "changed-2.0.dist-info")
    (tmp_path / "gone-1.0.dist-info").rename(tmp_path / "new-1.0.dist-info")

    shown = machine.gpulaunch("status").stdout
    assert "packages changed after the start: changed 1.0 to 2.0, gone removed, new added" in shown


@pytest.mark.extended
def test_memory_terminate_can_be_turned_off(machine):
    off = {"DASK_DISTRIBUTED__WORKER__MEMORY__TERMINATE": "False"}
    start(machine, "localhost", "--nworkers=1", "--memory-limit=20MiB", env=off)

    assert machine.client("len(client.run(lambda: __import__('time').sleep(1)))") == 1

    (worker,) = machine.status()["workers"]
    assert worker["memory"] > worker["memory_limit"]
    assert (worker["state"], worker["restarts"]) == ("running", 0)
