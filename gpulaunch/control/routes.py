"""Finding, by trying them, addresses on which the hosts really reach each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..node.schema import Address
from ..options import Options
from ..plan import network
from ..plan.model import Finding, Findings, Site
from . import here
from .fleet import each, problems_of
from .link import Link

_TIMEOUT = 5
_PEERS_TRIED = 8  # By each host. The master tries all; every pair would grow with the square.

Attempts = dict[tuple[str, int], dict[str, str | None]]


class Router:
    def __init__(self, links: Mapping[str, Link], options: Options, findings: Findings) -> None:
        self._links, self._options, self._findings = links, options, findings

    async def route(self, master: Site, others: Sequence[Site]) -> dict[str, Address]:
        """Each host's address, for a new cluster. A host without one has an error."""
        offered = network.stated_addresses(master, self._options, self._findings)
        if not others:
            offered = self._alone(master, offered)
            return {master.label: offered[0]} if offered else {}
        offered = network.candidates(master) if offered is None else offered
        if not offered:
            if not (master.host.interface or self._options.interface):
                what = "has no address that other hosts could reach"
                self._findings.error("network", master.label, what, "choose another master")
            return {}

        ports = network.master_ports(self._options)[:2]
        choices = [[p.number] if p.is_stated else [p.number, 0] for p in ports]
        held = [network.is_held_by_predecessor(p.number, master, self._options) for p in ports]
        # The cluster being replaced keeps its ports for now; reaching it is proof enough.
        choices = [
            [0] if is_held else choice for choice, is_held in zip(choices, held, strict=True)
        ]
        lit = await self._links[master.label].call("light_beacons", choices=choices)
        tried: dict[int, str | None] = {port: master.facts["machine"] for port in lit if port}
        tried |= {p.number: None for p, is_held in zip(ports, held, strict=True) if is_held}
        needed = {
            port: p.flag for port, p, h in zip(lit, ports, held, strict=True) if port and not h
        }
        addresses = await self.join(master.label, offered, tried, needed, others)
        await self._links[master.label].call("light_beacons", choices=[])
        return addresses

    async def join(
        self,
        master: str,
        offered: Sequence[Address],
        tried: Mapping[int, str | None],
        needed: Mapping[int, str],
        others: Sequence[Site],
    ) -> dict[str, Address]:
        """Choose among the master's addresses.

        `tried` has the machine that should answer on each port; `needed`, the flag for each port
        that must get through.
        """
        if not tried:
            return {}  # The ports are taken, which is reported already.

        async def attempt(site: Site, is_thorough: bool) -> Attempts:
            own = {address["ip"] for address in site.facts["addresses"]}
            targets = [
                (a["ip"], p, m) for a in offered if a["ip"] not in own for p, m in tried.items()
            ]
            results = await self._links[site.label].call(
                "reach", targets=targets, timeout=_TIMEOUT, any_will_do=not is_thorough
            )
            return {target[:2]: result for target, result in zip(targets, results, strict=True)}

        def reached(attempts: Attempts) -> set[str]:
            works = {target for target, result in attempts.items() if not result["error"]}
            return {ip for ip, _ in works if all((ip, port) in works for port in needed)}

        for is_thorough in (False, True):
            results, failures = await each({s.label: attempt(s, is_thorough) for s in others})
            ips = {label: reached(attempts) for label, attempts in results.items()}
            chosen = network.most_reachable(offered, ips)
            if all(chosen["ip"] in found for found in ips.values()):
                break
        self._findings += [Finding("network", "error", p) for p in problems_of(failures)]

        addresses = {master: chosen}
        for site in (site for site in others if site.label in results):
            at_chosen = {
                port: r for (ip, port), r in results[site.label].items() if ip == chosen["ip"]
            }
            stated = network.stated_addresses(site, self._options, self._findings)
            if chosen["ip"] not in ips[site.label]:
                self._report_unreached(site, master, chosen["ip"], at_chosen, needed)
            elif stated != []:
                local = next(str(r["local"]) for r in at_chosen.values() if r["local"])
                preferred = [a for a in stated or () if a["ip"] == local] or stated
                addresses[site.label] = (
                    preferred[0] if preferred else network.own_address(site, local)
                )
        return addresses

    async def check_workers(
        self,
        sites: Sequence[Site],
        addresses: Mapping[str, Address],
        visitor: str,
        counts: Mapping[str, int],
    ) -> None:
        """Workers fetch from each other, and the scheduler from all of them."""
        sites = [site for site in sites if site.label in addresses]

        async def light(site: Site) -> int | None:
            choice = (
                network.free_worker_ports(site, self._options) if self._options.worker_port else [0]
            )
            ports = await self._links[site.label].call("light_beacons", choices=[choice])
            return int(ports[0]) if ports[0] else None

        ports, _ = await each({site.label: light(site) for site in sites if counts[site.label]})
        ring = [site for site in sites if ports.get(site.label)]

        async def visit(label: str, peers: Sequence[Site]) -> None:
            targets = [
                (addresses[p.label]["ip"], ports[p.label], p.facts["machine"]) for p in peers
            ]
            results = await self._links[label].call(
                "reach", targets=targets, timeout=_TIMEOUT, any_will_do=False
            )
            for peer, (ip, port, _), result in zip(peers, targets, results, strict=True):
                if result["error"]:
                    what, fix = network.blocked(
                        peer.label, ip, port or 0, result["error"], "--worker-port"
                    )
                    # The master cannot be left out, so what it cannot reach is the peer's trouble.
                    blamed = peer.label if label == visitor else label
                    self._findings.error("network", blamed, f"{label} {what}", fix)

        peers = {s.label: (ring[i + 1 :] + ring[:i])[:_PEERS_TRIED] for i, s in enumerate(ring)}
        peers[visitor] = [site for site in ring if site.label != visitor]
        await each({label: visit(label, some) for label, some in peers.items() if some})
        await each({label: self._links[label].call("light_beacons", choices=[]) for label in ports})

    def _alone(self, master: Site, stated: list[Address] | None) -> list[Address]:
        if stated is not None:
            return stated
        is_here = master.facts["machine"] == here.machine()
        if master.host.is_local or (is_here and network.is_loopback(network.login_address(master))):
            return [network.LOOPBACK]
        return [*network.candidates(master), network.LOOPBACK]

    def _report_unreached(
        self,
        site: Site,
        master: str,
        ip: str,
        attempts: Mapping[int, Mapping[str, str | None]],
        needed: Mapping[int, str],
    ) -> None:
        failed = {port: result["error"] for port, result in attempts.items() if result["error"]}
        errors = {port: error for port, error in failed.items() if port in needed} or failed
        port, error = next(
            iter(errors.items()), (next(iter(needed), 0), "another machine answered")
        )
        flag = needed.get(port, "--scheduler-port")
        self._findings.error("network", site.label, *network.blocked(master, ip, port, error, flag))
