"""Why a login failed, in words that are the same for every host and transport."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from gpulaunch.errors import Problem

USE_OPENSSH = "--transport openssh"
CHECK_REACH = "check that the host is up, that sshd listens on that port, and any firewall between"
CHECK_NAME = "check the spelling, or give it a HostName or ProxyJump in the SSH config"
CHECK_KEY = "check the user name, and add your key with ssh-copy-id or name it by --ssh-private-key"
USE_KEY = "run this on a terminal, or log in with a key (ssh-add holds one that has a passphrase)"


class Failure(Exception):
    """A problem that does not yet say which host has it."""

    def __init__(self, what: str, fix: str = "", evidence: Iterable[str] = ()) -> None:
        super().__init__(what)
        self.problem = Problem("", what, fix, tuple(evidence))


class Dropped(Failure):
    """The server hung up without a verdict, as a busy sshd does. Worth another try."""

    def __init__(self, evidence: Iterable[str] = ()) -> None:
        super().__init__(
            "the connection was closed before the login was complete",
            "see whether plain ssh gets in; sshd's MaxStartups or a ban on this address does this",
            evidence,
        )


def timed_out(seconds: float, evidence: Iterable[str] = ()) -> Failure:
    return Failure(f"no login within {seconds:.3g} s", CHECK_REACH, evidence)


def unknown_key() -> Failure:
    return Failure(
        "its host key is not known",
        "--host-keys accept-new, or log in once with ssh and compare the fingerprint",
    )


def declined_key() -> Failure:
    return Failure("its host key was not accepted", "ask its administrator for the fingerprint")


def revoked_key() -> Failure:
    return Failure("its host key is marked as revoked", "tell its administrator")


def changed_key(file: str, name: str) -> Failure:
    forget = ["ssh-keygen", "-f", file, "-R", name]
    return Failure(
        "its host key has changed: it was reinstalled, or someone is posing as it",
        f"if you expected that, forget the old key: {shlex.join(forget)}",
    )


def unanswered(question: str) -> Failure:
    return Failure(f"the login needs {question}, and there is no terminal to ask on", USE_KEY)


def last_lines(text: str, *host_names: str) -> list[str]:
    """The end of a program's complaints, with HOST for these names so that equal ones fold."""
    for name in host_names:
        named = rf"(?:(?<=host )|(?<=hostname )|(?<=@)){re.escape(name)}(?![\w.-])"
        text = re.sub(named, "HOST", text, flags=re.IGNORECASE)
    lines = (printable(line).strip() for line in text.splitlines())
    return [line for line in lines if line and "Permanently added" not in line][-8:]


def printable(text: str) -> str:
    """A server's text without the characters that would drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
