"""`stop` leaves nothing of ours, and touches nothing else."""

import json
import sys

import pytest
from faults import (
    STRAYS,
    Session,
    assert_nothing_left,
    await_empty,
    find,
    is_alive,
    own_files,
    start,
    status_when,
    strays,
)
from lab import wait_until


def record_directory(lab):
    return lab.controller.home / ".local/state/gpulaunch/clusters/default"


def test_stop_removes_every_descendant_and_only_its_own_files(lab):
    hosts = lab.hosts("a", "b", gpus=1)
    for host in hosts:
        (host.home / "spill").mkdir()
        (host.home / "spill/thesis.txt").write_text("years of work")
    start(lab, "a,b", "--local-directory=~/spill", "--scheduler-file=scheduler.json")
    lab.client(STRAYS + "client.run(leave_strays)")
    assert [len(strays(host)) for host in hosts] == [3, 3]
    assert len(list((hosts[1].home / "spill").iterdir())) == 2

    lab.gpulaunch("stop")

    assert not any(map(strays, hosts))
    assert_nothing_left(*hosts)
    for host in hosts:
        assert [path.name for path in (host.home / "spill").iterdir()] == ["thesis.txt"]
    assert not list(record_directory(lab).glob("*.pem"))
    assert not (lab.controller.home / "scheduler.json").exists()


def test_stop_finds_every_descendant_after_the_agent_was_killed(lab):
    a = lab.host("a", gpus=1)
    start(lab, "a")
    (fork_server := find(a, "fork-server")).kill()  # It led the worker's session.
    wait_until(lambda: find(a, "fork-server") not in (None, fork_server), "a new fork server")
    lab.client("""
        def leave_strays():
            import subprocess
            stray = '''sh -c 'trap "" TERM; echo; exec /bin/sleep 86399' '''
            scripts = [f"exec {way} {stray}" for way in ("", "setsid", "env -i", "setsid env -i")]
            for script in [*scripts, f"env -i {stray} &"]:
                subprocess.Popen(script, shell=True, stdout=subprocess.PIPE).stdout.readline()
        client.run(leave_strays)
    """)
    agent = find(a, "agent")
    for process in agent.children():  # Or they would clean up by themselves.
        process.suspend()
    agent.kill()
    assert len(strays(a)) == 5

    lab.gpulaunch("stop")

    assert not strays(a)
    assert_nothing_left(a)


DAEMON = "eval $(ssh-agent) >/dev/null; setsid env -i /bin/sleep 86399 >&- 2>&- &"


@pytest.mark.extended
def test_what_setup_starts_lasts_as_long_as_the_cluster(lab):
    a = lab.host("a", gpus=1)
    lab.gpulaunch("check", "--hosts=a", "--setup", DAEMON)
    assert_nothing_left(a)
    assert lab.gpulaunch("check", "--hosts=a", "--setup", f"{DAEMON} false", check=False).returncode
    assert_nothing_left(a)

    start(lab, "a", "--no-dask", "--setup", DAEMON)
    asked = lab.gpulaunch("exec", "--", "ssh-add", "-l", check=False)
    assert "The agent has no identities" in asked.stdout
    lab.gpulaunch("stop")
    assert_nothing_left(a)


@pytest.mark.parametrize("end", ["stop", "kill the agent"])
@pytest.mark.extended
def test_a_tasks_shared_memory_is_removed(lab, end):
    a = lab.host("a", gpus=2)
    start(lab, "a")
    lab.client("""
        from multiprocessing.shared_memory import SharedMemory
        client.run(lambda: SharedMemory(create=True, size=100).name)
    """)
    assert len(list(a.path("/dev/shm").glob("psm_*"))) == 2

    lab.gpulaunch("stop") if end == "stop" else find(a, "agent").kill()

    await_empty(a)
    assert list(a.path("/dev/shm").glob("psm_*")) == []


@pytest.mark.extended
@pytest.mark.safety
def test_stop_spares_another_cluster_and_a_hand_started_worker(lab):
    a = lab.host("a")
    for name in ("default", "default2"):
        start(lab, "a", "--name", name, "--nworkers=1", "--protocol=tcp")
    other = lab.status("--name=default2")
    by_hand = ("worker", other["scheduler"]["address"], "--no-nanny", "--name=a-cpu0x")
    hand = a.popen(sys.executable, "-m", "dask", *by_hand)
    lab.client("client.wait_for_workers(2, 60)", name="default2")

    lab.gpulaunch("stop")

    assert hand.poll() is None
    assert lab.client("len(client.run(lambda: 1))", name="default2") == 2
    assert lab.status("--name=default2")["workers"][0]["pid"] == other["workers"][0]["pid"]
    hand.kill()


@pytest.mark.parametrize("rebooted", [False, True])
@pytest.mark.extended
@pytest.mark.safety
def test_stop_spares_processes_that_have_our_old_pids(lab, rebooted):
    a = lab.host("a", gpus=1)
    start(lab, "a")
    status = lab.status()
    pids = [
        status["hosts"][0]["agent_pid"],
        status["scheduler"]["pid"],
        status["workers"][0]["pid"],
    ]
    marker = {"_GPULAUNCH_RUN": find(a, "agent").environ()["_GPULAUNCH_RUN"]}
    a.reboot() if rebooted else a.kill_processes()
    heirs = []
    for pid in pids:
        # After a reboot not even the marker, kept in a saved environment say, makes one ours.
        script = f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid; sleep 600 >&- 2>&- & echo $!"
        wait_until(
            lambda pid=pid, script=script: (
                int(a.run("sh", "-c", script, env=marker if rebooted else None).stdout) == pid
            ),
            "the pid to be free",
        )
        heirs.append(a.process(pid))
    (manifest,) = a.path("/tmp").glob("gpulaunch-*/manifest.json")
    if rebooted:  # Pid and start time can both come again.
        started = int(a.path(f"/proc/{pids[0]}/stat").read_text().split()[21])
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"started": started}))
        assert "it was rebooted" in lab.status()["reason"]

    lab.gpulaunch("stop")

    assert all(map(is_alive, heirs))
    assert own_files(a) == []
    a.kill_processes()


@pytest.mark.extended
def test_stop_works_from_the_record_when_the_hostfile_has_changed(lab):
    hosts = lab.hosts("a", "b", "c", gpus=1)
    hostfile = lab.controller.home / "hostfile"
    hostfile.write_text("a\nb\n")
    lab.gpulaunch("start", hostfile, "--no-dask")
    hostfile.write_text("c\n")

    assert "nothing is left on a,b" in lab.gpulaunch("stop", hostfile).stdout

    assert_nothing_left(*hosts)


@pytest.mark.parametrize("content", [None, '{"format": 1, "name": "def'], ids=["lost", "corrupt"])
def test_stop_works_from_a_hostfile_without_a_record(lab, content):
    hosts = lab.hosts("a", "b", gpus=1)
    start(lab, "a,b", "--no-dask" if content else "--dask")
    record = record_directory(lab) / "record.json"
    record.unlink()
    if content:
        record.write_text(content)
        refused = lab.gpulaunch("stop", check=False)
        assert (refused.returncode, "gpulaunch stop HOSTFILE" in refused.stderr) == (1, True)

    lab.gpulaunch("stop", lab.hostfile("a\nb\n"))

    assert_nothing_left(*hosts)
    assert not record_directory(lab).exists()


@pytest.mark.extended
def test_stop_remembers_a_host_that_it_cannot_reach(lab):
    a, b, c = lab.hosts("a", "b", "c", gpus=1)
    start(lab, "a,b,c")

    with lab.partition(c):
        result = lab.gpulaunch("stop", check=False)
        assert result.returncode == 1
        assert "c: " in result.stderr and "may still run" in result.stderr
        assert_nothing_left(a, b)
        assert c.gpu_contexts() or find(c, "agent")
        assert lab.status()["state"] == "stopping"

    lab.gpulaunch("stop")
    assert_nothing_left(c)
    assert lab.status()["state"] == "stopped"


GATED = """
def gated(number):
    open(f"begun-{number}", "w").close()
    while not os.path.exists("gate"):
        time.sleep(0.02)
    open(f"done-{number}", "w").close()
    return number

futures = client.map(gated, range(5))
"""


def test_drain_waits_for_all_submitted_work(lab):
    a = lab.host("a", gpus=1)
    start(lab, "a", "--workdir=~")
    with Session(lab) as session:
        session(GATED)
        wait_until(lambda: list(a.home.glob("begun-*")), "a task to begin")
        stopping = lab.terminal("stop", "--drain", "--grace=0")
        stopping.expect("Waiting for submitted work")
        status = status_when(lab, "running", "the cluster to go on")
        assert status["tasks"]["running"] + status["tasks"]["waiting"] == 5

        (a.home / "gate").touch()

        stopping.expect("is stopped")
    assert (stopping.wait(), len(list(a.home.glob("done-*")))) == (0, 5)
    assert_nothing_left(a)


@pytest.mark.extended
def test_grace_0_waits_for_nothing_even_during_a_patient_stop(lab):
    a = lab.host("a", gpus=1)
    start(lab, "a", "--workdir=~")
    with Session(lab) as session:
        session(GATED)
        wait_until(lambda: list(a.home.glob("begun-*")), "a task to begin")
        patient = lab.spawn("stop", "--grace=1h")
        status_when(lab, "stopping", "the first stop to arrive")
        assert a.gpu_contexts()

        lab.gpulaunch("stop", "--grace=0")

        patient.communicate(timeout=100)
    assert (patient.returncode, list(a.home.glob("done-*"))) == (0, [])
    assert_nothing_left(a)
