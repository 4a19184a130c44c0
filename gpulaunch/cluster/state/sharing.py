"""Which parts of a record all controllers share, and which are each one's own.

A controller's own are how it logs in, the names by which it reaches the hosts, what it knows of
earlier runs, and whether the paths of the start are its paths.
"""

from __future__ import annotations

from dataclasses import replace

from gpulaunch.hostfile import Host

from .record import HostRecord, Record, address_of, at_address


def for_master(record: Record) -> Record:
    """The shared record, in which each host has the name that it joined under."""
    hosts = [
        replace(host, host=at_address(host.host, host.joined_as or host.host), joined_as=None)
        for host in record.hosts
        if host.log_directory
    ]
    sync = replace(record.sync, elsewhere=None)
    return replace(record, hosts=hosts, previous=None, sync=sync)


def for_other_host(record: Record, master: HostRecord, host: HostRecord) -> Record:
    """What any other host keeps. It is never updated, and only serves to find the master."""
    return for_master(replace(record, hosts=[master, host], workers=[]))


def adopt(own: Record, shared: Record, machine: str | None) -> Record:
    """`own`, with what other controllers have changed. `machine` is this one."""
    known = {host.label: host for host in own.hosts}
    is_stopping = own.state != "running"
    hosts = [_adopt_host(known.get(h.label), h, machine, is_stopping) for h in shared.hosts]
    labels = {host.label for host in hosts}
    return replace(
        shared,
        state=own.state,
        reason=own.reason,
        login=own.login,
        hosts=hosts + [host for host in own.hosts if host.label not in labels],
        previous=own.previous,
        sync=replace(shared.sync, elsewhere=own.sync.elsewhere),
    )


def reached_at(host: HostRecord, address: Host) -> HostRecord:
    """The same host, to which this controller logs in with that name, user and port."""
    joined_as = host.joined_as or host.host
    is_same = address_of(address) == address_of(joined_as)
    here = at_address(host.host, address)
    return replace(host, host=here, joined_as=None if is_same else joined_as)


def _adopt_host(
    own: HostRecord | None, shared: HostRecord, machine: str | None, is_stopping: bool
) -> HostRecord:
    if own and address_of(own.joined_as or own.host) == address_of(shared.host):
        is_clean = shared.is_clean or (is_stopping and own.is_clean and bool(own.log_directory))
        host = replace(shared, login_seconds=own.login_seconds, is_clean=is_clean)
        return reached_at(host, own.host)
    if shared.host.is_local and shared.machine != machine:  # Another controller's `localhost`.
        return reached_at(shared, Host(shared.hostname))
    return shared
