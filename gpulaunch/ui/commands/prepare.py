"""`hosts` and `check`."""

from __future__ import annotations

import json
from dataclasses import asdict

from ...control.fleet import Fleet
from ...control.request import make_request, require_hosts
from ...control.start import check
from ...errors import StartError
from ...options import flag
from ...plan.model import Finding
from ...plan.roster import with_master
from ..flags import PLANNING, Invocation, command
from ..text import harmless
from .status import json_flag


@command("hosts", "hostfile", "hosts", "hostfile_format", examples="hosts hostfile --json")
@json_flag
async def hosts_command(invocation: Invocation, as_json: bool) -> None:
    """Show how a hostfile is read. Connects to nothing."""
    hostfile = require_hosts(invocation.options, invocation.terminal)
    entries = [
        {"host": host.name, **{key: value for key, value in vars(host).items() if key != "name"}}
        for host in with_master(hostfile.hosts, None)
    ]
    if as_json:
        return print(json.dumps({"hosts": entries, "settings": hostfile.settings}, indent=2))
    from ..tables import print_table

    for entry in entries:
        devices = entry["devices"]
        entry["master"] = "master" if entry["master"] else None
        entry["repeats"] = entry["repeats"] if entry["repeats"] > 1 else None
        entry["devices"] = None if devices is None else ",".join(devices) or "none"
    headings = [key.replace("master", "role").title() for key in entries[0]]
    print_table(headings, [list(entry.values()) for entry in entries])
    for name, value in hostfile.settings.items():
        print(harmless(f"The file sets {flag(name)} {value}"))
    return None


@command("check", *PLANNING, examples="check hostfile --rmm-pool-size 60GB --protocol ucx")
@json_flag
async def check_command(invocation: Invocation, as_json: bool) -> int:
    """Check all that `start` would. Starts and stops nothing."""
    terminal = invocation.terminal
    request = make_request(invocation.layers, terminal, is_held=False)
    async with Fleet(request.options, terminal.prompter) as fleet:
        survey = await check(fleet, request, terminal)
    terminal.end_progress()
    findings, would_start = survey.findings, True
    try:
        survey.plan_cluster()
    except StartError as error:
        would_start, known = False, findings.problems("error")
        findings += [Finding("GPUs", "error", p) for p in error.problems if p not in known]
    if as_json:
        rows = [{"check": f.topic, "severity": f.severity, **asdict(f.problem)} for f in findings]
        print(json.dumps({"ok": would_start, "findings": rows}, indent=2))
    else:
        from ..tables import print_findings

        print_findings(findings, list(request.hosts), [site.label for site in survey.sites])
    return 0 if would_start else 1
