"""Checks of a host's directories and driver, and of what its logind does at logout."""

from __future__ import annotations

from gpulaunch.cluster.facts import DirectoryUse
from gpulaunch.options import Options

from .model import Diagnostics, ProbedHost

_DIRECTORY_USES: dict[DirectoryUse, tuple[str, str]] = {
    "local": ("spilled data goes to", "choose another --local-directory"),
    "log": ("logs go to", "choose another --log-directory"),
    "run": ("gpulaunch's own files go to", "free some space there"),
}


def check_directories(probed: ProbedHost, options: Options, diagnostics: Diagnostics) -> None:
    """Report directories that cannot be used, and defaults that were replaced by the next."""
    directories = probed.facts["directories"]
    label = probed.label
    work = directories["work"]
    if options.workdir and work["error"]:
        what = f"{work['path']} {work['error']}"
        diagnostics.error("directories", label, what, "choose another --workdir")
    for use, (instead, fix) in _DIRECTORY_USES.items():
        found = directories[use]
        if found["error"]:
            diagnostics.error("directories", label, f"{found['path']} {found['error']}", fix)
        elif found["passed_over"]:
            what = f"{found['passed_over']}; {instead} {found['path']}"
            diagnostics.notice("directories", label, what)


def check_logout(probed: ProbedHost, outlives_login: bool, diagnostics: Diagnostics) -> None:
    """Report what logind would do to the cluster once its user has logged out."""
    effect = probed.facts["logout_effect"]
    fix = "run `loginctl enable-linger` there once"
    if effect == "KillUserProcesses":
        is_fatal = outlives_login and not probed.host.is_local
        what = "logind kills processes at logout (KillUserProcesses=yes), the cluster's included"
        fix += ", so that `systemd-run --user` can take it out of the login"
        (diagnostics.error if is_fatal else diagnostics.warn)("login", probed.label, what, fix)
    elif effect == "RemoveIPC" and outlives_login:
        what = (
            "logind deletes your shared memory and semaphores at logout (RemoveIPC=yes), "
            "which can break NCCL, UCX and multiprocessing in the workers"
        )
        diagnostics.warn("login", probed.label, what, fix)
