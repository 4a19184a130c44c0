"""No command ends work that its user did not name."""

import pytest
from faults import assert_nothing_left, start, status_when
from lab import wait_until

GATED = "until [ -e gate ]; do sleep 0.05; done; touch finished"


@pytest.fixture(scope="module")
def hosts(module_lab):
    return module_lab.hosts("a", "b", gpus=1)


@pytest.fixture
def lab(module_lab, hosts):
    yield module_lab
    module_lab.stop_and_check()
    for name in ("gate", "finished"):
        (hosts[1].home / name).unlink(missing_ok=True)


def refusal(lab, *arguments):
    result = lab.gpulaunch(*arguments, check=False)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.extended
@pytest.mark.safety
def test_stop_ends_only_the_run_in_its_record(lab, tmp_path):
    ours, theirs = ({"XDG_STATE_HOME": tmp_path / name} for name in ("ours", "theirs"))
    start(lab, "a", "--no-dask", "--idle-timeout=0.1s", env=ours)
    assert_nothing_left(lab["a"])
    start(lab, "b,a", "--no-dask", env=theirs)

    # Hosts that come from a variable or a config file do not name the other cluster either.
    for env in (ours, ours | {"GPULAUNCH_HOSTS": "a,b"}):
        stopped = lab.gpulaunch("stop", env=env)
        assert "another cluster named 'default'" in stopped.stderr
        assert "gpulaunch stop HOSTFILE" in stopped.stderr
    assert lab.status(env=theirs)["state"] == "running"

    nowhere = {"XDG_STATE_HOME": tmp_path / "nowhere"}
    for command in ("status", "stop"):
        said = lab.gpulaunch(command, env=nowhere, check=False)
        assert "this machine knows of no cluster named 'default'" in said.stdout + said.stderr
    assert "of this name runs there" in lab.gpulaunch("check", "--hosts=a", env=nowhere).stdout
    lab.gpulaunch("stop", "--hosts=a,b", env=ours)
    assert_nothing_left(lab["a"], lab["b"])


@pytest.mark.extended
@pytest.mark.safety
def test_a_new_start_spares_a_strangers_cluster_on_a_host_of_its_old_record(lab, tmp_path):
    theirs = {"XDG_STATE_HOME": tmp_path}
    start(lab, "b", "--idle-timeout=0.1s")
    assert_nothing_left(lab["b"])
    start(lab, "b", env=theirs)

    start(lab, "a")

    assert lab.status(env=theirs)["state"] == "running"


def test_a_job_keeps_its_cluster_from_start_remove_and_drain(lab):
    start(lab, "a,b", "--workdir=~")
    lab.gpulaunch("exec", "--host=b", "--detach", "--", "sh", "-c", GATED)

    assert "is running job 1 (`sh -c 'until [ -e gate ]" in refusal(lab, "start", "--hosts=a,b")
    assert "would end job 1" in refusal(lab, "remove", "b")
    assert lab.status()["jobs"]["counts"] == {"running": 1}
    stopping = lab.spawn("stop", "--drain")
    assert any("waiting for job 1 (`sh -c" in line for line in stopping.stderr)

    (lab["b"].home / "gate").touch()

    assert stopping.wait(100) == 0
    assert (lab["b"].home / "finished").exists()


@pytest.mark.extended
def test_a_job_keeps_its_cluster_from_the_idle_timeout(lab):
    start(lab, "a,b", "--workdir=~", "--idle-timeout=10s")
    running = lab.spawn("exec", "--host=b", "--", "sh", "-c", GATED)
    began = status_when(lab, lambda status: status["jobs"]["shown"], "the job")["uptime"]

    status = status_when(lab, lambda s: (s["uptime"] or 1e9) > began + 11, "the timeout to pass")

    assert status["state"] == "running"
    (lab["b"].home / "gate").touch()
    assert running.wait(100) == 0
    assert_nothing_left(lab["a"], lab["b"])
    status = lab.status()
    assert (status["state"], status["reason"]) == ("stopped", "it was idle for 10 s")


def test_stop_names_the_jobs_that_it_ends_and_keeps_their_output(lab):
    start(lab, "a", "--no-dask")
    script = "import time; print('epoch 1'); time.sleep(600)"
    lab.gpulaunch("exec", "--detach", "--", "python", "-c", script)
    wait_until(lambda: "epoch 1\n" in lab.gpulaunch("logs", "--host=a").stdout, "its output")

    assert "the stop ended job 1 (`python -c" in lab.gpulaunch("stop").stderr
    assert "python was killed by SIGTERM" in lab.gpulaunch("logs", "--host=a").stdout


@pytest.mark.extended
def test_the_end_of_run_rolls_back_an_add_that_is_under_way(lab):
    (lab.controller.home / "slow.py").write_text(
        "import os, time\nif os.uname()[1] == 'b': open('/tmp/here', 'w'); time.sleep(600)"
    )
    options = ["--hosts=a", "--name=default", "--preload=slow.py"]
    running = lab.spawn("run", *options, "--", "sh", "-c", "echo up; exec sleep 600")
    assert running.stdout.readline() == "up\n"
    adding = lab.spawn("add", "b")
    wait_until(lab["b"].path("/tmp/here").exists, "the add to be under way")

    running.terminate()

    assert "`gpulaunch stop` was run" in adding.communicate(timeout=100)[1]
    running.communicate(timeout=100)
    assert lab.status()["state"] == "stopped"
    assert_nothing_left(lab["a"], lab["b"])
