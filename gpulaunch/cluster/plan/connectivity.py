"""Which addresses and ports the hosts should try on each other, and what the outcome means."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gpulaunch.cluster.facts import Address
from gpulaunch.errors import Problem, host_problem
from gpulaunch.options import Options

from . import network
from .model import Diagnostics, ProbedHost

LOOPBACK = Address(interface="lo", ip="127.0.0.1")
_PEERS_TRIED = 8  # By each host, since every pair would grow with the square.
_NO_FIREWALL = ("no route", "another machine answered")


@dataclass(frozen=True)
class PortProbe:
    """A port that must be open to other hosts."""

    flag: str
    port: int
    machine: str | None = None
    """What the listener answers. None if a running cluster has the port: connecting will do."""
    is_flexible: bool = False
    """Whether any free port will do in its place."""
    is_sample: bool = False
    """Whether it only stands for the ports that the kernel will pick."""

    @property
    def choices(self) -> list[int]:
        return [self.port, 0] if self.is_flexible else [self.port]

    def on_port(self, port: int) -> PortProbe:
        return replace(self, port=port, is_sample=self.is_sample or port != self.port)


@dataclass(frozen=True)
class ProbeResult:
    """What one host found when it connected to another's ports at one address."""

    local: str | None
    """The connecting host's own address on the route there, if it has a route."""
    failures: Mapping[PortProbe, str]
    """With the reason for each."""


def master_probes(master: ProbedHost, options: Options) -> list[PortProbe]:
    """The master's ports that other hosts need, except a stated one that is taken."""
    probes = []
    for port in network.master_ports(options).values():
        is_refused = port.is_stated and network.is_taken(port.number, master, options)
        if port.is_for_hosts and not is_refused:
            probes.append(_port_probe(master, options, port.flag, port.number, not port.is_stated))
    return probes


def worker_probes(
    probed: ProbedHost, workers: int, options: Options, sample: int
) -> list[PortProbe]:
    """The first and the last of the workers' ports, or else a sample of what they may get."""
    flag = "--worker-port"
    if workers and not options.worker_port:
        return [PortProbe(flag, sample, probed.facts["machine"], is_flexible=True, is_sample=True)]
    ports = network.free_worker_ports(probed, options)[:workers]
    return [
        _port_probe(probed, options, flag, port, False)
        for port in sorted({*ports[:1], *ports[-1:]})
    ]


def stated_addresses(
    probed: ProbedHost, options: Options, diagnostics: Diagnostics
) -> list[Address] | None:
    """The host's addresses on the interface that was asked for, if one was."""
    wanted = probed.host.interface or options.interface
    own = probed.facts["addresses"]
    if not wanted:
        return None
    found = [each for each in own if is_on_interface(each, wanted)]
    if not found:
        have = ", ".join(
            f"{each['interface']} ({each['ip']})" for each in _external_addresses(probed)
        )
        what = f"has no address on {wanted}; it has {have or 'only loopback'}"
        fix = "give this host its own interface= in the hostfile, or --interface a network (CIDR)"
        diagnostics.error("network", probed.label, what, fix)
    return found


def is_on_interface(address: Address, interface: str) -> bool:
    """`interface` is a name or a network."""
    if "/" in interface:
        return ipaddress.ip_address(address["ip"]) in ipaddress.ip_network(interface, strict=False)
    return address["interface"] == interface


def lone_address(probed: ProbedHost, controller_machine: str | None) -> Address:
    """The address for a cluster of one host: loopback if the controller logged in over loopback."""
    came_by_loopback = network.is_loopback(_login_address(probed))
    if probed.host.is_local or (probed.facts["machine"] == controller_machine and came_by_loopback):
        return LOOPBACK
    return next(iter(_external_addresses(probed)), LOOPBACK)


def master_addresses(
    master: ProbedHost, options: Options, diagnostics: Diagnostics
) -> list[Address]:
    """The addresses to offer the other hosts, the likeliest first. None at all is an error."""
    stated = stated_addresses(master, options, diagnostics)
    if stated is not None:
        return stated
    found = _external_addresses(master)
    if not found:
        what = "has no address that other hosts could reach"
        diagnostics.error("network", master.label, what, "choose another master")
    return found


def best_address(
    offered: Sequence[Address], results: Collection[Mapping[str, ProbeResult]]
) -> Address:
    """The first address that most hosts reach; failing that, the one with the fewest failures."""

    def score(address: Address) -> tuple[int, int, int]:
        there = [each[address["ip"]] for each in results]
        return (
            sum(not result.failures for result in there),
            -sum(len(result.failures) for result in there),
            sum(result.local is not None for result in there),
        )

    return max(offered, key=score)


def own_address(
    probed: ProbedHost, result: ProbeResult, stated: Sequence[Address] | None
) -> Address | None:
    """What a host advertises: its end of the route to the master, unless it was told otherwise."""
    candidates = probed.facts["addresses"] if stated is None else stated
    for address in candidates:
        if address["ip"] == result.local:
            return address
    if stated is not None:
        return next(iter(stated), None)
    return Address(interface="", ip=result.local) if result.local else None


def peers_to_try(master: str, with_workers: Sequence[str]) -> dict[str, list[str]]:
    """Whom each host connects to: the master to everyone, the others to their next few."""
    peers = {
        label: [*with_workers[position + 1 :], *with_workers[:position]][:_PEERS_TRIED]
        for position, label in enumerate(with_workers)
    }
    peers[master] = [label for label in with_workers if label != master]
    return {label: some for label, some in peers.items() if some}


def cannot_reach(source: str, peer: str, address: Address, result: ProbeResult) -> Problem:
    return _explain(source, f"cannot reach {peer} at {address['ip']}", result)


def worker_problems(
    master: str,
    addresses: Mapping[str, Address],
    results: Mapping[tuple[str, str], ProbeResult],
    known_bad: Collection[str],
) -> list[Problem]:
    """A problem for each host at fault. The master and hosts that only tried get none."""
    failed = {pair: result for pair, result in results.items() if result.failures}
    blamed = {*known_bad, *(label for pair in failed if master in pair for label in pair)}
    problems = []
    for (source, peer), result in failed.items():
        if source == master:  # Without the address, so that equal hosts fold.
            interface = addresses[peer]["interface"] or addresses[peer]["ip"]
            problems.append(
                _explain(peer, f"cannot be reached from {master} on {interface}", result)
            )
        elif peer == master or not {source, peer} & blamed:
            problems.append(cannot_reach(source, peer, addresses[peer], result))
    return problems


def _explain(host: str, what: str, result: ProbeResult) -> Problem:
    reason = next(iter(result.failures.values()))
    if reason in _NO_FIREWALL:
        fix = "name a network that all hosts share with --interface"
        return host_problem(host, f"{what}: {reason}", fix)
    ports = " and ".join(f"port {probe.port}" for probe in result.failures)
    flags = " and ".join(dict.fromkeys(probe.flag for probe in result.failures))
    if any(probe.is_sample for probe in result.failures):
        fix = f"any free port may be used, so name ports that are open with {flags}"
    else:
        fix = f"open that between the hosts, or name ports that are open with {flags}"
    return host_problem(host, f"{what}, {ports} ({reason}): a firewall is in the way", fix)


def _port_probe(
    probed: ProbedHost, options: Options, flag: str, port: int, is_flexible: bool
) -> PortProbe:
    if network.is_held_by_replaced_cluster(port, probed, options):
        return PortProbe(flag, port)
    return PortProbe(flag, port, probed.facts["machine"], is_flexible)


def _external_addresses(probed: ProbedHost) -> list[Address]:
    """A host's addresses without loopback. The one at which our login arrived is first."""
    arrival = "" if probed.host.is_local else _login_address(probed)
    found = [each for each in probed.facts["addresses"] if not network.is_loopback(each["ip"])]
    return sorted(found, key=lambda each: each["ip"] != arrival)


def _login_address(probed: ProbedHost) -> str:
    words = probed.facts["environment"].get("SSH_CONNECTION", "").split()
    return words[2].removeprefix("::ffff:") if len(words) == 4 else ""
