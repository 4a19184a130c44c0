"""Other hosts in the same home, other users on the same host, and cleaners of /tmp."""

import json
import os
import shutil

import pytest
from faults import Session, assert_nothing_left, find, is_alive, own_files, start, status_when
from lab import wait_until


def run_directory(host):
    (manifest,) = (
        path
        for path in host.path("/tmp").glob("gpulaunch-*/manifest.json")
        if path.parent.lstat().st_uid == 0 and not path.parent.is_symlink()
    )
    return manifest.parent


@pytest.mark.extended
def test_hosts_that_share_a_home_and_even_a_tmp_do_not_collide(lab, tmp_path):
    a, b = lab.hosts("a", "b", gpus=1)
    for name in ("state", "spill", "tmp"):
        (tmp_path / name).mkdir()
    for host in (a, b):
        host.setenv(HOME=tmp_path / "state")
        host.run("mount", "--bind", tmp_path / "tmp", "/var/tmp")
    start(lab, "a,b", "--local-directory=~/spill")
    assert len(list(tmp_path.glob("state/spill/*"))) == 2
    logs = tmp_path / "state/.local/state/gpulaunch/logs/default"
    assert sorted(path.name for path in logs.iterdir()) == [".jobs", "a", "b"]
    # Show a's run directory to b, as a shared temporary directory would.
    twin = shutil.copytree(run_directory(a), tmp_path / "tmp/gpulaunch-a", ignore=sockets)

    lab.gpulaunch("remove", "b")
    lab.gpulaunch("add", "b")

    assert twin.exists()
    shutil.rmtree(twin)
    assert len(list(tmp_path.glob("state/spill/*"))) == 2
    lab.client("client.run(lambda dask_worker: print('I am', dask_worker.name))")
    for number, name in enumerate(["a-gpu0", "b-gpu0"]):
        lines = lab.gpulaunch("logs", "--worker", number, "--grep", "I am").stdout.splitlines()
        assert [line.split()[-1] for line in lines] == [name]
    lab.gpulaunch("stop")
    assert not list(tmp_path.glob("state/spill/*"))


def sockets(directory, names):
    return [name for name in names if name.endswith(".sock")]


@pytest.mark.extended
@pytest.mark.safety
def test_users_who_share_a_host_do_not_collide(lab, tmp_path):
    a = lab.host("a")
    a.add_user("ann")
    ann = {"XDG_STATE_HOME": tmp_path / "ann"}
    start(lab, "ann@a", "--nworkers=1", env=ann)
    hers = lab.status(env=ann)

    assert "earlier cluster" not in start(lab, "a", "--nworkers=1").stderr
    assert lab.status()["scheduler"]["address"] != hers["scheduler"]["address"]
    lab.gpulaunch("stop", "--hosts=a")

    after = lab.status(env=ann)
    assert (after["state"], after["workers"][0]["pid"]) == ("running", hers["workers"][0]["pid"])


def test_what_another_user_planted_is_neither_trusted_nor_in_the_way(lab):
    a = lab.host("a", gpus=1)
    other = a.add_user("mallory")
    start(lab, "a")
    manifest = json.loads((run_directory(a) / "manifest.json").read_text())
    lab.gpulaunch("stop")
    precious = a.home / "precious"
    precious.mkdir(0o700)
    victim = a.popen("sleep", "600")
    started = int(a.path(f"/proc/{a.pid_of(victim)}/stat").read_text().split()[21])
    forged = json.dumps(
        manifest | {"pid": a.pid_of(victim), "started": started, "scratch": str(precious)}
    )
    (precious / "manifest.json").write_text(forged)
    planted = a.path("/tmp/gpulaunch-planted")
    planted.mkdir(0o700)
    (planted / "manifest.json").write_text(forged)
    os.chown(planted, other.uid, -1)
    a.run("ln", "-s", precious, "/tmp/gpulaunch-link", user="mallory")

    assert "earlier cluster" not in start(lab, "a").stderr
    lab.gpulaunch("stop", "--hosts=a")

    assert victim.poll() is None
    assert (precious / "manifest.json").exists()
    assert own_files(a) == ["gpulaunch-link", "gpulaunch-planted"]
    victim.kill()


@pytest.mark.extended
def test_cleaning_of_tmp_does_not_cut_a_cluster_off(lab):
    hosts = lab.hosts("a", "b", gpus=1)
    start(lab, "a,b")
    before = lab.status()["workers"]
    # systemd-tmpfiles passes over a directory that is locked.
    directory = "/tmp/" + run_directory(hosts[0]).name
    assert hosts[0].run("flock", "--nonblock", directory, "true", check=False).returncode == 1

    for host in hosts:
        for name in own_files(host):
            shutil.rmtree(host.path("/tmp") / name, ignore_errors=True)

    status = lab.status()
    assert status["state"] == "running"
    assert [each["pid"] for each in status["workers"]] == [each["pid"] for each in before]
    find(hosts[1], "fork-server").kill()
    lab.gpulaunch("restart")
    assert lab.client("client.submit(abs, -3, workers=['b-gpu0']).result()") == 3
    lab.gpulaunch("stop")
    assert_nothing_left(*hosts)


@pytest.mark.extended
def test_a_directory_that_is_taken_after_cleaning_is_given_up(lab):
    a = lab.host("a", gpus=1)
    other = a.add_user("mallory")
    start(lab, "a")
    old, agent, fork_server = run_directory(a), find(a, "agent"), find(a, "fork-server")
    with Session(lab) as session:
        pid = session.workers()["a-gpu0"]
        agent.suspend()  # It would mend the directory first.
        shutil.rmtree(old)
        old.mkdir()
        os.chown(old, other.uid, -1)
        # An agent imports shutil only when it stops.
        (old / "shutil.py").write_text("open(__file__ + '.ran', 'w')")
        agent.resume()

        session.await_replacement("a-gpu0", pid)
        status_when(lab, "running", "the cluster to be whole")
        paths = session(
            "on('a-gpu0', lambda: sys.path) + client.run_on_scheduler(lambda: sys.path)"
        )

    assert not any(old.name in path for path in paths)
    wait_until(lambda: not is_alive(fork_server), "the old fork server to end")
    assert "is idle" in lab.gpulaunch("stack").stdout
    lab.gpulaunch("stop")
    assert own_files(a) == [old.name] and os.listdir(old) == ["shutil.py"]
