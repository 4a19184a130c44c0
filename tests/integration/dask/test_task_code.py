"""Tasks run the code that their client has."""

import subprocess

import pytest
from bare_hosts import write_files
from lab import wait_until

SCRIPT = """
import os, sys
import distributed, gpulaunch, model

def versions():
    tasks = [client.submit(model.version, workers=w, pure=False) for w in client.nthreads()]
    print(*sorted(set(client.gather(tasks))), flush=True)

client = distributed.Client() if "DASK_SCHEDULER_ADDRESS" in os.environ else gpulaunch.connect()
versions()
while "--stay" in sys.argv and sys.stdin.readline():
    client.wait_for_workers(2)
    versions()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture(scope="module")
def lab(module_lab):
    lab = module_lab
    lab.hosts("a", "b", gpus=1)
    lab.project = lab.controller.home / "project"
    write_files(lab.project, {"main.py": SCRIPT, "tools/main.py": SCRIPT})
    edit(lab, "first")
    edit(lab, "tool", "tools/model.py")
    gpulaunch(lab, "start", "--hosts=a,b", "--sync-dir=.", "--workdir=/tmp")
    return lab


def edit(lab, version, path="model.py"):
    write_files(lab.project, {path: f"def version(): return {version!r}"})


def gpulaunch(lab, *arguments, **options):
    return lab.gpulaunch(*arguments, cwd=lab.project, **options)


def python(lab, *arguments, **options):
    return lab.controller.run("python", *arguments, cwd=lab.project, **options)


def pids(lab):
    return [worker["pid"] for worker in lab.status()["workers"]]


def test_idle_workers_are_renewed_for_each_kind_of_client(lab):
    edit(lab, "connect")
    assert python(lab, "main.py").stdout == "connect\n"
    edit(lab, "exec")
    assert gpulaunch(lab, "exec", "--", "python", "main.py").stdout == "exec\n"
    edit(lab, "env")
    line = 'eval "$(gpulaunch env)"; python main.py'
    plain = lab.controller.run("sh", "-c", line, cwd=lab.project)
    assert (plain.stdout, plain.stderr) == ("env\n", "")
    before = pids(lab)
    assert python(lab, "main.py").stdout == "env\n"
    assert pids(lab) == before
    assert python(lab, "tools/main.py").stdout == "tool\n"


def test_a_job_keeps_its_code_while_others_share_fail_or_wait(lab):
    edit(lab, "old")
    holder = lab.spawn("exec", "--", "python", "main.py", "--stay", cwd=lab.project, **PIPES)
    assert holder.stdout.readline() == "old\n"
    write_files(lab.project, {"result.csv": "1", "main.log": "more"})
    assert python(lab, "main.py").stdout == "old\n"

    edit(lab, "new")
    refused = python(lab, "main.py", check=False)
    assert "StateError" in refused.stderr and "are in use by job" in refused.stderr
    refused = gpulaunch(lab, "exec", "--", "python", "main.py", check=False)
    assert refused.returncode == 1 and "are in use by job" in refused.stderr
    job = gpulaunch(lab, "submit", "--", "python", "main.py").stdout.strip()
    wait_until(lambda: "waits for its turn" in gpulaunch(lab, "logs", "--job", job).stdout, "it")

    gpulaunch(lab, "sync")
    assert "keep the code of job" in gpulaunch(lab, "restart").stderr
    assert holder.communicate("again\n", timeout=60)[0] == "old\n"
    gpulaunch(lab, "wait", job)
    assert "\nnew\n" in gpulaunch(lab, "logs", "--job", job).stdout


def test_restart_gives_a_client_that_stays_its_edits(lab):
    edit(lab, "before")
    notebook = lab.controller.popen("python", "main.py", "--stay", cwd=lab.project, **PIPES)
    assert notebook.stdout.readline() == "before\n"
    edit(lab, "after")
    gpulaunch(lab, "restart")
    assert notebook.communicate("again\n", timeout=60)[0] == "after\n"


def test_a_client_in_another_copy_of_the_project_is_refused(lab):
    other = lab.controller.home / "worktree"
    write_files(other, {"main.py": SCRIPT, "model.py": "def version(): return 'other'"})
    refused = lab.controller.run("python", "main.py", cwd=other, check=False)
    assert f"this client has {other}/model.py, but its tasks would run" in refused.stderr


@pytest.mark.extended
@pytest.mark.safety
def test_a_host_that_joins_gets_the_code_of_the_other_workers(lab):
    edit(lab, "joined")
    assert python(lab, "main.py").stdout == "joined\n"
    lab.host("c", gpus=1)
    gpulaunch(lab, "add", "c", "--start-timeout=40")
    assert python(lab, "main.py").stdout == "joined\n"
    gpulaunch(lab, "remove", "c")


RARER = """
import os, time
import dask.array as da, distributed, gpulaunch, model

def error_of(future):
    return str(future.exception())

def wait_and_read(event, path):
    distributed.Event(event).set()
    distributed.Event("both").wait()
    return open(path).read()

if __name__ == "__main__":
    options = {"sync_dir": ".", "nanny": True, "nthreads": 2, "devices": "all"}
    with gpulaunch.Cluster(["b"], **options) as cluster, distributed.Client(cluster) as client:
        print(client.submit(model.version).result())
        print(da.ones((40, 40), chunks=(40, 4)).rechunk((4, 40), method="p2p").sum().compute())
        print("cannot write" in error_of(client.submit(open, "new", "w")))

        one = client.submit(wait_and_read, "one", "model.py")
        distributed.Event("one").wait()
        os.chdir("tools")
        other = client.submit(lambda: distributed.Event("both").set() or time.sleep(1))
        print("--nthreads 1" in error_of(one))
        print("tool" in client.submit(wait_and_read, "two", "model.py").result())
"""


@pytest.mark.extended
def test_the_oldest_dask_under_nannies_with_a_shuffle_and_two_directories(lab, oldest_python):
    edit(lab, "oldest")
    write_files(lab.project, {"rarer.py": RARER})
    ran = lab.controller.run(oldest_python, "rarer.py", cwd=lab.project)
    assert ran.stdout.split() == ["oldest", "1600.0", "True", "True", "True"]


@pytest.mark.extended
def test_a_client_introduces_itself_through_a_tunnel_and_to_a_new_scheduler(lab):
    edit(lab, "tunnelled")
    with lab.partition(lab.controller, "a", port=8786):
        notebook = lab.controller.popen("python", "main.py", "--stay", cwd=lab.project, **PIPES)
        assert notebook.stdout.readline() == "tunnelled\n"
        old = lab.status()["scheduler"]["pid"]
        lab["a"].process(old).kill()
        wait_until(lambda: lab.status()["scheduler"]["pid"] not in (old, None), "a new scheduler")
        wait_until(lambda: lab.status()["clients"], "the client to come back")
        assert notebook.communicate("again\n", timeout=60)[0] == "tunnelled\n"
