"""The lab's networks: bridges in a namespace of their own, with no way out."""

import ipaddress
import itertools
import subprocess

from .places import program


class Switch:
    def __init__(self):
        self._holder = subprocess.Popen(
            [program("unshare"), "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if not self._holder.stdout.readline():
            raise RuntimeError("cannot make a network namespace: the lab needs CAP_SYS_ADMIN")
        self._numbers = {}  # By network name.
        self._taken = set()
        self._ports = {}  # By host.
        self._serial = itertools.count()
        self.partitions = []

    def subnet(self, network):
        """The addresses of a network, which is made on first use: 10.1/16, 10.2/16 and so on."""
        if network not in self._numbers:
            number = self._numbers[network] = len(self._numbers) + 1
            self.run("ip", "-batch", "-", input=f"link add name br{number} up type bridge\n")
        return ipaddress.ip_network(f"10.{self._numbers[network]}.0.0/16")

    def allocate(self, network, address=None):
        subnet = self.subnet(network)
        address = address or next(a for a in map(str, subnet.hosts()) if a not in self._taken)
        if address in self._taken or ipaddress.ip_address(address) not in subnet:
            raise ValueError(f"{address} is not a free address of {network!r}, {subnet}")
        self._taken.add(address)
        return address

    def connect(self, host):
        """Give the host eth0, eth1 and so on, in the order of its networks."""
        here, there = "", "link set lo up\n"
        for index, (network, address) in enumerate(host.addresses.items()):
            port = f"port{next(self._serial)}"
            self._ports.setdefault(host, []).append(port)
            here += f"link add name {port} up master br{self._numbers[network]} type veth"
            here += f" peer name eth{index} netns {host.init_pid}\n"
            there += f"address add {address}/16 broadcast + dev eth{index}\n"
            there += f"link set eth{index} up\n"
        self.run("ip", "-batch", "-", input=here)
        host.run(program("ip"), "-batch", "-", input=there)

    def partition(self, a, b, port):
        def ports(host):
            return "{" + ", ".join(self._ports[host]) + "}"

        ways = [
            f"{near} {ports(a)}" + (f" {far} {ports(b)}" if b else "")
            for near, far in [("iifname", "oifname"), ("oifname", "iifname")]
        ]
        # ARP still passes, so that the sender meets silence and not "no route to host".
        kinds = [f"tcp dport {port}", f"tcp sport {port}"] if port else ["ether type {ip, ip6}"]
        rules = [f"{way} {kind} drop" for way in ways for kind in kinds]
        return Partition(self, f"cut{next(self._serial)}", rules)

    def run(self, name, *arguments, input=None):
        command = [program("nsenter"), f"--target={self._holder.pid}", "--net", program(name)]
        subprocess.run([*command, *arguments], input=input, text=True, check=True, timeout=60)

    def close(self):
        self._holder.communicate(timeout=60)


class Partition:
    """Packets dropped at the switch, until `heal()` or the end of a `with` block."""

    def __init__(self, switch, table, rules):
        self._switch = switch
        self._table = table
        lines = [
            f"add table bridge {table}",
            f"add chain bridge {table} cut {{ type filter hook forward priority 0; }}",
            *(f"add rule bridge {table} cut {rule}" for rule in rules),
        ]
        switch.run("nft", "-f", "-", input="\n".join(lines) + "\n")
        switch.partitions.append(self)

    def heal(self):
        if self in self._switch.partitions:
            self._switch.partitions.remove(self)
            self._switch.run("nft", "delete", "table", "bridge", self._table)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.heal()
