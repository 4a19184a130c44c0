"""A project on hosts: jobs' directories, what was put, and what `get` and `clean` make of them."""

import hashlib
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from bare_hosts import read_files, write_files

from gpulaunch.base.rpc import RemoteError
from gpulaunch.cluster.host.agent.coordinator import Coordinator
from gpulaunch.files.host import batches, cleaning, disk, outputs
from gpulaunch.files.host.checkout import Checkout
from gpulaunch.files.host.code import SyncedCode
from gpulaunch.files.host.source import WrittenFiles
from gpulaunch.files.host.store import ObjectStore, ObjectWriter
from gpulaunch.files.tree.manifest import make_manifest
from gpulaunch.files.tree.scan import Scanner

CODE = {"train.py": "1", "pkg/a.py": "a", "pkg/deep/b.py": "b", "config/c": "c"}


class Project:
    """The agents of a master `a` and of a host `b`."""

    def __init__(self, root):
        self.root = root
        self.versions = 0

    async def start(self):
        self.snapshot = await self.send(CODE, ".objects")
        master = Coordinator.__new__(Coordinator)
        master.members = []
        self.a = SyncedCode(master, "a", self.assignment("a"))
        self.a.source._files_of = lambda host: WrittenFiles()
        self.b = SyncedCode(SimpleNamespace(), "b", self.assignment("b"))
        self.b._master = lambda: self.a.source
        for agent in (self.a, self.b):
            await agent.open()

    def path(self, host):
        return self.root / host / f"gpulaunch-projects-{os.getuid()}/project-41c917e1"

    def assignment(self, host):
        return {
            "project": str(self.path(host)),
            "workdir": f"{self.path(host)}/default/work",
            "jobs_directory": f"{self.path(host)}/default/jobs/run",
            "snapshot": self.snapshot,
            "is_used_by_workers": False,
        }

    async def send(self, files, store):
        """To the master."""
        self.versions += 1
        write_files(source := self.root / f"version-{self.versions}", files)
        is_data = store != ".objects"
        manifest = await make_manifest(Scanner().scan(str(source)), source, keeps_times=is_data)
        (store := ObjectStore(self.path("a") / store)).create()
        while missing := store.missing(manifest.digest):
            writer = ObjectWriter(store, missing)
            async for batch in batches.pack(manifest.objects(dict.fromkeys(missing, 0))):
                writer.write(batch.data)
        return manifest.digest

    async def put(self, name, files, hosts=None):
        manifest = await self.send(files, ".put/objects")
        layer = {"name": name, "manifest": manifest, "hosts": hosts, "time": time.time()}
        await self.a.change_put_data([layer], [])
        for agent in (self.a, self.b):
            await agent.update_put_data()

    async def open(self, job, agent=None, snapshot=None):
        return Path(await (agent or self.a).open_job(job, snapshot or self.snapshot))

    async def stop(self):
        return [await agent.close() for agent in (self.a, self.b)]

    def clean(self, **scope):
        """Returns what was there."""
        request = {
            "label": "a",
            "cache_directories": [],
            "workdirs": [str(self.root / "a")],
            "put_directories": [],
            "log_directories": [],
            "project": self.path("a").name,
            "cluster": None,
            "results": False,
            "all_projects": False,
            "older_than": None,
        } | scope
        items = cleaning.list_kept(request)
        assert cleaning.remove_kept(request, [i for i in items if i["state"] == "unused"]) == []
        return items


@pytest.fixture
async def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(disk, "mount_read_only", lambda directory: False)  # As in a container.
    return Project(tmp_path)


def written(directory):
    return sorted(name for name, _ in Checkout(directory).written())


async def test_an_ended_job_keeps_only_its_results_and_hands_on_its_copy(project):
    await project.start()
    first = await project.open(1)
    inodes = [(first / name).stat().st_ino for name in ("train.py", "pkg/deep/b.py")]
    before = (first / "config/c").stat()
    time.sleep(0.02)  # The kernel's clock ticks.
    write_files(first, {"pkg/log": "mine", "config/c": "C", "pkg/__pycache__/a.pyc": ""})
    os.utime(first / "config/c", ns=(before.st_atime_ns, before.st_mtime_ns))
    (first / "pkg/a.py").unlink()
    await project.a.close_job(1)
    assert read_files(first) == {"pkg/log": "mine", "config/c": "C"}

    second = await project.open(2)
    assert read_files(second) == CODE and written(second) == []
    assert [(second / name).stat().st_ino for name in ("train.py", "pkg/deep/b.py")] == inodes
    await project.a.close_job(2)
    edited = {"train.py": "2", "config": "a file now"}
    third = await project.open(3, snapshot=await project.send(edited, ".objects"))
    assert read_files(third) == edited and written(third) == []

    assert read_files(await project.open(1)) == CODE | {"pkg/log": "mine", "config/c": "C"}
    assert await project.stop() == [True, False]
    assert sorted(read_files(project.path("a") / "default/jobs/run/1")) == ["config/c", "pkg/log"]
    assert not list(project.path("a").rglob("train.py"))


async def test_a_running_job_keeps_the_data_that_it_began_with(project):
    await project.start()
    await project.put("data", {"data/rows": "1", "data/dropped": "1", "data/sub/x": "1"})
    running = await project.open(1)
    await project.put("data", {"data/rows": "2", "data/sub/x": "1"})
    await project.put("data/sub", {"data/sub/y": "only b"}, hosts=["b"])

    assert read_files(running / "data") == {"rows": "1", "dropped": "1", "sub/x": "1"}
    assert read_files(await project.open(1, project.b) / "data") == read_files(running / "data")
    assert read_files(await project.open(2) / "data") == {"rows": "2", "sub/x": "1"}
    other = await project.open(2, project.b)
    assert read_files(other / "data") == {"rows": "2", "sub/y": "only b"}
    assert os.readlink(other / "data") == os.readlink(running.with_name("2") / "data")
    assert not any(each.stat().st_mode & 0o222 for each in (other / "data").rglob("*"))
    assert written(running) == []

    project.a.forget_ended_jobs([])
    await project.a.close_job(1)
    assert not list(project.path("a").rglob("dropped"))
    await project.stop()


async def test_data_that_root_has_changed_reaches_no_other_job(project, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    await project.start()
    await project.put("data", {"data/rows": "1"})
    for job, agent in ((1, project.b), (2, project.a)):
        rows = await project.open(job, agent) / "data/rows"
        rows.chmod(0o644)
        rows.write_text("2")
        assert await agent.changed_data(job) == ["data"]
        if agent is project.b:
            assert read_files(await project.open(3, agent) / "data") == {"rows": "1"}
    with pytest.raises(RemoteError, match="data, which was put, is no longer whole"):
        await project.open(4)
    await project.stop()


async def test_a_host_that_was_put_a_later_version_says_so(project):
    await project.start()
    await project.put("data", {"data/rows": "1"})
    later = {"name": "data", "manifest": "another", "hosts": None, "time": time.time()}
    await project.b.change_put_data([later], [])
    assert await project.b.update_put_data() == ["data"]
    await project.stop()


async def test_hosts_exchange_what_they_wrote_and_keep_their_own(project):
    await project.start()
    on_a, on_b = await project.open(1), await project.open(1, project.b)
    write_files(on_a, {"ckpt/0": "1", "ckpt/old": "1", "log": "a"})
    write_files(on_b, {"ckpt/1": "1", "log": "b"})
    (on_a / "latest").symlink_to(on_a / "ckpt")
    await project.b.copy_job_files(1, "a", str(on_a))
    write_files(on_a, {"ckpt/0": "22"})
    (on_a / "ckpt/old").unlink()

    await project.b.copy_job_files(1, "a", str(on_a))
    await project.a.copy_job_files(1, "b", str(on_b))

    assert read_files(on_a / "ckpt") == read_files(on_b / "ckpt") == {"0": "22", "1": "1"}
    assert ((on_b / "log").read_text(), os.readlink(on_b / "latest")) == ("b", "ckpt")
    assert (written(on_a), written(on_b)) == (["ckpt/0", "latest", "log"], ["ckpt/1", "log"])
    await project.stop()


async def test_an_input_whose_hosts_differ_on_a_file_is_refused(project):
    await project.start()
    on_a, on_b = await project.open(1), await project.open(1, project.b)
    write_files(on_a, {"parts/0": "0", "log": "from a"})
    write_files(on_b, {"parts/1": "1", "log": "from host b"})
    directories = {"a": str(on_a), "b": str(on_b)}
    merged = await project.open(2)

    for host in directories:
        await project.a.copy_input(2, host, directories, "parts", "")
    assert read_files(merged / "parts") == {"0": "0", "1": "1"}

    await project.a.copy_input(2, "a", directories, "", "")
    with pytest.raises(RemoteError, match="another of its hosts has its own log"):
        await project.a.copy_input(2, "b", directories, "", "")
    await project.stop()


async def test_a_job_that_moves_takes_its_inputs_and_its_results(project):
    await project.start()
    earlier, on_a = await project.open(1), await project.open(2)
    write_files(earlier, {"out/input": "in", "other": "not asked for"})
    assert await project.a.copy_input(2, "a", {"a": str(earlier)}, "out", "job-1") == 1
    write_files(on_a, {"ckpt": "new"})
    write_files(on_b := await project.open(2, project.b), {"ckpt": "stale"})

    await project.b.copy_job_files(2, "a", str(on_a), is_move=True)

    assert read_files(on_b) == CODE | {"ckpt": "new", "job-1/out/input": "in"}
    assert written(on_b) == ["ckpt"]
    await project.stop()


async def test_clean_takes_results_only_when_told_and_names_the_unfetched(project):
    await project.start()
    await project.put("data", {"data/rows": "1"})
    queued = await project.send({"train.py": "of a queued job"}, ".objects")
    await project.a.keep_snapshots([queued])
    write_files(job := await project.open(1), {"out/model": "m", "log": "l"})
    assert {item["state"] for item in project.clean(results=True)} == {"in use"}
    await project.stop()
    outputs.note_fetched({"directory": str(job), "path": "out"}, time.time_ns())

    project.clean(results=True, project="another")
    project.clean(results=True, older_than=3600)
    assert (project.path("a") / ".put/listing.json").exists()
    assert {(i["kind"], i["state"]) for i in project.clean()} == {
        ("put", "unused"),
        ("results", "kept"),
    }
    assert read_files(job) == {"out/model": "m", "log": "l"}
    assert not ObjectStore(project.path("a") / ".objects").missing(queued)

    (item,) = project.clean(results=True, project="another", all_projects=True)
    assert item["unfetched"] == ["1/log"] and not project.path("a").exists()


def restore_ad9f00e(project):
    """Two jobs of that release had run, and then both hosts lost power."""
    stored = json.loads((Path(__file__).parents[2] / "data/project-ad9f00e.json").read_text())
    for host, files in stored.items():
        for name, (kind, content, mode, modified) in files.items():
            path = project.path(host).parent / name
            if kind == "directory":
                path.mkdir(mode, parents=True, exist_ok=True)
            elif kind == "link":
                path.symlink_to(content)
            else:
                path.write_text(content)
                path.chmod(mode)
                os.utime(path, ns=(modified, modified))
    return next(project.path("a").glob("default/jobs/2*"))


async def test_the_results_of_ad9f00e_stay_whole_through_a_start_and_a_clean(project):
    def found(host, path):
        cluster = project.path(host) / "default"
        (writers,) = outputs.find_writers(
            f"{cluster}/work", str(cluster / "jobs" / run.name), [path]
        )
        folders = [folder for folder, _ in writers["directories"]]
        folders += (f"{cluster}/jobs/{run.name}/{job}" for job, _ in writers["jobs"])
        places = [{"directory": each, "path": path, "is_checkout": True} for each in folders]
        files = [file for place in places for file in outputs.find_outputs(place)["files"]]
        return {file["name"]: Path(file["source"]).read_text() for file in files}

    def check():
        assert (found("a", "out"), found("b", "out")) == ({"part-0": "0\n"}, {"part-1": "1\n"})
        assert (found("a", "logs"), found("b", "logs")) == ({"rank-0": "0\n"}, {"rank-1": "1\n"})
        assert written(run / "2") == ["model.pt", "pkg/m.py"]

    run = restore_ad9f00e(project)
    check()
    await project.start()
    assert read_files(project.path("a") / "default/work") == CODE
    assert await project.stop() == [True, True]
    project.clean()
    check()
    assert read_files(run / "2") == {"model.pt": "half\n", "pkg/m.py": "V = 2\n"}


async def test_a_huge_copy_of_ad9f00e_is_no_result_after_a_backup_was_restored(project):
    """That release named it by its SHA-256, and a restored file's inode is newer than the list."""
    job = Checkout(restore_ad9f00e(project) / "2")
    weights = job.directory / "weights"
    content = bytes(65 * 2**20)
    weights.write_bytes(content)
    found = weights.stat()
    copy = ["file", hashlib.sha256(content).hexdigest(), 0o600, found.st_size, found.st_mtime_ns]
    job.write_note("copies", job.read_note("copies") | {"weights": copy})
    while weights.stat().st_ctime_ns <= job.beside("copies").stat().st_ctime_ns:
        weights.chmod(0o600)

    assert written(job.directory) == ["model.pt", "pkg/m.py"]

    weights.write_bytes(content[1:] + b"x")
    os.utime(weights, ns=(found.st_mtime_ns, found.st_mtime_ns))
    assert written(job.directory) == ["model.pt", "pkg/m.py", "weights"]
