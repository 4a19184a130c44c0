"""Logging in to every host, probing it and planning: all that `start`, `check` and `add` share."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import LoginError, Problem, StartError, fold, fold_names
from ..hosts import Host
from ..node.schema import Address, Warmup
from ..options import Options
from ..plan import cluster, inherited, network, roster
from ..plan.model import Controller, Finding, Findings, HostPlan, Site
from ..plan.processes import Numbering
from ..plan.routes import Door
from ..plan.verdict import Verdict, completed
from .bootstrap import Recipe
from .fleet import LOGIN_TIMEOUT, Fleet, each
from .link import Link
from .reporter import Reporter
from .routes import Router
from .stop import stop_host

_GPU_TIMEOUT = 30.0
_QUIET_START = 0.5  # Drawing the progress display at once would delay the logins.


def new_run_id() -> str:
    """Sorts by time, since it also names the run's log directories."""
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(4).hex()


def working_directory() -> str | None:
    with suppress(OSError):
        return os.getcwd()
    return None


@dataclass
class Survey:
    """Its steps run in order; each adds to `findings` and goes on with the hosts that it can."""

    fleet: Fleet
    hosts: Mapping[str, Host]
    options: Options
    controller: Controller
    reporter: Reporter
    run: str = field(default_factory=new_run_id)
    likely_python: str = sys.executable
    likely_workdir: str | None = field(default_factory=working_directory)
    findings: Findings = field(default_factory=Findings)
    sites: list[Site] = field(default_factory=list)
    addresses: dict[str, Address] = field(default_factory=dict)
    time_used: float = 0
    """Of the start timeout. Logins have their own, which leaves out the time spent at prompts."""

    def __post_init__(self) -> None:
        self.warmup: Warmup = inherited.warmup(self.options, self.controller)
        self._warm: dict[str, str] = {}  # By machine, the label whose login started its agent.
        self._second_names: set[str] = set()

    @property
    def master(self) -> Site | None:
        return next((site for site in self.sites if site.host.master), None)

    async def probe(self, warm_up: bool) -> None:
        """With `warm_up`, agents start at once, so that Dask is imported while we plan."""
        done = 0

        def report() -> None:
            self.reporter.progress("Probing hosts", done, len(self.hosts))

        async def visit(label: str, host: Host) -> Site:
            nonlocal done
            try:
                return await self._visit(label, host, warm_up)
            finally:
                done += 1
                report()

        slow = asyncio.get_running_loop().call_later(_QUIET_START, report)
        try:
            sites, failures = await each({k: visit(k, host) for k, host in self.hosts.items()})
        finally:
            slow.cancel()
        for error in failures.values():
            topic = "login" if isinstance(error, LoginError) else "python"
            self.findings += [Finding(topic, "error", problem) for problem in error.problems]
        self.sites = roster.one_per_machine(sites.values(), self.findings)
        self._second_names = sites.keys() - {site.label for site in self.sites}
        if warm_up:
            await self._move_agents_to_first_names()

    async def warm_up(self, link: Link) -> None:
        options, tethered = self.options, self.fleet.login.transport == "srun"
        arguments = {"name": options.cluster, "run": self.run, "warmup": self.warmup}
        timeout = options.start_timeout
        await link.call("launch", timeout, **arguments, tethered=tethered, timeout=timeout)

    def lay_out(self, outlives_login: bool, versions: Mapping[str, str] | None = None) -> None:
        self.layout = cluster.lay_out(
            self.sites, self.options, self.controller, self.findings, outlives_login, versions
        )
        self.options = self.layout.options

    async def route(self) -> None:
        """Find the addresses for a new cluster."""
        if master := self.master:
            others = [site for site in self.sites if site is not master]
            self.addresses = await self._router.route(master, others)
            await self._check_paths(master.label)

    async def route_to(
        self, master: str, address: Address, scheduler_port: int, agent_port: int
    ) -> None:
        """Find the addresses for hosts that join a running cluster."""
        doors = [Door("--scheduler-port", scheduler_port), Door("--agent-port", agent_port)]
        self.addresses = await self._router.gather_at(master, [address], doors, self.sites)
        await self._check_paths(master)

    @property
    def _router(self) -> Router:
        return Router(self.fleet.links, self.options, self.findings)

    async def _check_paths(self, master: str) -> None:
        if len(self.addresses) > 1:
            counts = {label: each.count for label, each in self.layout.placements.items()}
            await self._router.check_workers(master, self.sites, self.addresses, counts)
        for site in self.sites:
            if address := self.addresses.get(site.label):
                at = f", at {address['ip']}" if site.host.master else ""
                self.findings.ok("network", site.label, f"on {address['interface']}{at}")

    def plan(self, hub_address: str, numbering: Numbering) -> list[HostPlan]:
        bad = {problem.where for problem in self.findings.problems("error")}
        return cluster.plan_hosts(
            [site for site in self.sites if site.label not in bad],
            self.layout,
            self.addresses,
            self.warmup,
            self.controller,
            run=self.run,
            hub_address=hub_address,
            numbering=numbering,
        )

    def plan_cluster(self) -> list[HostPlan]:
        """Raises StartError, unless --min-workers lets the cluster go without the bad hosts."""
        master = self.master
        if not master or master.label not in self.addresses:
            raise StartError(*self.findings.problems("error"))
        plans = self.plan(self.addresses[master.label]["ip"], Numbering())
        self.require_enough(plans, self.findings.problems("error"))
        if not any(plan.workers for plan in plans) and self.options.devices == "free":
            raise StartError(Problem("", "no GPU is free", "`gpulaunch check` shows who uses them"))
        return plans

    def verdict(self) -> Verdict:
        """What `start` would do from here."""
        try:
            plans, refusal = self.plan_cluster(), None
        except StartError as error:
            plans, refusal = [], error.problems
        silent = self.hosts.keys() - {site.label for site in self.sites} - self._second_names
        return Verdict(
            would_start=refusal is None,
            workers=sum(len(plan.workers) for plan in plans),
            findings=completed(self.findings, refusal or (), list(self.hosts), self.sites),
            silent=[label for label in self.hosts if label in silent],
        )

    def require_enough(self, plans: list[HostPlan], problems: list[Problem]) -> None:
        machines = {k: host for k, host in self.hosts.items() if k not in self._second_names}
        needed = cluster.workers_needed(machines, self.layout)
        count = sum(len(plan.workers) for plan in plans)
        has_master = any(plan.site.host.master for plan in plans)
        only_hosts = all(problem.where in self.hosts for problem in problems)
        if problems and not (needed and has_master and only_hosts):
            raise StartError(*problems)
        if needed and count < needed:
            what = f"{needed} workers are needed, but only {count} can be had"
            raise StartError(*problems, Problem("--min-workers", what))

    def report_left_out(self, problems: list[Problem]) -> None:
        for problem in fold(problems):
            self.reporter.warn(problem)
        if problems:
            names = fold_names(problem.where for problem in problems)
            fix = "once mended, join them with `gpulaunch add`"
            self.reporter.warn(Problem(names, "left out, as --min-workers allows", fix))

    async def _move_agents_to_first_names(self) -> None:
        """A machine's agent comes from its quickest login, which may not be the one kept."""
        links = self.fleet.links
        for site in self.sites:
            if (other := self._warm[site.facts["machine"]]) != site.label:
                await stop_host(links[other], self.options.cluster, [self.run], "it has two names")
                await self.warm_up(links[site.label])

    async def _visit(self, label: str, host: Host, warm_up: bool) -> Site:
        options, timeout = self.options, self.options.start_timeout
        recipe = Recipe(
            python=host.python or options.python,
            likely_python=self.likely_python,
            setup=options.setup,
            conda_env=options.conda_env,
            env=options.env,
        )
        link = await self.fleet.open(
            label, host, recipe, min(LOGIN_TIMEOUT, timeout / 2), timeout / 2
        )
        begun = time.monotonic()
        identity = {"name": options.cluster, "run": self.run}
        if warm_up and self._warm.setdefault(link.machine, label) == label:
            await self.warm_up(link)
        ports = [port.number for port in network.master_ports(options)]
        facts = await link.call(
            "probe",
            timeout,
            **identity,
            ports=ports + network.worker_ports(options) + network.worker_web_ports(options),
            gpu_timeout=None if options.arch == "cpu" else min(_GPU_TIMEOUT, timeout / 2),
            directories={
                "work": options.workdir or self.likely_workdir,
                "local": options.local_directory,
                "log": options.log_directory,
                "spare_log": None,
            },
        )
        self.time_used = max(self.time_used, time.monotonic() - begun)
        return Site(label, host, facts)
