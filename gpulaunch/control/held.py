"""A cluster that lasts as long as its holder: what `run` and `Cluster` share."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from ..errors import HostError, LoginError, Problem, StopError
from ..options import Options
from .access import Access, open_access
from .fleet import Fleet, to_the_end
from .record import Record, make_up_name
from .reporter import Reporter
from .request import Request
from .start import Started, start
from .stop import Outcome, Undrained, stop

_LONGEST_PAUSE = 10
_SHORTEST_WAIT = 2


@dataclass
class Held:
    started: Started
    access: Access
    outcome: Outcome = field(default_factory=Outcome)
    """Filled in once the cluster has been stopped."""


@asynccontextmanager
async def hold(request: Request, reporter: Reporter, take_over: bool) -> AsyncIterator[Held]:
    """Start a cluster, keep its lease, and always stop it."""
    options = replace(request.options, name=request.options.name or make_up_name())
    async with Fleet(options, reporter.prompter) as fleet:
        request = replace(request, options=options)
        started = await start(fleet, request, reporter, replace=take_over, lease=options.lease)
        fleet.connector.prompter = None  # The terminal is the client's now.
        record, held = started.record, None
        renewing = asyncio.create_task(_renew(fleet, record, options.lease))

        async def stop_with(options: Options) -> Outcome:
            reason = "its client has finished"
            return await stop(fleet, record, options, reporter, only_this_run=True, reason=reason)

        async def release() -> None:
            try:
                outcome = await stop_with(options)
            except Undrained as error:  # Work that can never finish must not keep the GPUs.
                await stop_with(replace(options, drain=False))
                what = "the cluster was stopped with work unfinished"
                raise StopError(*error.causes, Problem("--drain", what)) from None
            finally:
                renewing.cancel()
            if held:
                held.outcome = outcome

        try:
            async with open_access(fleet, record) as access:
                held = Held(started, access)
                yield held
        finally:
            await to_the_end(release())


async def _renew(fleet: Fleet, record: Record, lease: float) -> None:
    """Only the master holds the lease; the other hosts stop with it."""
    pause = min(lease / 5, _LONGEST_PAUSE)
    wait = max(pause, _SHORTEST_WAIT)
    # After an outage, TCP may take minutes to try the old connection again. That one carries
    # the client's tunnels and so must stay; a second login renews in the meantime.
    spare = replace(record.master, label=f"{record.master.label} (lease)")
    while True:
        with suppress(HostError):
            try:
                await fleet.ask(record, record.master, "renew", wait, lease=lease)
            except LoginError:
                try:
                    await fleet.link(spare, max(wait, lease / 20))
                    await fleet.ask(record, spare, "renew", wait, lease=lease)
                finally:
                    await fleet.hang_up(spare.label)
        await asyncio.sleep(pause)
