"""Dask's part in the life of a cluster."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from gpulaunch.base.debug import ignoring
from gpulaunch.base.rpc import describe_os_error
from gpulaunch.base.text import fold_numbers, plural
from gpulaunch.cluster import hooks
from gpulaunch.cluster.calls import LIFECYCLE
from gpulaunch.cluster.connection.cluster import Answer, ClusterConnection
from gpulaunch.cluster.host import rundir
from gpulaunch.cluster.messages import AgentStatus
from gpulaunch.cluster.plan.model import HostPlan
from gpulaunch.cluster.state.record import HostRecord, Record, name_flag
from gpulaunch.cluster.status import Status
from gpulaunch.errors import HostError, Problem, StartError, StateError
from gpulaunch.options import Options
from gpulaunch.options.values import format_size
from gpulaunch.reporter import Reporter

from .access import client_environment, direct_dashboard, scheduler_socket
from .calls import DASK
from .client_config import ClientSettings
from .messages import DaskAssignment, DaskProcessSpec, dask_report
from .options import DaskOptions
from .record import DaskRecord, has_dask
from .status import add_section


class Hooks(hooks.Hooks):
    def pack_files(self, options: Options) -> dict[str, bytes]:
        if not options.of(DaskOptions).preload:
            return {}
        from gpulaunch.files.uploads import pack_preloads

        return pack_preloads(options.of(DaskOptions).preload)

    def tabulate_plan(self, plans: Sequence[HostPlan]) -> list[dict[str, object]]:
        rows = []
        for plan in plans:
            processes: DaskAssignment | None = plan.assignment["workloads"].get("dask")
            if processes:
                specs = filter(None, [processes["scheduler"], *processes["workers"]])
                rows += [_plan_row(plan, spec) for spec in specs]
        return rows

    def fill_record(self, record: Record, options: Options) -> None:
        options = options.of(DaskOptions)
        record.preloads = options.preload
        DaskRecord(
            client=ClientSettings.of(options),
            has_dask=options.dask,
            scheduler_file=options.scheduler_file,
            has_memory_pools=bool(options.rmm_pool_size) and not options.wants_memcheck,
        ).store_in(record)

    def on_launched(
        self, record: Record, statuses: Mapping[str, AgentStatus], reporter: Reporter
    ) -> None:
        endpoints = dask_report(statuses.get(record.master.label)).get("endpoints")
        if not endpoints:
            return
        stored = replace(DaskRecord.of(record), endpoints=endpoints)
        stored.store_in(record)
        if stored.scheduler_file:
            content = json.dumps(endpoints["identity"], indent=2).encode()
            try:
                rundir.write_private(Path(stored.scheduler_file), content)
            except OSError as error:
                raise StartError(Problem("--scheduler-file", describe_os_error(error))) from None

    def environment(self, record: Record, host: HostRecord, run_directory: str) -> dict[str, str]:
        return client_environment(record, host, run_directory) if has_dask(record) else {}

    def describe_next_steps(self, record: Record, client_env: str) -> dict[str, str]:
        stored = DaskRecord.of(record)
        if not stored.endpoints:
            return {}
        flag = name_flag(record.name)
        name = "" if record.name == "default" else f'"{record.name}"'
        steps = {
            "Scheduler": stored.endpoints["scheduler"],
            "From Python": f"client = gpulaunch.connect({name})",
            "From a shell": f'eval "$(gpulaunch env{flag})"    # then a plain Client() connects',
            f"On {record.master.label}": f". {client_env}",
        }
        if stored.client.has_dashboard:
            steps["Web dashboard"] = direct_dashboard(record) or f"gpulaunch dashboard --web{flag}"
        return steps

    def describe_limits(self, record: Record) -> list[Problem]:
        path = DaskRecord.of(record).scheduler_file
        if not path or os.path.exists(path):
            return []
        what = f"the scheduler file {path} was written only on {record.started_on}"
        fix = f"gpulaunch.connect(), or `gpulaunch env{name_flag(record.name)}`"
        return [Problem("", what, fix)]

    def master_ports(self, record: Record) -> dict[str, int]:
        return {"--scheduler-port": scheduler_socket(record)[1]} if has_dask(record) else {}

    def add_to_status(self, status: Status, record: Record, answers: Mapping[str, Answer]) -> None:
        add_section(status, record, answers)

    def describe_use(self, status: AgentStatus) -> list[str]:
        activity = dask_report(status).get("activity")
        if not activity:
            return ["has a scheduler that is too busy to answer"] if _has_scheduler(status) else []
        counts = {
            "client": activity["clients"],
            "running task": activity["running"],
            "waiting task": activity["waiting"],
            "held result": activity["held"],
        }
        found = [plural(count, noun) for noun, count in counts.items() if count]
        return [f"has {', '.join(found)}"] if found else []

    @asynccontextmanager
    async def vacating(self, cluster: ClusterConnection, labels: set[str]) -> AsyncIterator[None]:
        if has_dask(cluster.record):
            await _retire_workers(cluster, labels)
        yield

    async def drain(self, cluster: ClusterConnection) -> bool:
        if _has_scheduler(await (await cluster.agent(LIFECYCLE)).snapshot()):
            await (await cluster.agent(DASK, timeout=None)).drain_tasks()
        return False

    def on_ended(self, record: Record) -> None:
        """A scheduler file that a later cluster has written meanwhile stays."""
        stored = DaskRecord.of(record)
        if stored.scheduler_file and stored.endpoints:
            with ignoring(OSError, ValueError, AttributeError):
                content = json.loads(Path(stored.scheduler_file).read_bytes())
                if content.get("id") == stored.endpoints["identity"]["id"]:
                    os.unlink(stored.scheduler_file)


def _has_scheduler(status: AgentStatus) -> bool:
    scheduler = dask_report(status).get("scheduler")
    return bool(scheduler and scheduler["state"] == "running")


def _plan_row(plan: HostPlan, spec: DaskProcessSpec) -> dict[str, object]:
    numbers = {worker.name: worker.id for worker in plan.workers}
    limit = spec["keywords"].get("memory_limit")
    pool = spec["rmm"]["pool_size"] if spec["rmm"] else None
    return {
        "#": numbers.get(spec["name"]),
        "Name": spec["name"],
        "Host": plan.label,
        "Address": "{ip} ({interface})".format(**plan.address),
        "Devices": spec["env"]["CUDA_VISIBLE_DEVICES"] or None,
        "CPUs": fold_numbers(spec["cpus"]) or None,
        "Threads": spec["keywords"].get("nthreads"),
        "Memory": format_size(limit) if isinstance(limit, int) and limit else None,
        "Pool": format_size(pool) if pool else None,
        "UCX": spec["net_devices"],
        "Python": plan.probed.facts["python"],
    }


async def _retire_workers(cluster: ClusterConnection, labels: set[str]) -> None:
    names = [worker.name for worker in cluster.record.workers if worker.host in labels]
    cluster.reporter.progress("Moving results", 0, 1)
    try:
        master = await cluster.connect()
        dask = await cluster.agent(DASK, timeout=None)
        await master.call_with_heartbeat(dask.retire_workers(names))
    except HostError as error:
        where = f"{', '.join(sorted(labels))} stays"
        raise StateError(*(replace(each, where=where) for each in error.problems)) from None
    cluster.reporter.progress("Moving results", 1, 1)
