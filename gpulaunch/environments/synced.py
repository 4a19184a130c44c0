"""`--sync-env` and `--requirements`: giving each host an environment that it can run."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from gpulaunch.base.text import format_size, plural
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.pool import gather_by_host
from gpulaunch.cluster.facts import WorkloadPython
from gpulaunch.cluster.lifecycle.preflight import ProvidedPythons
from gpulaunch.cluster.plan.model import Diagnostics, ProbedHost
from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.errors import HostError, Problem, fold, fold_names, host_problem
from gpulaunch.files.transfer import Destination, Transfer, files_on, patient_client
from gpulaunch.reporter import Reporter

from .calls import ENVIRONMENTS, EnvironmentCalls
from .choice import EnvironmentChoice, EnvironmentChoices
from .compatibility import Cuda, why_foreign
from .local import LocalEnvironment
from .messages import Platform
from .project import activated_prefix

_WHEN_FULL = "`gpulaunch clean` frees space there, or choose another --cache-directory"


@dataclass
class SyncedEnvironments(ProvidedPythons):
    """The environments that were sent."""

    cuda: dict[str, Cuda] = field(default_factory=dict)
    editable_packages: set[str] = field(default_factory=set)
    """Those in the synced directory."""
    stamps: dict[str, str] = field(default_factory=dict)

    def add(self, label: str, choice: EnvironmentChoice, python: WorkloadPython) -> None:
        self.pythons[label] = python
        self.cuda[label] = choice.tree.cuda
        self.editable_packages.update(choice.tree.editables.synced_packages)

    def check(self, probed: ProbedHost, diagnostics: Diagnostics) -> None:
        """Warn of packages that cannot use a host's GPUs. Any driver of their major CUDA can."""
        built_for = self.cuda.get(probed.label)
        newest = probed.facts["driver"].get("cuda_version")
        if not (built_for and newest):
            return
        if built_for.major and newest // 1000 < built_for.major:
            what = f"its driver runs CUDA up to {newest // 1000}.{newest % 1000 // 10}"
            what += f", but the packages are for CUDA {built_for.major}"
            fix = f"install their builds for CUDA {newest // 1000} here, or upgrade that driver"
            diagnostics.warn("packages", probed.label, what, fix)
        if built_for.has_cpu_torch:
            fix = "install a build with CUDA here; for --requirements, set UV_TORCH_BACKEND=cu128"
            diagnostics.warn("packages", probed.label, "gets a PyTorch without CUDA", fix)

    def noted_in(self, settings: SyncSettings) -> SyncSettings:
        packages = sorted(self.editable_packages)
        return replace(settings, editable_packages=packages, environment_stamps=self.stamps)


@dataclass(frozen=True)
class _Host:
    connection: HostConnection
    calls: EnvironmentCalls
    platform: Platform

    @property
    def label(self) -> str:
        return self.connection.label


class EnvironmentSender:
    """One sending to all hosts. Making it begins the work here: close it unless you call `send`."""

    def __init__(self, settings: SyncSettings, reporter: Reporter) -> None:
        self._settings = settings
        self._reporter = reporter
        self._choices = EnvironmentChoices(settings, reporter)
        self._lacking: dict[EnvironmentChoice, dict[str, _Host]] = defaultdict(dict)
        self._notices: list[Problem] = []
        self._result = SyncedEnvironments()

    async def send(self, connections: Mapping[str, HostConnection]) -> SyncedEnvironments:
        """Raises InputError for a fault of this machine's."""
        with closing(self):
            local = await self._choices.local
            if not (self._settings.requirements or self._settings.environment_stamps):
                self._say_which(local)
            _, self._result.failures = await gather_by_host(
                {label: self._provide(each, local) for label, each in connections.items()}
            )
            for problem in fold(self._notices):
                self._reporter.notice(problem)
            for choice, hosts in self._lacking.items():
                await self._install(choice, [hosts[k] for k in connections if k in hosts])
        self._result.stamps = self._choices.stamps
        return self._result

    def close(self) -> None:
        self._choices.close()

    def _say_which(self, local: LocalEnvironment) -> None:
        """At a start, where the user has not chosen the environment by activating it."""
        if activated_prefix():
            return
        if local.prefix == os.environ.get("CONDA_PREFIX"):
            whose = "conda's base"
        elif local.prefix == sys.prefix:
            whose = "gpulaunch's own"
        else:
            whose = "the project's"
        what = f"no environment is activated, so the hosts get {whose} environment, {local.prefix}"
        self._reporter.notice(Problem("", what))

    async def _provide(self, connection: HostConnection, local: LocalEnvironment) -> None:
        """Find the host's environment there, or note which one it must be sent."""
        calls = patient_client(connection, ENVIRONMENTS)
        signatures = self._choices.signatures
        platform = await calls.describe_platform(self._settings.cache_directory, list(signatures))
        host = _Host(connection, calls, platform)
        copy = self._choices.copy
        if copy:
            why_not = why_foreign(platform["architecture"])
            if not why_not and platform["signatures"] == list(signatures.values()):
                await self._use_in_place(host, copy, local)
                return
            why_not = why_not or await self._try(host, copy)
            if not why_not:
                return
            if not platform["has_own_python"]:
                what = f"this environment cannot run there: {why_not}"
                fix = "install a Python 3.10 or later there, and it gets packages made for that"
                raise HostError(host_problem(host.label, what, fix))
            what = f"{why_not}, so it gets these packages as built for it, for its own Python"
            self._notices.append(host_problem(host.label, what))
        why_not = await self._try(host, await self._choices.built_for(platform))
        if why_not:
            what = f"the packages cannot run there: {why_not}"
            raise HostError(host_problem(host.label, what, "name a version with a wheel for it"))

    async def _use_in_place(
        self, host: _Host, copy: EnvironmentChoice, local: LocalEnvironment
    ) -> None:
        additions = self._choices.additions
        if additions is None:
            python = await host.calls.activate_in_place(
                local.python, copy.tree.details["variables"]
            )
            self._result.add(host.label, copy, python)
        elif not await self._find(host, additions):
            self._lacking[additions][host.label] = host

    async def _try(self, host: _Host, choice: EnvironmentChoice) -> str | None:
        """Why it cannot run there. If it can, the host has it or will be sent it."""
        if await self._find(host, choice):
            return None
        why_not = await choice.why_not_on(host.platform["glibc"])
        if not why_not:
            self._lacking[choice][host.label] = host
        return why_not

    async def _find(self, host: _Host, choice: EnvironmentChoice) -> bool:
        manifest = await choice.manifest()
        python = await host.calls.find_environment(host.platform["cache"], manifest.digest)
        if python:
            self._result.add(host.label, choice, python)
        return bool(python)

    async def _install(self, choice: EnvironmentChoice, hosts: list[_Host]) -> None:
        manifest = await choice.manifest()
        settings = self._settings
        stores = {
            host.label: Destination(
                host.connection, f"{host.platform['cache']}/objects", _WHEN_FULL
            )
            for host in hosts
        }
        transfer = Transfer(manifest, stores, settings, self._reporter, "Sending the environment")
        failures = await transfer.run()

        async def build(host: _Host) -> int:
            await host.calls.build_environment(host.platform["cache"], manifest.digest)
            await files_on(host.connection).end_transfer()
            size = await host.calls.trim_cache(host.platform["cache"], settings.cache_size)
            if not await self._find(host, choice):
                raise HostError(host_problem(host.label, "the environment vanished from its cache"))
            return size

        sizes, late = await gather_by_host(
            {host.label: build(host) for host in hosts if host.label not in failures}
        )
        self._result.failures |= failures | late
        if sizes and choice is not self._choices.additions:
            name = settings.requirements or (await self._choices.local).prefix
            what = (
                f"got the environment of {name}: {plural(manifest.files, 'file')}, "
                f"{format_size(manifest.size)}, for which {format_size(transfer.sent)} were sent"
            )
            self._reporter.notice(Problem(fold_names(sizes), what))
        if over := [label for label, size in sizes.items() if size > settings.cache_size]:
            what = f"what is in use takes more than the cache's {format_size(settings.cache_size)}"
            self._reporter.warn(Problem(fold_names(over), what, "raise --cache-size"))
