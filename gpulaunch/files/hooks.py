"""The part of files in a start. One that sends nothing need not wait for what that imports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpulaunch.cluster import hooks

from .options import FileOptions

if TYPE_CHECKING:
    from gpulaunch.cluster.connection.cluster import ClusterConnection
    from gpulaunch.cluster.connection.host import HostConnection
    from gpulaunch.cluster.lifecycle.preflight import StartSpec
    from gpulaunch.cluster.messages import AgentStatus, CodeAssignment
    from gpulaunch.cluster.plan.model import HostPlan
    from gpulaunch.cluster.state.record import Record, SyncSettings
    from gpulaunch.options import Options
    from gpulaunch.reporter import Reporter


class Hooks(hooks.Hooks):
    def choose_sync(self, options: Options, sync: SyncSettings) -> SyncSettings:
        return replace(sync, directory=options.of(FileOptions).synced_directory())

    def pack_files(self, options: Options) -> dict[str, bytes]:
        if not options.of(FileOptions).upload:
            return {}
        from .uploads import pack_uploads

        return pack_uploads(options.of(FileOptions).upload)

    async def check_locally(self, spec: StartSpec, reporter: Reporter, is_check: bool) -> None:
        """A directory that is too large is refused before any transfer."""
        if spec.sync.directory:
            from .code import take_snapshot

            snapshot = await take_snapshot(spec.sync)
            if is_check:  # A start reports the one that it sends.
                snapshot.report(reporter)

    async def locate_code(self, host: HostConnection, spec: StartSpec) -> CodeAssignment | None:
        if not spec.sync.directory:
            return None
        from .code import locate_code

        return await locate_code(host, spec.sync, spec.run, spec.options.has_workers)

    def fill_record(self, record: Record, options: Options) -> None:
        record.uploads = options.of(FileOptions).upload

    async def send_ahead(self, cluster: ClusterConnection, plans: Sequence[HostPlan]) -> None:
        if cluster.record.sync.directory:
            from .code import send_first_snapshot

            await send_first_snapshot(cluster, plans)

    async def equip(self, cluster: ClusterConnection, statuses: Mapping[str, AgentStatus]) -> None:
        record = cluster.record
        if not (record.sync.directory or record.parts.get("puts")):
            return
        from .put import provide_put_data
        from .sync import warn_of_kept_files
        from .transfer import files_on

        if record.master.label in statuses:  # Its agent keeps the snapshot from now on.
            await files_on(await cluster.connect()).end_transfer()
        kept = {label: status["parts"].get("unsynced", []) for label, status in statuses.items()}
        warn_of_kept_files(kept, cluster.reporter)
        await provide_put_data(cluster, [host for host in record.members if host.label in statuses])
