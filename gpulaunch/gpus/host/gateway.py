"""The gateway's part of `gpus`: this host's GPUs, and who has them."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import Handlers, RemoteError
from ...base.run_id import RunId
from ...cluster.facts import GpuClaim
from ...cluster.host import processes, rundir
from ...cluster.host.gateway.agents import AgentManager
from ...cluster.host.gpus.driver import read_driver
from ...cluster.host.probe import system
from ..calls import GPUS, GpuSurvey


def handlers(agents: AgentManager) -> Handlers:
    return GPUS.handlers(_Surveyor(agents))


@dataclass(frozen=True)
class _Surveyor:
    """Answers `GpuCalls`."""

    agents: AgentManager

    async def survey_gpus(self, timeout: float) -> GpuSurvey:
        manifests = [manifest for _, manifest in rundir.find(None) if rundir.has_agent(manifest)]
        runs = [RunId(each["name"], each["run"]) for each in manifests]
        asking = asyncio.gather(*map(self._claims_of, runs))
        driver, claims = await asyncio.gather(read_driver(timeout), asking)
        return GpuSurvey(
            driver=driver,
            nvidia_cards=0 if driver["gpus"] else system.nvidia_cards(),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
            user=processes.user_name(os.getuid()),
            claims=[claim for of_one_run in claims for claim in of_one_run],
        )

    async def _claims_of(self, run: RunId) -> list[GpuClaim]:
        """Empty if its agent is frozen, or of another release. Then only the cluster is named."""
        with ignoring(RemoteError, OSError, asyncio.TimeoutError):
            agent = await self.agents.agent(run)
            return await asyncio.wait_for(agent.gpu_claims(), timeouts.AGENT_ANSWER)
        return []
