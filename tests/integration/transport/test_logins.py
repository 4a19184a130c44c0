"""Logins through the real command: prompts on a terminal, transports, bastions, second names."""

import re
import termios

import pexpect
import pytest
from login_helpers import authorize, configure, keygen

mostly_asyncssh = pytest.mark.parametrize(
    "transport", ["asyncssh", pytest.param("openssh", marks=pytest.mark.extended)]
)


def with_password(lab, *names):
    for host in lab.hosts(*names, gpus=1):
        host.add_user("ops", password="sesame").home.joinpath(".ssh/authorized_keys").unlink()


@mostly_asyncssh
def test_each_question_is_asked_once_with_the_screen_to_itself(lab, transport):
    locked = keygen(lab, "locked", passphrase="open up")
    for host in lab.hosts("a", "b", gpus=1):
        authorize(host, locked)
    with_password(lab, "c", "d")
    lab.known_hosts.write_text("")
    hosts = "--hosts=localhost workers=0", "--hosts=a,b,ops@c,ops@d"
    flags = f"--transport={transport}", "--ssh-private-key=locked"
    terminal = lab.terminal("check", *hosts, *flags, timeout=60)

    answers = {
        r"from now on\? \[y/N\] ": "y",
        r"[Pp]assphrase.*: $": "open up",
        r"[Pp]assword.*: $": "sesame",
    }
    asked = []
    while (index := terminal.expect([*answers, "Ready to start 4 workers"])) < len(answers):
        question = list(answers)[index]
        asked.append(index)
        # The spinner turns ten times a second; localhost is probed while the question stands.
        with pytest.raises(pexpect.TIMEOUT):
            terminal.expect(r"(?s).+", timeout=0.5)
        terminal.sendline(answers[question])
        terminal.expect("\r\n")
        assert terminal.before == ("y" if index == 0 else "")  # No echo of a secret.
    # A host that is very late with its key gets a question of its own.
    assert asked[0] == 0 and sorted(each for each in asked if each) == [1, 2]
    terminal.expect(pexpect.EOF)
    assert len(lab.known_hosts.read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("transport", "question"),
    [
        ("asyncssh", r"assword.*: $"),
        ("openssh", r"\[y/N\] "),
        pytest.param("asyncssh", r"\[y/N\] ", marks=pytest.mark.extended),
        pytest.param("openssh", r"assword.*: $", marks=pytest.mark.extended),
    ],
)
def test_ctrl_c_at_a_question_leaves_nothing_behind(lab, transport, question):
    with_password(lab, "a")
    lab.host("b", gpus=1)
    if "y/N" in question:
        lab.known_hosts.write_text(f"b {lab['b'].sshd.public_key}\n")
    terminal = lab.terminal("start", "--hosts=b,ops@a", f"--transport={transport}")
    terminal.expect(question)
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert termios.tcgetattr(terminal.child_fd)[3] & termios.ECHO
    terminal.close()
    assert terminal.exitstatus == 130
    assert terminal.before.removeprefix("^C").startswith("\r\n")
    assert "Traceback" not in terminal.before and "Error" not in terminal.before
    assert terminal.before.rfind("\x1b[?25l") <= terminal.before.rfind("\x1b[?25h")  # The cursor.


def test_without_a_terminal_every_login_says_what_it_lacks(lab):
    with_password(lab, "a")
    lab.hosts("new", "changed")
    lab.known_hosts.write_text(f"a {lab['a'].sshd.public_key}\nchanged {keygen(lab, 'impostor')}")
    result = lab.gpulaunch("start", "--hosts=ops@a,new,changed", check=False)
    assert result.returncode == 1
    assert "a: the login needs a password, and there is no terminal" in result.stderr
    assert "new: its host key is not known\n  Try: --host-keys accept-new" in result.stderr
    assert "changed: its host key has changed" in result.stderr


@mostly_asyncssh
def test_later_commands_log_in_as_the_start_did(lab, transport):
    public = keygen(lab, "special")
    host = lab.host("a", gpus=1, sshd_config="Port 2200\nAllowUsers ops\nLogLevel DEBUG")
    authorize(host.add_user("ops"), public)
    (lab.controller.home / "config").write_text("Host node-a\nHostName a\n")
    lab.known_hosts.write_text("")
    lab.gpulaunch(
        *("start", "--hosts=node-a", f"--transport={transport}", "--host-keys=ignore"),
        "--no-dask",
        *(
            "--ssh-username=ops",
            "--ssh-port=2200",
            "--ssh-private-key=special",
            "--ssh-config=config",
        ),
    )
    status = lab.status(cwd="/")
    assert (status["state"], status["hosts"][0]["state"]) == ("running", "up")
    lab.gpulaunch("stop", cwd="/")
    assert lab.status()["state"] == "stopped"
    clients = set(re.findall(r"remote software version (\w+?)_", host.sshd.log.read_text()))
    assert {client.lower() for client in clients} == {transport}


@pytest.mark.extended
def test_forty_hosts_behind_a_bastion_as_it_comes(lab):
    lab.host("bastion", networks=("main", "inner"))
    lab.hosts(*(f"n{number:02}" for number in range(40)), networks=("inner",))
    configure(lab, "Host n*\n ProxyJump bastion\n")
    flags = "--workers-per-host=1", "--start-timeout=6m"
    table = lab.gpulaunch("check", "--hosts=n[00-39]", *flags, timeout=200).stdout
    assert re.search(r"login +n\[00-39\] +ok", table)
    assert table.endswith("Ready to start 40 workers.\n")


@pytest.mark.parametrize("slow", ["a", "alias"])
@pytest.mark.extended
@pytest.mark.safety
def test_two_names_of_one_machine_give_no_gpu_two_workers(lab, slow):
    a, _ = lab.hosts("a", "b", gpus=2)
    # Either name may be the first to get in.
    late = "ProxyCommand sh -c 'sleep 1; exec ssh -W %h:%p b'"
    configure(lab, f"Host alias\n HostName a\nHost {slow}\n {late}\n")
    stderr = lab.gpulaunch("start", "--hosts=a,b,alias", "--min-workers=100%").stderr
    assert "alias: is the same machine as a; used once" in stderr
    status = lab.status()
    assert status["state"] == "running"
    assert [each["name"] for each in status["workers"]] == ["a-gpu0", "a-gpu1", "b-gpu0", "b-gpu1"]
    assert [len(pids) for pids in a.gpu_contexts().values()] == [1, 1]
    assert len(list(a.path("/tmp").glob("gpulaunch-*/manifest.json"))) == 1


def test_a_start_says_which_hosts_it_leaves_to_ssh(lab):
    lab.hosts("a", "b1", "b2")
    configure(lab, "Host b?\n ProxyCommand ssh -W %h:%p a\n")
    table = lab.gpulaunch("check", "--hosts=a,b1,b2", "--no-dask").stdout
    assert re.search(r"b\[1-2\] .*is reached with ssh itself, because of proxycommand", table)
