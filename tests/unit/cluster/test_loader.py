"""A login takes the package from a run directory only if that copy can be trusted."""

import os
import sys

import pytest

from gpulaunch.base.timeouts import Deadline
from gpulaunch.cluster.connection import bootstrap
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import PythonLookup
from gpulaunch.cluster.host import loader
from gpulaunch.hostfile import Host
from gpulaunch.transport import Connector, LoginOptions
from gpulaunch.transport.pipes import StreamPipe

FILES = {loader.DIGEST: b"ours", "node/__init__.py": b"print(1)"}


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "run-1").mkdir(0o700)
    (directory / loader.COPY).write_bytes(loader.pack(FILES, 0))
    return directory


def find(directory, digest=b"ours"):
    return loader.find_copy(("/no/such/base", str(directory.parent)), "run-", digest)


def test_only_a_copy_of_the_same_sources_serves(directory):
    (directory.parent / "run-0").mkdir(0o700)
    (directory.parent / "run-2").touch()
    assert find(directory) == FILES
    assert find(directory, b"another") is None


def test_a_copy_that_is_damaged_anywhere_or_cut_short_is_never_misread(directory):
    whole = (directory / loader.COPY).read_bytes()
    for index in range(len(whole)):
        (directory / loader.COPY).write_bytes(whole[:index])
        assert find(directory) is None
        flipped = whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]
        (directory / loader.COPY).write_bytes(flipped)
        assert find(directory) is None


def test_a_directory_that_others_could_have_filled_is_passed_over(directory, monkeypatch):
    directory.chmod(0o770)
    assert find(directory) is None
    directory.chmod(0o700)
    directory.symlink_to(real := directory.rename(directory.with_name("elsewhere")))
    assert find(directory) is None
    real.rename(directory.with_name("run-3"))
    assert find(directory) == FILES
    stranger = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: stranger)
    assert find(directory) is None


async def test_a_login_that_finds_the_copy_is_sent_at_most_10_kb(tmp_path, monkeypatch):
    sizes, write = [], StreamPipe.write

    async def counting_write(pipe, data):
        sizes.append(len(data))
        await write(pipe, data)

    async def bytes_of_a_login():
        sizes.clear()
        async with Connector(LoginOptions()) as connector:
            lookup = PythonLookup(likely_python=sys.executable, needs_packages=False)
            host = await HostConnection.open(
                connector, "here", Host("localhost"), lookup, Deadline(60)
            )
            await host.close()
        return sum(sizes)

    monkeypatch.setattr(StreamPipe, "write", counting_write)
    monkeypatch.setattr(bootstrap, "BASES", (str(tmp_path),))
    monkeypatch.setattr(bootstrap, "_loader", bootstrap._loader.__wrapped__)
    assert await bytes_of_a_login() > 100_000
    (directory := tmp_path / "gpulaunch-1").mkdir(0o700)
    (directory / loader.COPY).write_bytes(bootstrap._package(with_bytecode=True)[10:])
    assert await bytes_of_a_login() <= 10_000
