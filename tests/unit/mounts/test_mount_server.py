"""The server's guards and bounds, without a kernel in front of it."""

import errno
import os
import socket
import ssl
import threading

import pytest

from gpulaunch.base.tls import tls_context
from gpulaunch.cluster.host.rundir import write_files
from gpulaunch.cluster.state.certificates import make_keys
from gpulaunch.mounts.host import fuse, nodes
from gpulaunch.mounts.host.channel import PREFIX, Channel, Greeting, Lost
from gpulaunch.mounts.host.operations import Operations
from gpulaunch.mounts.host.server import Server, _Session

GREETING = Greeting(export="", session="s", is_new=True, channel=0, uid=7, gid=7, project="/theirs")


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "secret").write_text("outside")
    return tmp_path / "served"


@pytest.fixture
def operations(served):
    return Operations(nodes.Nodes(str(served)), GREETING, "/ours")


def ask(operations, opcode, node, body):
    """The reply's body, or the name of its error."""
    reply = b"".join(operations.answer(memoryview(fuse.request(opcode, node, body))))
    error = -fuse.OUT_HEADER.unpack_from(reply)[1]
    return errno.errorcode[error] if error else reply[fuse.OUT_HEADER.size :]


def look_up(operations, name, parent=fuse.ROOT):
    return fuse.U64.unpack_from(ask(operations, fuse.LOOKUP, parent, name + b"\0"))[0]


@pytest.mark.parametrize("name", [b"..", b"../secret", b"/etc", b"", b"."])
def test_no_name_leads_out_of_its_directory(operations, name):
    for opcode in (fuse.LOOKUP, fuse.UNLINK, fuse.RMDIR):
        assert ask(operations, opcode, fuse.ROOT, name + b"\0") == "EINVAL"


def test_the_server_follows_no_link(served, operations):
    (served / "up").symlink_to("..")
    (served / "file").symlink_to("../secret")
    up, file = look_up(operations, b"up"), look_up(operations, b"file")
    create = fuse.CREATE_IN.pack(os.O_WRONLY | os.O_TRUNC, 0o600) + b"file\0"
    truncate = fuse.SETATTR_IN.pack(fuse.FATTR_SIZE, *[0] * 9)
    assert ask(operations, fuse.LOOKUP, up, b"secret\0") == "ENOTDIR"
    assert ask(operations, fuse.OPENDIR, up, bytes(8)) == "ENOTDIR"
    assert ask(operations, fuse.OPEN, file, bytes(8)) == "ESTALE"
    assert ask(operations, fuse.CREATE, fuse.ROOT, create) == "ESTALE"
    assert ask(operations, fuse.SETATTR, file, truncate) == "EINVAL"
    assert (served.parent / "secret").read_text() == "outside"


def test_a_link_into_the_project_names_each_hosts_own_path(served, operations):
    ask(operations, fuse.SYMLINK, fuse.ROOT, b"latest\0/theirs/jobs/1/out\0")
    assert os.readlink(served / "latest") == "/ours/jobs/1/out"
    assert (
        ask(operations, fuse.READLINK, look_up(operations, b"latest"), b"") == b"/theirs/jobs/1/out"
    )


def test_nodes_are_bounded_however_many_files_were_seen(served, monkeypatch):
    monkeypatch.setattr(nodes, "MOST_PINS", 10)
    monkeypatch.setattr(nodes, "MOST_PLACES", 20)
    table = nodes.Nodes(str(served))
    operations = Operations(table, GREETING, "")
    descriptors = len(os.listdir("/proc/self/fd"))
    for number in range(200):
        (served / str(number)).mkdir()
        (served / f"{number}/file").touch()
        look_up(operations, b"file", look_up(operations, b"%d" % number))
    assert len(table._by_id) <= 30
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 10


def test_a_request_is_applied_once_however_often_and_late_it_arrives(served, operations):
    def send(number, opcode, body):
        request = fuse.request(opcode, fuse.ROOT, body)
        return session.answer(0, memoryview(PREFIX.pack(0, number) + request))

    session = _Session(operations)
    mkdir = fuse.MKDIR, fuse.MKDIR_IN.pack(0o700) + b"d\0"
    assert send(1, *mkdir) == send(1, *mkdir)
    assert send(2, fuse.RMDIR, b"d\0") == (fuse.reply(0),)
    assert send(1, *mkdir) is None
    session.end()
    assert send(3, *mkdir) is None
    assert not os.listdir(served)


def test_only_the_clusters_certificate_gets_in(served, tmp_path):
    for cluster in ("ours", "other"):
        write_files(tmp_path / cluster, make_keys(cluster))
    listener = socket.create_server(("127.0.0.1", 0))
    tls = tls_context(tmp_path / "ours", ssl.PROTOCOL_TLS_SERVER)
    server = Server(str(served), listener, tls, 60)

    def connect(cluster, export=server.export):
        client = tls_context(tmp_path / cluster, ssl.PROTOCOL_TLS_CLIENT)
        client.verify_mode = ssl.CERT_NONE  # So that it is the server which refuses.
        serving = threading.Thread(target=lambda: server._serve(listener.accept()[0]))
        serving.start()
        channel = Channel(listener.getsockname(), client, {**GREETING, "export": export})
        try:
            channel.connect(10)
        finally:
            channel._disconnect()
            serving.join()

    with listener:
        connect("ours")
        with pytest.raises(OSError):
            connect("other")
        with pytest.raises(Lost):
            connect("ours", "an earlier server's")
