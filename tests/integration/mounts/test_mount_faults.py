"""A mount under a full disk, a partition, and the death of either end."""

import random
import sys

import psutil
import pytest
from bare_hosts import small_disk
from chaos import Figures
from chaos_mounts import FAULTS, MountFaults
from lab import wait_until
from mount_helpers import Export

from gpulaunch.mounts.host.long_writes import PIECE

DEAD = {"ENOTCONN", "ECONNABORTED"}


@pytest.fixture(scope="module")
def hosts(module_lab):
    return module_lab.hosts("a", "b")


def wait_until_in_request(python):
    with open(f"/proc/{python.process.pid}/wchan") as file:
        wait_until(lambda: file.seek(0) or file.read() == "request_wait_answer", "its request")


def test_a_full_disk_is_an_error_of_the_write_itself(hosts):
    a, b = hosts
    small_disk(a, "/tmp/small", "1m")
    with Export(a, directory="/tmp/small") as export:
        python = export.python(b, export.mount(b))
        python("f = open('f', 'wb', buffering=0)")
        assert python("f.write(bytes(600_000)) + f.write(bytes(600_000))") == 2**20
        assert python("f.write(b'more')") == "ENOSPC"
        python("f.close(); os.unlink('f')")
        wait_until(lambda: python("Path('g').write_bytes(bytes(1000))") == 1000, "room")


@pytest.mark.parametrize("size", [2**21, 2 * PIECE, 2**25])
def test_a_long_write_to_a_full_disk_is_never_lost_in_silence(hosts, size):
    a, b = hosts
    small_disk(a, f"/tmp/{size}", "1m")
    with Export(a, directory=f"/tmp/{size}") as export:
        python = export.python(b, export.mount(b))
        python("f = os.open('f', os.O_WRONLY | os.O_CREAT)")
        written = python(f"os.write(f, bytes({size}))")
        assert written < size or size == 2 * PIECE
        failing = ("os.write(f, b'more')", "os.fsync(f)", "os.close(f)")
        assert list(map(python, failing)) == ["ENOSPC"] * 3
        assert python("Path('f').write_bytes(b'anew')") == 4


def test_cut_connections_apply_nothing_twice(hosts):
    a, b = hosts
    with Export(a) as export:
        python = export.python(b, export.mount(b))
        python("log = open('log', 'ab', buffering=0); fcntl.flock(log, fcntl.LOCK_EX); n = 0")
        python.begin(
            "while not os.path.exists('done'):"
            "  log.write(b'%d\\n' % n); os.mkdir('d'); os.rename('d', 'e'); os.rmdir('e'); n += 1"
        )
        log = a.path(f"{export.directory}/log")
        for _ in range(8):
            size = log.stat().st_size
            wait_until(lambda size=size: log.stat().st_size > size, "more lines")
            # Replies are lost from here on, so the request that waits has been applied.
            drop = "add table inet t; add chain inet t c { type filter hook input priority 0; }"
            b.run("nft", f"{drop}; add rule inet t c tcp sport {export.port} drop")
            b.run("ss", "--kill", "dport", export.port)
            b.run("nft", "delete table inet t")
        a.path(f"{export.directory}/done").touch()
        assert python.result() is None
        assert log.read_text().split() == [str(n) for n in range(python("n"))]
        assert a.run("flock", "-n", log.name, "true", cwd=export.directory, check=False).returncode


def test_large_reads_and_writes_outlast_cut_connections(hosts):
    a, b = hosts
    with Export(a) as export:
        python = export.python(b, export.mount(b))
        python("data = os.urandom(2**23); rounds = []")
        python.begin(
            "while not os.path.exists('done'):"
            "  Path('f').write_bytes(data); rounds.append(Path('f').read_bytes() == data);"
            "  Path('rounds').write_text('.' * len(rounds))"
        )
        rounds = a.path(f"{export.directory}/rounds")
        for count in range(1, 9):
            wait_until(lambda n=count: rounds.exists() and rounds.stat().st_size >= n, "a round")
            b.run("ss", "--kill", "dport", export.port)
        a.path(f"{export.directory}/done").touch()
        assert python.result() is None
        assert python("all(rounds)") is True


def test_a_partition_delays_and_leaves_callers_killable(module_lab, hosts):
    a, b = hosts
    with Export(a) as export:
        point = export.mount(b)
        patient, doomed = export.python(b, point), export.python(b, point)
        patient("signal.signal(signal.SIGUSR1, lambda *_: None)")
        doomed("f = open('lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)")
        with module_lab.partition(a, b):
            patient.begin("os.mkdir('d')")
            doomed.begin("os.listdir()")
            wait_until_in_request(patient)
            wait_until_in_request(doomed)
            patient.process.send_signal(10)
            doomed.process.terminate()
            doomed.process.wait(30)
        assert patient.result() is None
        assert patient("fcntl.lockf(open('lock', 'w'), fcntl.LOCK_EX)") is None


def test_a_partition_during_a_long_write_takes_few_threads(module_lab, hosts):
    a, b = hosts
    with Export(a) as export:
        point = export.mount(b)
        python = export.python(b, point)
        python("data = bytes(2**23); f = open('f', 'wb', buffering=0); other = open('g', 'w')")
        with module_lab.partition(a, b):
            python.begin("other.close() or f.write(data)")
            wait_until_in_request(python)
            stuck = export.python(b, "/")
            stuck.begin(f"os.listdir('{point}')")
            wait_until_in_request(stuck)
            assert psutil.Process(export.clients[point].pid).num_threads() < 20
        assert (python.result(), sorted(stuck.result())) == (2**23, ["f", "g"])


def test_a_long_partition_fails_the_writer_and_frees_its_locks(module_lab, hosts):
    a, b = hosts
    with Export(a, patience=3) as export:
        point = export.mount(b)
        here, there = export.python(a, export.directory), export.python(b, point)
        there("f = open('f', 'wb', buffering=0); fcntl.flock(f, fcntl.LOCK_EX)")
        with module_lab.partition(a, b):
            assert there("f.write(b'lost')") in DEAD
            assert here("fcntl.flock(open('f'), fcntl.LOCK_EX)") is None
        assert "out of reach for 3 s" in export.clients[point].stdout.readline()
        assert there(f"Path('{point}/g').write_text('x')") in DEAD
        assert here("[(name, os.path.getsize(name)) for name in os.listdir()]") == [["f", 0]]


@pytest.mark.parametrize("end", ["server", "client"])
def test_after_a_death_nothing_lands_on_the_local_disk(hosts, end):
    a, b = hosts
    with Export(a) as export:
        point = export.mount(b)
        python = export.python(b, point)
        assert python("Path('f').write_text('x')") == 1
        victim = export.server if end == "server" else export.clients[point]
        victim.kill()
        victim.wait()
        assert python("Path('f').write_text('x')") in DEAD
        assert python(f"os.makedirs('{point}/out')") in DEAD
        unmount = f"from gpulaunch.mounts.host.mounting import clear; clear({point!r})"
        b.run(sys.executable, "-c", unmount)
        assert point not in b.mounts()
        assert not list(b.path(point).iterdir())


@pytest.mark.extended
def test_each_fault_of_the_chaos_run_leaves_a_job_right(lab):
    lab.hosts("a", "b", "c")
    figures = Figures()
    for fault in FAULTS:
        MountFaults(lab, random.Random(1), figures).meet(fault)
    assert not any(figures.harm.values()), figures
