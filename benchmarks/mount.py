"""A job's directory through its mount, beside `scp` and sshfs with its caches off.

It needs root and sshfs. One test host writes and reads the files of another, directly and then
through a relay that adds a delay to each round trip. All three use that relay alike.
"""

import argparse
import itertools
import os

from measuring import Samples, lab, make_room, peer, timed

from mount_helpers import PIPES, Export  # isort: skip

UNCACHED = (
    "dir_cache=no,attr_timeout=0,entry_timeout=0,negative_timeout=0,"
    "direct_io,sshfs_sync,no_readahead,sync_readdir"
)
"""With these, sshfs too keeps no name, attribute, read or write for later."""
RELAYED_SSH = 2222


class Comparison:
    def __init__(self, driver, arguments, samples):
        self.samples = samples
        self.mebibytes = arguments.mebibytes
        self.server = driver.host("server", sshd_config="Subsystem sftp internal-sftp")
        self.client, self.relay = driver.hosts("client", "relay")
        self.contents = {
            f"{arguments.mebibytes} MiB": "large",
            f"{arguments.files:,} files of 4 KiB": "small",
        }
        self.client.path("/tmp/large").mkdir()
        self.client.path("/tmp/large/0").write_bytes(os.urandom(2**20) * arguments.mebibytes)
        self.client.path("/tmp/small").mkdir()
        for number in range(arguments.files):
            self.client.path(f"/tmp/small/{number}").write_bytes(os.urandom(4096))
        key = driver.controller.home / ".ssh/id_ed25519"
        self.client.run(
            "install", "-m", "600", "/dev/stdin", ".ssh/id_ed25519", input=key.read_text()
        )
        self.client.path(".ssh/known_hosts").write_text(f"* {self.server.sshd.public_key}\n")

    def run(self, delay, rounds):
        with Export(self.server) as export:
            host, port = self.server, 22
            if delay:
                host, port = self.relay, RELAYED_SSH
                ports = f"{RELAYED_SSH}:22", f"{export.port}:{export.port}"
                relay = host.popen(*peer("delay", self.server.address, delay, *ports), **PIPES)
                relay.stdout.readline()
            remote = f"{host.address}:{export.directory}"
            sshfs = self.client.run("mktemp", "-d").stdout.strip()
            self.client.run("sshfs", "-p", port, "-o", UNCACHED, remote, sshfs)
            ways = {
                "`scp -r`": (["scp", "-qr", "-P", port], remote),
                "The mount": (["cp", "-r"], export.mount(self.client, address=host.address)),
                "sshfs, caches off": (["cp", "-r"], sshfs),
            }
            for _ in range(rounds):
                for row, (copy, directory) in ways.items():
                    self._measure(f"{delay:g} ms", row, copy, directory)
                    self.server.run("sh", "-c", "rm -r ./*", cwd=export.directory)
            self.client.run("fusermount3", "-u", sshfs)
            if delay:
                relay.kill()

    def checkpoint(self, mebibytes, rounds):
        """Each writer saves its shard from memory in large pieces, as a rank does."""
        with Export(self.server) as export:
            point = export.mount(self.client)
            ways = {
                "`cat \\| ssh`": f"| ssh {self.server.address} 'cat > {export.directory}/'$n",
                "The mount": f"> {point}/$n",
            }
            for _, writers, row in itertools.product(range(rounds), (1, 4), ways):
                save = f"dd if=/dev/zero bs=64M count={mebibytes // 64 // writers} status=none"
                script = f"for n in $(seq {writers}); do {save} {ways[row]} & done; wait"
                make_room(mebibytes)
                seconds = timed(self.client.run, "sh", "-c", script)
                table = f"A checkpoint from {writers} processes (MB/s)"
                self.samples.add(table, row, mebibytes * 2**20 / 1e6 / seconds)
                self.server.run("sh", "-c", "rm ./*", cwd=export.directory)

    def _measure(self, link, row, copy, directory):
        for what, name in self.contents.items():
            make_room(self.mebibytes)
            seconds = timed(self.client.run, *copy, f"/tmp/{name}", directory)
            self.samples.add(f"Write {what}, with {link} of delay (s)", row, seconds)
            make_room(self.mebibytes)
            seconds = timed(self.client.run, *copy, f"{directory}/{name}", "/tmp/back")
            self.samples.add(f"Read {what}, with {link} of delay (s)", row, seconds)
            self.client.run("diff", "-r", f"/tmp/{name}", "/tmp/back")
            self.client.run("rm", "-r", "/tmp/back")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--delays", type=float, nargs="*", default=[0, 1], help="in ms")
    parser.add_argument("--checkpoint", type=int, default=0, help="its size in MiB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with lab.Lab() as driver, Samples() as samples:
        comparison = Comparison(driver, arguments, samples)
        for delay in arguments.delays:
            comparison.run(delay, arguments.rounds)
        if arguments.checkpoint:
            comparison.checkpoint(arguments.checkpoint, arguments.rounds)


if __name__ == "__main__":
    main()
