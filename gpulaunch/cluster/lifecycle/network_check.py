"""Finding, by trying them, the addresses on which the hosts really reach each other.

A host listens on each port that the cluster will need, and the other hosts connect to it. What to
try, and what the outcome means, is decided in `plan.connectivity`.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from gpulaunch.cluster import local_info
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.cluster.facts import Address, ProbeTarget
from gpulaunch.cluster.plan import connectivity
from gpulaunch.cluster.plan.connectivity import PortProbe, ProbeResult
from gpulaunch.cluster.plan.model import Diagnostics, Layout, ProbedHost

T = TypeVar("T")

_EPHEMERAL_PORTS = range(32768, 61000)


class ConnectivityCheck:
    """Gives each host's address by label. A host without one has an error in the diagnostics."""

    def __init__(
        self, connections: Mapping[str, HostConnection], layout: Layout, diagnostics: Diagnostics
    ) -> None:
        self._connections = connections
        self._diagnostics = diagnostics
        self._options = layout.options
        self._placements = layout.placements

    async def for_new_cluster(self, hosts: Sequence[ProbedHost]) -> dict[str, Address]:
        master = next((each for each in hosts if each.host.master), None)
        if not master:
            return {}
        if others := [each for each in hosts if each is not master]:
            offered = connectivity.master_addresses(master, self._options, self._diagnostics)
            ports = await self._listen(
                master.label, connectivity.master_probes(master, self._options)
            )
            addresses = await self._choose_addresses(master.label, offered, ports, others)
            await self._listen(master.label, [])
        else:
            stated = connectivity.stated_addresses(master, self._options, self._diagnostics)
            if stated is None:
                stated = [connectivity.lone_address(master, local_info.machine())]
            addresses = {master.label: stated[0]} if stated else {}
        return await self._with_workers_checked(master.label, hosts, addresses)

    async def for_joining_hosts(
        self,
        master: str,
        address: Address,
        ports: Mapping[str, int],
        hosts: Sequence[ProbedHost],
    ) -> dict[str, Address]:
        """`ports` are those on which the master listens already, by flag."""
        probes = [PortProbe(flag, port) for flag, port in ports.items()]
        addresses = await self._choose_addresses(master, [address], probes, hosts)
        return await self._with_workers_checked(master, hosts, addresses)

    async def _choose_addresses(
        self,
        master: str,
        offered: Sequence[Address],
        ports: Sequence[PortProbe],
        others: Sequence[ProbedHost],
    ) -> dict[str, Address]:
        """Choose among the master's addresses, which settles the other hosts' as well."""
        hosts = {each.label: each for each in others}
        stated = {
            label: connectivity.stated_addresses(each, self._options, self._diagnostics)
            for label, each in hosts.items()
        }
        if not (offered and ports):
            return {}  # The reason has been reported.
        results = await self._try_master(hosts, offered, ports)
        chosen = connectivity.best_address(offered, results.values())
        addresses = {master: chosen}
        for label, by_ip in results.items():
            result = by_ip[chosen["ip"]]
            if result.failures:
                problem = connectivity.cannot_reach(label, master, chosen, result)
                self._diagnostics.add("network", "error", problem)
            if own := connectivity.own_address(hosts[label], result, stated[label]):
                addresses[label] = own
        return addresses

    async def _with_workers_checked(
        self, master: str, hosts: Sequence[ProbedHost], addresses: dict[str, Address]
    ) -> dict[str, Address]:
        reached = [each for each in hosts if each.label in addresses]
        if len(addresses) > 1:
            await self._check_workers(master, reached, addresses)
        for each in reached:
            address = addresses[each.label]
            at = f", at {address['ip']}" if each.host.master else ""
            self._diagnostics.ok("network", each.label, f"on {address['interface']}{at}")
        return addresses

    async def _check_workers(
        self, master: str, hosts: Sequence[ProbedHost], addresses: Mapping[str, Address]
    ) -> None:
        """Workers fetch from each other, and the master from all of them."""
        sample = random.choice(_EPHEMERAL_PORTS)
        listening = {}
        for each in hosts:
            count = self._placements[each.label].count
            if wanted := connectivity.worker_probes(each, count, self._options, sample):
                listening[each.label] = self._listen(each.label, wanted)
        ports = await self._gather(listening)
        peers = connectivity.peers_to_try(master, list(ports))
        tried = await self._gather(
            {
                label: self._try(label, [(addresses[peer]["ip"], ports[peer]) for peer in some])
                for label, some in peers.items()
            }
        )
        await self._gather({label: self._listen(label, []) for label in ports})
        results = {
            (label, peer): result
            for label, found in tried.items()
            for peer, result in zip(peers[label], found, strict=True)
        }
        known_bad = {each.host for each in self._diagnostics.problems("error") if each.host}
        for problem in connectivity.worker_problems(master, addresses, results, known_bad):
            self._diagnostics.add("network", "error", problem)

    async def _try_master(
        self,
        hosts: Mapping[str, ProbedHost],
        offered: Sequence[Address],
        ports: Sequence[PortProbe],
    ) -> dict[str, dict[str, ProbeResult]]:
        """The results by host, then by the master's address."""
        ips = [address["ip"] for address in offered]

        async def try_from(label: str, stop_early: bool) -> dict[str, ProbeResult]:
            # An address that this host has too, such as docker0's, would lead it to itself.
            own = {address["ip"] for address in hosts[label].facts["addresses"]}
            foreign = [ip for ip in ips if ip not in own]
            found = await self._try(label, [(ip, ports) for ip in foreign], stop_early)
            itself = ProbeResult(None, dict.fromkeys(ports, "another machine answered"))
            return dict.fromkeys(ips, itself) | dict(zip(foreign, found, strict=True))

        results = await self._gather({label: try_from(label, True) for label in hosts})
        best = connectivity.best_address(offered, results.values())["ip"]
        doubtful = [
            label
            for label, by_ip in results.items()
            if by_ip[best].failures and any(len(r.failures) < len(ports) for r in by_ip.values())
        ]
        return results | await self._gather({label: try_from(label, False) for label in doubtful})

    async def _listen(self, label: str, probes: Sequence[PortProbe]) -> list[PortProbe]:
        """Replace the host's listeners. Returns the probes with the ports that they got."""
        gateway = self._connections[label].gateway()
        ports = await gateway.open_probe_listeners([probe.choices for probe in probes])
        listening = []
        for probe, port in zip(probes, ports, strict=True):
            if port:
                listening.append(probe.on_port(port))
            else:
                what = f"does not let you listen on port {probe.port}"
                self._diagnostics.error("ports", label, what, f"choose another with {probe.flag}")
        return listening

    async def _try(
        self,
        label: str,
        places: Sequence[tuple[str, Sequence[PortProbe]]],
        stop_early: bool = False,
    ) -> list[ProbeResult]:
        """Have that host connect to the ports at each of these addresses."""
        targets = [
            ProbeTarget(ip=ip, port=probe.port, machine=probe.machine)
            for ip, probes in places
            for probe in probes
        ]
        answers = iter(await self._connections[label].gateway().try_connect(targets, stop_early))
        results = []
        for _, probes in places:
            attempts = {probe: next(answers) for probe in probes}
            local = next((attempt["local"] for attempt in attempts.values()), None)
            failures = {probe: each["error"] for probe, each in attempts.items() if each["error"]}
            results.append(ProbeResult(local, failures))
        return results

    async def _gather(self, work: Mapping[str, Awaitable[T]]) -> dict[str, T]:
        results, failures = await gather_by_host(work)
        for problem in problems_of(failures):
            self._diagnostics.add("network", "error", problem)
        return results
