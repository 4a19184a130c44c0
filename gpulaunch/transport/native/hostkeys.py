"""Whether a server is who it was last time: known_hosts files, read once and added to."""

from __future__ import annotations

import base64
import hmac
import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from gpulaunch.transport import failure
from gpulaunch.transport.failure import Failure
from gpulaunch.transport.sshconfig import Target, matches

logger = logging.getLogger("gpulaunch")


@dataclass(frozen=True)
class Entry:
    marker: str
    key: str
    file: Path


class KnownHostsFile:
    """Like ssh, this skips lines it cannot read. Only the keys that match are ever decoded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._named: dict[str, list[Entry]] = defaultdict(list)
        self._wild: list[tuple[list[str], Entry]] = []
        self._hashed: list[tuple[bytes, bytes, Entry]] = []
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                with suppress(ValueError):
                    self._index(line)

    def lookup(self, name: str) -> list[Entry]:
        text = os.fsencode(name)
        return [
            *self._named.get(name, ()),
            *(entry for patterns, entry in self._wild if matches(name, patterns)),
            *(entry for salt, mac, entry in self._hashed if hmac.digest(salt, text, "sha1") == mac),
        ]

    def add(self, name: str, key: asyncssh.SSHKey, *, hashed: bool) -> None:
        text = f"{key.get_algorithm()} {base64.b64encode(key.public_data).decode()}"
        if any(entry.key == text for entry in self._named.get(name, ())):
            return
        self._index(f"{name} {text}")
        if hashed:
            salt = os.urandom(20)
            parts = (salt, hmac.digest(salt, os.fsencode(name), "sha1"))
            name = "|1|" + "|".join(base64.b64encode(part).decode() for part in parts)
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            with self._path.open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                gap = "" if file.read(1) in (b"", b"\n") else "\n"
                file.write(os.fsencode(f"{gap}{name} {text}\n"))
        except OSError as error:
            logger.warning("A host key was not saved in %s: %s", self._path, error.strerror)

    def _index(self, line: str) -> None:
        words = line.split()
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        names, algorithm, data, *_ = words
        entry = Entry(marker, f"{algorithm} {data}", self._path)
        if names.startswith("|1|"):
            salt, mac = map(base64.b64decode, names[3:].split("|"))
            self._hashed.append((salt, mac, entry))
        elif names.startswith("#"):
            return
        elif any(sign in names for sign in "*?!"):
            self._wild.append((names.lower().split(","), entry))
        else:
            for name in names.lower().split(","):
                self._named[name].append(entry)


class KnownHosts(dict[Path, KnownHostsFile]):
    def __missing__(self, path: Path) -> KnownHostsFile:
        return self.setdefault(path, KnownHostsFile(path))


class UnknownKey(Failure):
    """A person has to vouch for this key before the login can go on."""

    def __init__(self, key: asyncssh.SSHKey) -> None:
        super().__init__("its host key is not known")
        self.key = key


class HostKeyCheck:
    """What is on record for one target, and what to do about any other key."""

    def __init__(self, target: Target, files: KnownHosts, policy: str | None) -> None:
        self._target = target
        self._files = files
        self._policy = policy or target.host_key_policy
        self._bare_name = (target.get("hostkeyalias") or target.hostname).lower()
        plain = target.port == 22 or target.get("hostkeyalias")
        self.name = self._bare_name if plain else f"[{self._bare_name}]:{target.port}"
        self._own_files = target.paths(
            "userknownhostsfile", "~/.ssh/known_hosts", "~/.ssh/known_hosts2"
        )
        self._system_files = target.paths(
            "globalknownhostsfile", "/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"
        )
        loopback = target.hostname in ("localhost", "127.0.0.1", "::1")
        if policy is None and loopback and target.enabled("nohostauthenticationforlocalhost"):
            self._policy = "ignore"
        self._entries = [] if self._policy == "ignore" else self._lookup(self.name)
        self.keys = _decode(self._entries, "")
        self.authorities = _decode(self._entries, "@cert-authority")
        self.revoked = _decode(self._entries, "@revoked")
        self._also_trusted: list[asyncssh.SSHKey] = []
        if self._policy != "ignore" and not self.keys and self.name != self._bare_name:
            entries = self._lookup(self._bare_name)  # ssh also takes a key recorded for port 22.
            self._also_trusted = _decode(entries, "")
            self.authorities += _decode(entries, "@cert-authority")
            self.revoked += _decode(entries, "@revoked")

    @property
    def known_algorithms(self) -> list[str]:
        keys = self.keys + self._also_trusted
        return [algorithm.decode() for key in keys for algorithm in key.sig_algorithms]

    def judge(self, key: asyncssh.SSHKey) -> None:
        """Raise unless the login may go on with this key."""
        if key in self.revoked:
            raise failure.revoked_key()
        if self._policy == "ignore" or key in self.keys + self._also_trusted:
            return
        if self.keys:
            file = next(entry.file for entry in self._entries if not entry.marker)
            raise failure.changed_key(
                str(file), "HOST" if self.name == self._target.alias else self.name
            )
        if self._policy == "accept-new":
            self.accept(key)
        elif self._policy == "ask" and not self._target.enabled("batchmode"):
            raise UnknownKey(key)
        else:
            raise failure.unknown_key()

    def accept(self, key: asyncssh.SSHKey) -> None:
        self._also_trusted.append(key)
        if self._own_files and self._own_files[0] != Path(os.devnull):
            hashed = self._target.enabled("hashknownhosts")
            self._files[self._own_files[0]].add(self.name, key, hashed=hashed)

    def _lookup(self, name: str) -> list[Entry]:
        paths = self._own_files + self._system_files
        return [entry for path in paths for entry in self._files[path].lookup(name)]


def _decode(entries: list[Entry], marker: str) -> list[asyncssh.SSHKey]:
    keys = []
    for entry in entries:
        if entry.marker == marker:
            with suppress(ValueError):
                keys.append(asyncssh.import_public_key(entry.key))
    return keys
