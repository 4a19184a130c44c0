"""Transfers under trouble: a slow, cut or blocked link, a full disk, and a shared one."""

import contextlib
import filecmp
import os
import re
import shutil

import psutil
import pytest
from bare_hosts import (
    bytes_sent,
    limit_uplink,
    read_files,
    small_disk,
    stalling_uplink,
    write_files,
)
from lab import wait_until

MEBIBYTE = 2**20
SIZE = 12 * MEBIBYTE


@pytest.fixture(scope="module")
def lab(module_lab, tmp_path_factory):
    """`a` and `b` have a working directory each. `c` and `d` share theirs."""
    shared = tmp_path_factory.mktemp("shared")
    for host in module_lab.hosts("a", "b", "c", "d", gpus=1):
        if host.name in "ab":
            small_disk(host, "/tmp/work", "64m")
        else:
            host.mount(shared, "/tmp/work")
    module_lab.gpulaunch("start", "--hosts=a,b,c,d", "--no-dask", "--workdir=/tmp/work")
    return module_lab


@pytest.fixture
def data(lab, request):
    path = lab.controller.home / request.node.name
    path.write_bytes(os.urandom(SIZE))
    yield path
    for name in "abc":
        lab[name].path(f"/tmp/work/{path.name}").unlink(missing_ok=True)


def hosts_with(lab, data):
    copies = {name: lab[name].path(f"/tmp/work/{data.name}") for name in "abcd"}
    return "".join(k for k, v in copies.items() if v.exists() and filecmp.cmp(v, data, False))


def arrived(host):
    partials = host.path("/tmp/work/.gpulaunch-incoming-0").glob("*.partial")
    return sum(path.stat().st_size for path in partials)


def copies_sent(lab, *arguments, **options):
    before = bytes_sent(lab.controller)
    result = lab.gpulaunch("put", *arguments, **options)
    return (bytes_sent(lab.controller) - before) / SIZE, result


def test_it_crosses_the_uplink_once_and_a_shared_disk_gets_one_copy(lab, data):
    before = sum(bytes_sent(lab[name]) for name in "abcd")
    assert 1 < copies_sent(lab, data)[0] < 1.2
    assert 2 < (sum(bytes_sent(lab[name]) for name in "abcd") - before) / SIZE < 2.3
    assert hosts_with(lab, data) == "abcd"

    os.utime(data, (1, 1))
    assert copies_sent(lab, data)[0] < 0.05
    back = lab.gpulaunch("get", data.name, "--to=back")
    assert back.stdout == "Fetched 1 file (12.0 MiB) into back.\n"
    assert filecmp.cmp(lab.controller.home / "back" / data.name, data, False)


@pytest.fixture
def large(lab):
    """Enough for a direct connection. `c` has room for it."""
    path = lab.controller.home / "large"
    path.write_bytes(os.urandom(MEBIBYTE) * 70)
    yield path
    lab["c"].path("/tmp/work/large").unlink(missing_ok=True)
    shutil.rmtree(lab.controller.home / "large-back", ignore_errors=True)


def there_and_back(lab, large, interfere=lambda command: None):
    """Returns the log of both commands."""
    log = ""
    for words in (["put"], ["get", "--to=large-back"]):
        command = lab.spawn(*words, "large", "--host=c", "-v")
        interfere(command)
        log += command.communicate(timeout=120)[1]
        assert command.returncode == 0, log
    assert filecmp.cmp(lab.controller.home / "large-back/large", large, False)
    return log


def test_much_goes_over_a_direct_connection(lab, large):
    log = there_and_back(lab, large)
    assert "receive_directly done" in log and "send_directly done" in log
    assert log.count("take_batch done") == 2 and "read_files" not in log  # Only the manifest.


def test_much_goes_through_ssh_behind_a_firewall(lab, large):
    chain = "add chain inet t c { type filter hook input priority 0; }"
    rule = "add rule inet t c tcp flags == syn tcp dport != 22 drop"
    lab["c"].run("nft", f"add table inet t; {chain}; {rule}")
    log = there_and_back(lab, large)
    lab["c"].run("nft", "delete table inet t")
    assert "_directly" not in log


def test_ssh_takes_over_from_a_direct_connection_that_breaks(lab, large):
    def cut(command):
        next(line for line in command.stderr if "_directly ..." in line)
        lab["c"].run(
            "ss", "--kill", "state", "established", "sport != 22 and dst", lab.controller.address
        )

    for computer in (lab.controller, lab["c"]):
        limit_uplink(computer, "300mbit")
    log = there_and_back(lab, large, cut)
    for computer in (lab.controller, lab["c"]):
        computer.run("tc", "qdisc", "delete", "dev", "eth0", "root")
    assert "take_batch done" in log and "read_files done" in log


def test_a_directory_that_is_a_link_to_another_disk_is_filled_there(lab):
    write_files(lab.controller.home / "linked", {"deep/run": "#!run", "new": "new"})
    write_files(lab["a"].path("/var/tmp/scratch"), {"new": "old"})
    lab["a"].path("/tmp/work/linked").symlink_to("/var/tmp/scratch")
    lab.gpulaunch("put", "linked", "--host=a", "--overwrite")
    assert read_files(lab["a"].path("/var/tmp/scratch")) == {"deep/run": "#!run", "new": "new"}
    assert os.access(lab["a"].path("/var/tmp/scratch/deep/run"), os.X_OK)


def test_what_is_private_stays_so_there_and_back(lab):
    home, work = lab.controller.home, lab["a"].path("/tmp/work")
    write_files(home, {"private/open/secret": "secret"})
    (home / "private").chmod(0o700)
    (staging := work / ".gpulaunch-incoming-0").mkdir()
    os.chown(staging, 1234, 1234)
    refused = lab.gpulaunch("put", "private/open", "--host=a", check=False)
    assert "is somebody else's" in refused.stderr and not list(staging.iterdir())
    staging.rmdir()

    lab.gpulaunch("put", "private/open", "--host=a")
    lab.gpulaunch("get", "private/open", "--to=again")

    for top in (work, home / "again"):
        modes = [(top / each).stat().st_mode & 0o777 for each in ("private", "private/open")]
        assert modes == [0o700, 0o755]


def test_hosts_that_cannot_reach_each_other_get_their_own(lab, data):
    with lab.partition("b", "c"):
        copies, result = copies_sent(lab, data, "--host=a,b,c")
    assert "c: cannot be reached from the host before it" in result.stderr
    assert 2 < copies < 2.3 and hosts_with(lab, data) == "abcd"


def test_a_cut_link_leaves_no_half_file_and_the_next_transfer_resumes(lab, data):
    with stalling_uplink(lab.controller, 6):
        putting = lab.terminal("put", data, "--host=a,b")
        putting.expect(r"MiB of 12.0 MiB, \d+(m \d+)?s left")
        wait_until(lambda: arrived(lab["b"]) > SIZE / 3, "a third to arrive")
        for process in lab["a"].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()
    putting.expect_exact("the connection was lost")
    wait_until(lambda: not putting.isalive(), "put to end")
    assert (putting.exitstatus, hosts_with(lab, data)) == (1, "b")

    assert copies_sent(lab, data, "--host=a,b")[0] < 0.75
    assert hosts_with(lab, data) == "ab"
    assert not lab["a"].path("/tmp/work/.gpulaunch-incoming-0").exists()


@pytest.mark.extended
def test_a_host_that_is_cut_off_meanwhile_is_called_so(lab, data):
    with stalling_uplink(lab.controller, 3):
        putting = lab.spawn("put", data, "--host=b")
        wait_until(lambda: arrived(lab["b"]), "the transfer to begin")
        with lab.partition(lab.controller, "b"):
            said = putting.communicate(timeout=120)[1]
    assert "b: has been silent" in said and "overloaded" not in said
    lab.gpulaunch("put", data, "--host=b")
    assert hosts_with(lab, data) == "b"


def test_a_file_that_changes_on_the_way_is_named(lab, data):
    os.truncate(data, 5 * SIZE)
    with data.open("r+b") as file:
        file.write(os.urandom(4 * SIZE))
        with stalling_uplink(lab.controller, 3):
            putting = lab.spawn("put", data, "--host=c")
            wait_until(lambda: arrived(lab["c"]), "the transfer to begin")
            file.write(b"changed")
            file.flush()
    assert f"c: {data.name} changed while it was being sent" in putting.communicate(timeout=120)[1]
    assert hosts_with(lab, data) == ""


@pytest.mark.extended
@pytest.mark.safety
def test_a_disk_that_fills_up_fails_only_its_own_host(lab, data):
    with stalling_uplink(lab.controller, 3):
        putting = lab.spawn("put", data, "--host=a,b")
        wait_until(lambda: arrived(lab["a"]), "the transfer to begin")
        lab["a"].run("sh", "-c", "cat /dev/zero > /tmp/work/filler", check=False)
    assert "a: /tmp/work has filled up" in putting.communicate(timeout=120)[1]
    assert (putting.returncode, hosts_with(lab, data)) == (1, "b")

    refused = lab.gpulaunch("put", data, check=False).stderr
    assert re.search(r"a: /tmp/work has 0 MiB free, but \d+ MiB are needed", refused)
    lab["a"].path("/tmp/work/filler").unlink()
    lab.gpulaunch("put", data, "--host=a")
    assert hosts_with(lab, data) == "abcd"
