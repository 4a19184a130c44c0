"""Keys and configuration for the lab's OpenSSH servers."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from .places import program
from .waiting import wait_until


def make_key(path):
    """Write a key pair to `path` and `path`.pub, and return the public half."""
    key = Ed25519PrivateKey.generate()
    path.touch(0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    path.with_name(f"{path.name}.pub").write_text(f"{public}\n")
    return public


def append_line(path, line):
    with path.open("a") as file:
        print(line, file=file)


class Sshd:
    """The files of one server. Limits such as MaxStartups stay at OpenSSH's defaults."""

    def __init__(self, directory, config):
        directory.mkdir()
        self.log = directory / "log"
        self.public_key = make_key(directory / "host_key")
        self._pid_file = directory / "pid"
        self._config = directory / "config"
        # The first value of a keyword wins, and a Match block ends with its file.
        (directory / "first").write_text(f"{config}\n")
        self._config.write_text(
            f"Include {directory}/first\n"
            f"HostKey {directory}/host_key\n"
            f"PidFile {self._pid_file}\n"
            "PermitRootLogin yes\n"
            "PermitUserEnvironment yes\n"
            "StrictModes no\n"
        )

    @property
    def command(self):
        return [program("sshd"), "-f", self._config, "-E", self.log]

    def start(self, launch):
        """Call `launch(command)`, and return the server's pid once it listens."""
        self._pid_file.write_text("")
        try:
            launch(self.command)
            return int(wait_until(self._pid_file.read_text, "sshd to listen", timeout=30))
        except AssertionError as error:
            error.add_note(self.log.read_text() if self.log.exists() else "sshd wrote no log")
            raise
