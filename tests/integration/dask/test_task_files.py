"""A path in a task means what it means to the task's client, with the real zarr and Parquet."""

import json
import subprocess
import textwrap

import pandas as pd
import pytest
import zarr
from bare_hosts import write_files
from directory_helpers import Project
from faults import status_when
from lab import wait_until

ADVICE = ("gpulaunch exec", "--on-master", "gpulaunch put", "--shared")
PRELUDE = """
import glob, json, os, pathlib, shutil, sys, tempfile
import dask.array as da, distributed, gpulaunch

def read(path):
    return pathlib.Path(path).read_text()

def write(path):
    pathlib.Path(path).write_text("from a task")

def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def in_task(function, *arguments):
    return outcome(client.submit(function, *arguments, pure=False, workers="b-gpu0").result)
"""


@pytest.fixture(scope="module")
def lab(module_lab):
    lab = module_lab
    lab.hosts("a", "b", gpus=1)
    lab.project = lab.controller.home / "project"
    files = {"config.txt": "synced", ".gitignore": "data\n*.zarr\nout\n", "data/x.txt": "put"}
    write_files(lab.project, files)
    flags = "--hosts=a,b", "--sync-dir=.", "--workdir=/tmp", "--shared=out"
    lab.gpulaunch("start", *flags, cwd=lab.project)
    lab.gpulaunch("put", "data", cwd=lab.project)
    return lab


def script(connect, code):
    return f"{PRELUDE}\nclient = {connect}\n{textwrap.dedent(code)}\nprint(json.dumps(found))"


def at_home(lab, code, cwd=None):
    command = "python", "-c", script("gpulaunch.connect()", code)
    return json.loads(lab.controller.run(*command, cwd=cwd or lab.project).stdout)


def job_command(code):
    return "--", "python", "-c", script("distributed.Client()", code)


def is_refusal(text):
    return text.startswith("RuntimeError: A task on") and all(each in text for each in ADVICE)


def test_a_task_neither_writes_nor_misses_a_file_of_its_clients_machine(lab):
    found = at_home(
        lab,
        """
        import multiprocessing, xarray, zarr

        async def read_in_a_coroutine(path):
            return read(path)

        def read_in_a_fork(path):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(pathlib.Path(path).read_text)

        ones = da.ones(1600, chunks=100)
        found = {}
        for place in ("", os.path.abspath("inner"), "/tmp", "out"):
            written, local = (os.path.join(place, name) for name in ("w.zarr", "r.zarr"))
            found[written] = outcome(ones.to_zarr, written)
            zarr.save_array(local, ones.compute())
            found[local] = outcome(da.from_zarr(local).sum().compute)
        found["xarray"] = outcome(xarray.Dataset({"x": ("i", ones)}).to_zarr, "x.zarr")
        found["glob"] = in_task(glob.glob, "r.zarr/*")
        found["as zarr 2 looks"] = in_task(os.path.isfile, "r.zarr/0")
        found["exists"] = in_task(lambda: pathlib.Path("/tmp/r.zarr").exists())
        found["listing"] = in_task(os.listdir)
        found["write"] = in_task(write, "new.txt")
        found["write put"] = in_task(write, "data/x.txt")
        found["nested"] = in_task(lambda: distributed.get_client().submit(
            write, "/tmp/r.zarr/x", workers="a-gpu0").result())
        open("config.txt", "w").write("edited")
        found["stale"] = in_task(read, "config.txt")
        found["stale, in a coroutine"] = in_task(read_in_a_coroutine, "config.txt")
        found["stale, in a fork"] = in_task(read_in_a_fork, "config.txt")
        os.remove("config.txt")
        found["deleted"] = in_task(read, "config.txt")
        found["deleted, looked for"] = in_task(os.path.exists, "config.txt")
        open("config.txt", "w").write("synced")
        """,
    )
    assert {name: text for name, text in found.items() if not is_refusal(str(text))} == {}


def test_a_task_still_has_the_code_the_data_and_its_hosts_own_files(lab):
    found = at_home(
        lab,
        """
        def scratch():
            cache = pathlib.Path("~/.cache/library").expanduser()
            cache.mkdir(parents=True)
            with tempfile.TemporaryDirectory() as folder:
                for path in (f"{folder}/a", cache / "b", "/tmp/c", "out/d"):
                    write(path)
            return read("out/d")

        found = [in_task(read, name) for name in ("config.txt", "data/x.txt", "absent")]
        found.append(in_task(scratch))
        found.append(in_task(os.path.exists, "absent"))
        found.append(in_task(lambda: shutil.copy2("config.txt", "/tmp/copy") and read("/tmp/copy")))
        """,
    )
    absent = "FileNotFoundError: [Errno 2] No such file or directory: 'absent'"
    assert found == ["synced", "put", absent, "from a task", False, "synced"]


def test_an_import_that_the_workers_loop_waits_for_can_look_for_files(lab):
    module = """
        import os, sys, threading, time

        def is_awaited():
            frame = sys._current_frames()[threading.main_thread().ident]
            return frame.f_code.co_name == "acquire"

        while os.uname().nodename == "b" and not is_awaited():
            time.sleep(0.01)
        HAS_ROCM = os.path.exists("/opt/rocm")

        def answer():
            return 42
    """
    write_files(lab.project, {"library.py": textwrap.dedent(module)})
    code = """
        import library, time
        importing = client.submit(lambda: __import__("library").HAS_ROCM, workers="b-gpu0")
        while not any(client.run(lambda: "library" in sys.modules).values()):
            time.sleep(0.01)
        unpickled_in_the_loop = client.submit(library.answer, workers="b-gpu0")
        found = [importing.result(30), unpickled_in_the_loop.result(30)]
    """
    assert at_home(lab, code) == [False, 42]


@pytest.mark.extended
def test_a_question_to_the_client_waits_out_an_outage(lab, tmp_path):
    code = f"""
        def read_once_cut_off():
            os.system("touch {tmp_path}/begun")
            os.system("until [ -e {tmp_path}/cut ]; do sleep 0.02; done")
            return read("config.txt")

        open("config.txt", "w").write("edited")
        found = in_task(read_once_cut_off)
        open("config.txt", "w").write("synced")
    """
    command = "python", "-c", script("gpulaunch.connect()", code)
    with lab.controller.popen(*command, cwd=lab.project, stdout=subprocess.PIPE) as client:
        wait_until((tmp_path / "begun").exists, "the task to begin")
        with lab.partition("a", "b"):
            (tmp_path / "cut").touch()
            status_when(lab, "degraded", "status to notice")
        assert "of which this host has another version" in client.communicate(timeout=120)[0]


def test_on_a_shared_disk_it_simply_works(lab, tmp_path):
    (tmp_path / "here").mkdir()
    code = f"""
        found = []
        for path in ("relative.zarr", {str(tmp_path / "absolute.zarr")!r}):
            da.ones(1600, chunks=100).to_zarr(path)
            found.append(float(da.from_zarr(path).sum().compute()))
    """
    assert at_home(lab, code, cwd=tmp_path / "here") == [1600, 1600]
    assert zarr.load(tmp_path / "here/relative.zarr").sum() == 1600
    assert not list(tmp_path.rglob(".gpulaunch*"))


def test_two_jobs_with_one_task_never_get_each_others_file(lab):
    code = """
        open("mine.txt", "w").write(sys.argv[1])
        found = [outcome(client.submit(read, name).result) for name in ("config.txt", "data/x.txt")]
        held = [client.submit(read, name) for name in ("config.txt", "data/x.txt", "mine.txt")]
        found += [outcome(held[-1].result), in_task(read, "mine.txt")]
        distributed.Event(sys.argv[1]).set()
        distributed.Event("second").wait()
    """
    first = lab.spawn("exec", *job_command(code), "first", cwd=lab.project)
    wait = f"distributed.Event('first').wait()\n{textwrap.dedent(code)}"
    second = lab.gpulaunch("exec", *job_command(wait), "second", cwd=lab.project)
    assert json.loads(first.communicate(timeout=60)[0]) == ["synced", "put", "first", "first"]
    *shared, same_task, own = json.loads(second.stdout)
    assert (shared, own) == (["synced", "put"], "second")
    assert "is also a task of another client" in same_task


ROUND_TRIP = """
import dask.array as da, dask.dataframe as dd, distributed, xarray

with distributed.Client() as client:
    client.get_task_stream()
    frame = dd.read_parquet("input")
    for factor in (1, 2):
        (frame * factor).to_parquet("result/parquet", overwrite=True)
    ones = da.ones(1600, chunks=100)
    ones.to_zarr("result/a.zarr")
    xarray.Dataset({"x": ("i", ones)}).to_zarr("result/x.zarr", consolidated=False)
    print(dd.read_parquet("result/parquet").x.sum().compute())
    print(da.from_zarr("result/a.zarr").sum().compute())
    print(float(xarray.open_zarr("result/x.zarr", consolidated=False).x.sum()))
    print(len({each["worker"] for each in client.get_task_stream()}))
"""


def round_trip(lab, kind, disk, *flags, **options):
    project = Project(lab, kind, disk=disk, gpus=1)
    project.write({"work.py": ROUND_TRIP, ".gitignore": "input\n"})
    (project.directory / "input").mkdir()
    for part in range(8):
        pd.DataFrame({"x": [1] * 1000}).to_parquet(project.directory / f"input/{part}.parquet")
    flags = *flags, "--dask", "--on-master", "--put=input", "--get=result"
    ran = project.start(*flags, "--", "python", "work.py", command="run", **options)
    return ran, project.directory / "result"


@pytest.mark.parametrize(
    "kind",
    [
        "fuse",
        *(pytest.param(k, marks=pytest.mark.extended) for k in ("other-users", "shared-disk")),
    ],
)
def test_parquet_and_zarr_are_written_read_back_and_fetched_in_one_run(module_lab, kind, tmp_path):
    flags = [] if kind == "shared-disk" else ["--workdir=/tmp"]
    ran, result = round_trip(module_lab, kind, tmp_path, *flags)
    assert ran.stdout.split() == ["16000", "1600.0", "1600.0", "2"]
    assert pd.read_parquet(result / "parquet").x.tolist() == [2] * 8000
    assert zarr.load(result / "a.zarr").sum() == 1600


@pytest.mark.extended
@pytest.mark.safety
def test_on_a_host_that_cannot_mount_the_task_fails_and_says_why(module_lab):
    ran, _ = round_trip(module_lab, "no-fuse", None, "--workdir=/tmp", check=False)
    assert ran.returncode == 1
    assert "This host cannot see the job's directory" in ran.stderr and "fuse" in ran.stderr.lower()


@pytest.mark.extended
def test_where_homes_differ_the_task_fails_and_names_workdir(lab):
    write_files(lab.controller.home / "homes", {"config.txt": ""})
    flags = "--hosts=a,b", "--sync-dir=.", "--on-master", "--devices=all"
    code = "found = in_task(write, os.path.abspath('result'))"
    ran = lab.gpulaunch("run", *flags, *job_command(code), cwd=lab.controller.home / "homes")
    assert "Start the cluster with a --workdir" in json.loads(ran.stdout)
