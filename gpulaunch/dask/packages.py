"""Whether the hosts have the packages that Dask's processes need, and the same versions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from gpulaunch.cluster.plan.model import ControllerInfo, Diagnostics, Placement, ProbedHost
from gpulaunch.environments.options import EnvironmentOptions
from gpulaunch.errors import Problem

from . import memory
from .options import DaskOptions

OLDEST_DISTRIBUTED = (2025, 5)
PACKAGES = (
    *("dask", "distributed", "bokeh"),
    *("cudf", "cupy", "dask_cuda", "rmm", "torch"),
    *("distributed_ucxx", "ucp"),
)
_SEND_OURS = "--sync-env gives the hosts this machine's packages"
_PIP_NAMES = {
    "rmm": "rmm-cu13 (or -cu12)",
    "cupy": "cupy-cuda13x (or 12x)",
    "cudf": "cudf-cu13 (or -cu12)",
    "dask_cuda": "dask-cuda",
}


def versions_of(probed: ProbedHost) -> dict[str, str]:
    """The versions that hosts must share. Pickles need the same minor version of Python."""
    packages = probed.facts["packages"]
    known = {name: packages[name] for name in ("dask", "distributed") if packages.get(name)}
    return {"Python": probed.facts["python_version"].rpartition(".")[0], **known}


def check_versions(
    hosts: Sequence[ProbedHost],
    controller: ControllerInfo,
    diagnostics: Diagnostics,
    required: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Returns the cluster's versions: those `required`, else those that most hosts have."""
    found = {probed.label: versions_of(probed) for probed in hosts}
    common = dict(required or {})
    for name in ("Python", "dask", "distributed"):
        votes = Counter(each[name] for each in found.values() if name in each)
        for version, _ in votes.most_common(1):
            common.setdefault(name, version)
    for label, versions in found.items():
        odd = _differences(versions, common)
        for names, own, usual in odd:
            what = f"{names} {own}, the others have {usual}"
            fix = f"{_SEND_OURS}; or install {names} {usual} there, or point python= at that"
            diagnostics.error("versions", label, what, fix)
        if not odd:
            diagnostics.ok("versions", label, ", ".join(map(" ".join, versions.items())))
    for names, own, usual in _differences(controller.versions, common):
        what = f"{names} {own}, the hosts have {usual}; a client here may fail"
        fix = f"{_SEND_OURS}; or install {names} {usual} here, or run clients with `gpulaunch exec`"
        diagnostics.add("versions", "warning", Problem("this machine", what, fix))
    return common


def _differences(own: Mapping[str, str], usual: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Names, their version and the usual one. Dask and distributed mostly differ together."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, version in own.items():
        if usual.get(name, version) != version:
            names.setdefault((version, usual[name]), []).append(name)
    return [(" and ".join(alike), *versions) for versions, alike in names.items()]


def check_packages(
    probed: ProbedHost, placement: Placement, options: DaskOptions, diagnostics: Diagnostics
) -> None:
    facts = probed.facts
    needs = {"distributed": "every host needs it"}
    if placement.gpus and memory.uses_rmm(options):
        needs["rmm"] = "the RMM options need it"
        for library in options.set_rmm_allocator_for_libs or ():
            needs[library] = "--set-rmm-allocator-for-libs names it"
    if probed.host.master and options.scheduler_rmm_pool_size:
        needs["rmm"] = "the RMM options need it"
    if placement.gpus and options.device_memory_limit:
        needs["dask_cuda"] = "--device-memory-limit needs it"
    if placement.count and options.worker_dashboard_address:
        needs["bokeh"] = "--worker-dashboard-address needs it"
    for package, why in needs.items():
        if package not in facts["packages"]:
            pip_name = _PIP_NAMES.get(package, package)
            what = f"{facts['python']} has no {pip_name.split()[0]}: {why}"
            diagnostics.error("packages", probed.label, what, _how_to_install(pip_name, options))
    if placement.gpus and options.enable_cudf_spill and "cudf" not in facts["packages"]:
        what = "has no cuDF, so --enable-cudf-spill does nothing there"
        diagnostics.warn(
            "packages", probed.label, what, _how_to_install(_PIP_NAMES["cudf"], options)
        )

    version = facts["packages"].get("distributed", "")
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if len(numbers) == 2 and numbers < OLDEST_DISTRIBUTED:
        what = "distributed {} is older than {}.{}".format(version, *OLDEST_DISTRIBUTED)
        diagnostics.error(
            "packages", probed.label, what, _how_to_install("-U distributed", options)
        )


def _how_to_install(package: str, options: DaskOptions) -> str:
    sent = options.of(EnvironmentOptions)
    if sent.requirements:
        return f"add {package.removeprefix('-U ')} to {sent.requirements}"
    if sent.syncs_environment:
        return f"pip install {package} here, in the environment that is sent"
    return (
        f"{_SEND_OURS}; or pip install {package} there, or choose another --python or --conda-env"
    )
