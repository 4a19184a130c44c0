"""Which files a task may use, and which clients may share workers."""

import os

import pytest
from bare_hosts import write_files

from gpulaunch.dask.host.client_files import ClientFiles
from gpulaunch.dask.host.hook._gpulaunch_dask_client import QUESTIONS, Origin
from gpulaunch.dask.host.import_path import can_share


@pytest.fixture
def files(tmp_path):
    """The client has its own version of `tmp_path`, apart from `nfs`."""
    write_files(
        tmp_path / "client",
        {
            **dict.fromkeys(["project/same", "project/edited", "project/ignored/a"], "new"),
            **dict.fromkeys(["store/a", "both/a", ".cache/a", "project/shared/made/a"], ""),
        },
    )
    host = tmp_path / "host"
    write_files(host, {"work/same": "new", "work/edited": "old", "put/a": "", "both/b": ""})
    for name in ("nfs", "scratch", "shared"):
        (host / name).mkdir()
    for name in ("put", "shared"):
        (host / "work" / name).symlink_to(f"../{name}")
    (tmp_path / "client/nfs").symlink_to(host / "nfs")

    def ask(question, path):
        if files.has_left:
            return None
        return QUESTIONS[question](path.replace(str(host), str(tmp_path / "client"), 1))

    origin = Origin("client", None, f"{host}/project", f"{host}/project")
    files = ClientFiles(origin, f"{host}/work", [f"{host}/work", f"{host}/put"], [], ask)
    files.has_left = False
    files.choose_directory()
    return files


def verdict(files, path, writes):
    try:
        files.check(os.path.normpath(os.path.join(files.directory, path)), writes, is_relative=True)
    except RuntimeError:
        return "refused"
    return "allowed"


@pytest.mark.parametrize(
    ("path", "reading", "writing"),
    [
        ("same", "allowed", "refused"),
        (".", "refused", "refused"),
        ("edited", "refused", "refused"),
        ("nowhere", "allowed", "refused"),
        ("ignored/absent-chunk", "refused", "refused"),
        ("put/a", "allowed", "refused"),
        ("put/absent-chunk", "allowed", "refused"),
        ("shared/new", "allowed", "allowed"),
        ("shared/made/b", "refused", "refused"),
        ("../project/same", "refused", "refused"),
        ("../store/absent-chunk", "refused", "refused"),
        ("../both/a", "refused", "refused"),
        ("../both/b", "allowed", "refused"),
        ("../nfs/new", "allowed", "allowed"),
        ("../scratch/new", "allowed", "allowed"),
        ("../.cache/a", "allowed", "allowed"),
    ],
)
def test_what_a_task_may_read_and_write(files, path, reading, writing):
    assert (verdict(files, path, False), verdict(files, path, True)) == (reading, writing)


def test_an_old_clone_at_the_clients_path_does_not_pass_for_its_directory(files, tmp_path):
    write_files(tmp_path / "host/project", {"same": "new", "edited": "old"})
    verdicts = [verdict(files, f"../project/{name}", False) for name in ("same", "edited", "")]
    assert verdicts == ["allowed", "refused", "refused"]


@pytest.mark.parametrize("copy", ["work", "project"])
def test_what_the_client_has_deleted_is_neither_read_nor_listed_nor_found(files, tmp_path, copy):
    write_files(tmp_path / "client/project", {"parts/0": ""})
    write_files(tmp_path / "host" / copy, dict.fromkeys(["parts/0", "parts/1", "gone/a"], ""))
    paths = [f"../{copy}/{name}" for name in ("parts/0", "parts/1", "parts", "gone")]
    assert [verdict(files, path, False) for path in paths] == ["allowed", *["refused"] * 3]
    files.check_found(f"{tmp_path}/host/{copy}/parts")
    for name in ("parts/1", "gone"):
        with pytest.raises(RuntimeError, match=f"project/{name}, which this host has and its"):
            files.check_found(f"{tmp_path}/host/{copy}/{name}")


def test_a_silent_client_is_waited_for_once_for_a_file(tmp_path):
    write_files(tmp_path / "work", {"config": ""})
    asked = []
    origin = Origin("client", None, "/project", "/project")
    files = ClientFiles(origin, f"{tmp_path}/work", [], [], lambda *words: asked.append(words))
    assert verdict(files, "config", False) == "allowed"
    assert asked == [("digest", "/project/config")]


def test_the_way_to_a_shared_directory_need_not_be_the_clients(files, tmp_path):
    write_files(tmp_path / "client/project", {"runs/notes": ""})
    write_files(tmp_path / "host/work", {"runs/notes": "", "runs/today/__pycache__/a.pyc": ""})
    (tmp_path / "host/work/runs/today/out").symlink_to(tmp_path / "host/shared")
    files.check_found(f"{tmp_path}/host/work/runs/today")
    assert [verdict(files, path, False) for path in ("runs", "runs/today")] == ["allowed"] * 2


def test_a_client_outside_the_project_reads_synced_files_that_it_lacks(files, tmp_path):
    files.origin = files.origin._replace(cwd=f"{tmp_path}/host/store")
    files.choose_directory()
    files.check_found(f"{tmp_path}/host/work/same")
    assert verdict(files, "same", False) == "allowed"


def test_a_large_file_that_differs_only_at_its_end_is_another_version(files, tmp_path):
    (tmp_path / "client/project/table").write_bytes(bytes(20 * 2**20) + b"new")
    (tmp_path / "host/work/table").write_bytes(bytes(20 * 2**20) + b"old")
    assert verdict(files, "table", False) == "refused"


def test_without_its_client_no_absent_file_of_the_project_passes_for_an_answer(files):
    files.has_left = True
    verdicts = [verdict(files, path, False) for path in ("same", "nowhere", "../project/same")]
    assert verdicts == ["allowed", "refused", "refused"]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([], ["."], True),
        (["."], ["tools"], True),
        (["tools"], ["other"], False),
        (["."], ["clash"], False),
        (["clash"], ["clash", "."], True),
        ([], ["hiding"], False),
    ],
)
def test_clients_share_workers_unless_a_name_means_two_modules(tmp_path, ours, theirs, expected):
    names = ["model.py", "tools/utils.py", "other/utils.py", "clash/model.py", "hiding/numpy.py"]
    write_files(tmp_path, dict.fromkeys(names, ""))
    assert can_share(str(tmp_path), ours, theirs) is expected
