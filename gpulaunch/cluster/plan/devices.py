"""Which GPUs get a worker, and what each worker sees."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from gpulaunch.base.text import plural
from gpulaunch.cluster.facts import Driver, Gpu, ProcessInfo
from gpulaunch.cluster.host.gpus.occupancy import (
    Occupant,
    describe_occupant,
    is_bystander,
    keeps_workers_off,
    occupants,
)
from gpulaunch.cluster.messages import ProbeReport
from gpulaunch.options import Options

from .model import Diagnostics, Placement, ProbedHost

_OR_CPU = "or use --arch cpu, or devices=none for this host"
_SKIP_OR_SHARE = "skip such GPUs with --devices free, or share them with --devices all"
_ASK_SLURM = "submit the job with --gpus-per-node=N"
_DRIVER_PROBLEMS = {
    "absent": ("has an NVIDIA card but no driver", "install the NVIDIA driver"),
    "not-loaded": ("the NVIDIA driver is not loaded", "run `sudo modprobe nvidia` there"),
    "mismatch": (
        "the NVIDIA driver and its library do not match (driver/library version mismatch)",
        "reboot it to load the updated driver",
    ),
    "hung": ("the NVIDIA driver hangs: NVML gave no answer in {}", "reboot it"),
    "broken": ("the NVIDIA driver fails: {}", "see what `nvidia-smi` says there"),
}


class PlacementError(Exception):
    """A host cannot have the GPU workers asked for. The arguments say why, and what to try."""


def wants_gpus(hosts: Iterable[ProbedHost], options: Options) -> bool:
    """Whether the cluster gets GPU workers, as opposed to CPU workers."""
    if options.arch != "auto":
        return options.arch == "gpu"
    if options.asked_for("GPU") or (isinstance(options.devices, list) and options.devices):
        return True
    return any(
        probed.host.devices
        or _host_driver_problem(probed.facts)
        or (_has_gpus(probed) and (options.devices or not _ungranted_gpus(probed)))
        for probed in hosts
        if _listed_devices(probed, options) != () and probed.host.workers != 0
    )


def place(
    probed: ProbedHost, options: Options, on_gpus: bool, diagnostics: Diagnostics
) -> Placement:
    """Decide which workers a host gets, and which GPUs its other processes see."""
    host = probed.host
    has_own_count = host.workers is not None or host.slots is not None
    count = host.workers if has_own_count else options.workers_per_host
    has_cpu_workers = not on_gpus or _listed_devices(probed, options) == ()
    if host.workers and not (
        options.has_workers or _has_gpus(probed) or _host_driver_problem(probed.facts)
    ):
        has_cpu_workers = True  # Its line asks for that many ranks.
    ungranted = _ungranted_gpus(probed)
    if ungranted and _listed_devices(probed, options) != ():
        what = f"NVML sees {plural(len(ungranted), 'GPU')} there, but Slurm granted none; "
        if probed.facts["has_gpu_gres"]:
            what += f"to use them, {_ASK_SLURM}"
        elif has_cpu_workers:
            what += "it does not manage them, so take them with --devices or --arch gpu"
        else:
            what += "it does not manage them, so they are used without a grant"
        diagnostics.notice("GPUs", probed.label, what)
    if has_cpu_workers:
        return Placement(cpu_workers=_cpu_workers(probed, options))
    try:
        if count == 0 or is_master_without_gpus(probed, options):
            return _without_workers(probed, options)
        gpus = _choose_gpus(probed, options, count, diagnostics)
    except PlacementError as error:
        diagnostics.error("GPUs", probed.label, *error.args)
        return Placement()
    return Placement(gpus=gpus, shared_gpus=gpus)


def rotation(gpus: Sequence[Gpu], position: int, installed: Sequence[Gpu]) -> str:
    """CUDA_VISIBLE_DEVICES for the worker on `gpus[position]`."""
    if not gpus:
        return ""
    # CUDA shows a process one MIG slice at most, and then nothing else.
    if _is_slice(gpus[position]):
        return str(gpus[position]["uuid"])
    order = [gpu for gpu in (*gpus[position:], *gpus[:position]) if not _is_slice(gpu)]
    # CUDA numbers only what it can use, so a lost, sliced or withheld card shifts its indices.
    plain = all(gpu["index"] == str(i) and not gpu["error"] for i, gpu in enumerate(installed))
    return ",".join(gpu["index"] if plain else str(gpu["uuid"]) for gpu in order)


def resolve(names: Iterable[str], installed: Sequence[Gpu], source: str) -> list[Gpu]:
    """The GPUs with these indices, UUIDs or UUID prefixes. A MIG card stands for its slices."""
    found: dict[str, Gpu] = {}
    for name in names:
        by_index = [gpu for gpu in installed if name in (gpu["index"], _card_index(gpu))]
        matches = by_index or _by_uuid(name, installed, source)
        if not matches:
            have = ", ".join(gpu["index"] for gpu in installed) or "none"
            raise PlacementError(
                f"{source} names GPU {name}, which it does not have (it has {have})",
                "use the indices or UUIDs that `nvidia-smi -L` shows there",
            )
        found |= {gpu["index"]: gpu for gpu in matches}
    return list(found.values())


def is_being_replaced(process: ProcessInfo, gpu: Gpu, facts: ProbeReport, options: Options) -> bool:
    """Whether a process on this GPU belongs to the cluster that this start replaces."""
    if process["user"] is not None:
        return process["cluster"] == options.cluster
    # In a container NVML gives pids that we cannot see; go by where the old workers are.
    statuses = filter(None, (earlier["status"] for earlier in facts["existing_runs"]))
    return any(w["uuid"] == gpu["uuid"] and w["pid"] for s in statuses for w in s["workers"])


def _choose_gpus(
    probed: ProbedHost, options: Options, count: int | None, diagnostics: Diagnostics
) -> tuple[Gpu, ...]:
    facts = probed.facts
    listed = _listed_devices(probed, options)
    has_workers = options.has_workers
    problem = _host_driver_problem(facts)
    if problem:
        raise PlacementError(problem[0], f"{problem[1]}, {_OR_CPU}")
    allowed = gpus = allowed_gpus(probed)
    if not allowed and _ungranted_gpus(probed):
        raise PlacementError("has no GPU that Slurm granted", f"{_ASK_SLURM}, {_OR_CPU}")
    if not allowed:
        hidden = " that CUDA_VISIBLE_DEVICES allows" if facts["driver"]["gpus"] else ""
        raise PlacementError(f"has no GPU{hidden}", f"take it out of the hostfile, {_OR_CPU}")
    if not listed and options.devices != "all":
        _require_grant(probed, allowed)
    if listed:
        gpus = resolve(listed, facts["driver"]["gpus"], "devices")
        outside = [gpu["index"] for gpu in gpus if gpu not in allowed]
        if outside:
            raise PlacementError(
                f"CUDA_VISIBLE_DEVICES there does not allow GPU {', '.join(outside)}",
                f"choose among {', '.join(gpu['index'] for gpu in allowed)}",
            )
    elif options.devices == "free":
        gpus = [gpu for gpu in gpus if not _rivals(gpu, facts, options)]
    if not listed and (has_workers or options.devices == "free"):
        gpus = _without_failed(gpus, probed, diagnostics)
    if count is not None and count > len(gpus):
        raise PlacementError(
            f"{count} workers are asked for, but it has only {len(gpus)} GPUs to give",
            "ask for fewer, or raise --nthreads: each worker needs a GPU of its own",
        )
    if probed.host.workers is None and probed.host.slots is not None:
        count = probed.host.slots
    gpus = gpus[:count]

    _check_health(gpus, probed, has_workers, diagnostics)
    for gpu in gpus:
        if has_workers and gpu["is_exclusive"]:
            _check_exclusive(gpu, probed, options, diagnostics)
        elif options.devices != "all":
            check = _check_room_for_worker if has_workers else _note_what_jobs_wait_for
            check(gpu, probed, options, diagnostics)
    unused = [gpu["index"] for gpu in facts["driver"]["gpus"] if gpu not in gpus]
    if unused:
        diagnostics.notice("GPUs", probed.label, f"GPU {', '.join(unused)} left unused")
    return tuple(gpus)


def _require_grant(probed: ProbedHost, allowed: Sequence[Gpu]) -> None:
    """PBS, LSF and Grid Engine do not tell a login which GPUs are its job's."""
    is_told = "CUDA_VISIBLE_DEVICES" in probed.facts["environment"]
    if probed.gpu_grant is not None and probed.gpu_grant < len(allowed) and not is_told:
        raise PlacementError(
            f"a login sees {plural(len(allowed), 'GPU')}, but the batch job has "
            f"{probed.gpu_grant} on a node, and the others may be somebody else's",
            "for one node, use --hosts localhost; else ask for whole nodes, or give --devices",
        )


def _without_failed(gpus: list[Gpu], probed: ProbedHost, diagnostics: Diagnostics) -> list[Gpu]:
    """A card that cannot even be read stays, since `_check_health` makes that an error."""
    failed = [gpu for gpu in gpus if _has_failed(gpu) and not gpu["error"]]
    for gpu in failed:
        what = f"GPU {gpu['index']} has failed, and is left out: {'; '.join(gpu['problems'])}"
        diagnostics.warn("GPUs", probed.label, what, "have it reset, and start again")
    if failed and failed == gpus:
        what = f"has no GPU that works: {failed[0]['problems'][0]}"
        raise PlacementError(what, f"take it out of the hostfile, {_OR_CPU}")
    return [gpu for gpu in gpus if gpu not in failed]


def _check_health(
    gpus: Sequence[Gpu], probed: ProbedHost, has_workers: bool, diagnostics: Diagnostics
) -> None:
    """Every problem comes with the same `devices=`, which goes round all of them."""
    sound = ",".join(gpu["index"] for gpu in gpus if not (gpu["problems"] or gpu["error"]))
    fix = f"leave it out with devices={sound or 'none'} in the hostfile"
    for gpu in gpus:
        name = f"GPU {gpu['index']}"
        problems = "; ".join(gpu["problems"])
        if gpu["error"]:
            diagnostics.error("GPUs", probed.label, f"{name} is unusable: {gpu['error']}", fix)
        elif _has_failed(gpu) and has_workers:
            diagnostics.error("GPUs", probed.label, f"{name} has failed: {problems}", fix)
        elif _has_failed(gpu):
            what = f"{name} has failed, so the queue passes over it: {problems}"
            diagnostics.warn("GPUs", probed.label, what, fix)
        elif problems:
            diagnostics.warn("GPUs", probed.label, f"{name} has a problem: {problems}", fix)


def _check_exclusive(
    gpu: Gpu, probed: ProbedHost, options: Options, diagnostics: Diagnostics
) -> None:
    why = "its compute mode allows only one process"
    staying = _staying(gpu, probed.facts, options)
    if staying:
        what = f"{_in_use(gpu, staying)}, and {why}"
        diagnostics.error("GPUs", probed.label, what, "choose other GPUs with --devices")
    else:
        what = f"GPU {gpu['index']} is of no use to jobs while its worker is on it, since {why}"
        diagnostics.notice("GPUs", probed.label, what)


def _check_room_for_worker(
    gpu: Gpu, probed: ProbedHost, options: Options, diagnostics: Diagnostics
) -> None:
    rivals = _rivals(gpu, probed.facts, options)
    if _listed_devices(probed, options):  # Naming a GPU shares it, unless a job has reserved it.
        rivals = [each for each in rivals if each["kind"] == "reservation"]
    what = _in_use(gpu, rivals)
    if any(map(_is_seen, rivals)):
        diagnostics.error("GPUs", probed.label, what, _SKIP_OR_SHARE)
    elif rivals:  # In a container, this may well be the user's own notebook.
        what += ", whose owner cannot be seen"
        diagnostics.warn("GPUs", probed.label, what, _SKIP_OR_SHARE)


def _note_what_jobs_wait_for(
    gpu: Gpu, probed: ProbedHost, options: Options, diagnostics: Diagnostics
) -> None:
    staying = _staying(gpu, probed.facts, options)
    awaited = [each for each in staying if not is_bystander(each, gpu)]
    if awaited:
        what = f"{_in_use(gpu, awaited)}, so jobs wait for it"
        diagnostics.warn("GPUs", probed.label, what, _SKIP_OR_SHARE)


def _in_use(gpu: Gpu, others: Iterable[Occupant]) -> str:
    return f"GPU {gpu['index']} is in use by {', '.join(map(describe_occupant, others))}"


def _without_workers(probed: ProbedHost, options: Options) -> Placement:
    if not probed.host.master:
        return Placement()
    facts = probed.facts
    usable = [gpu for gpu in allowed_gpus(probed) if not (gpu["error"] or _has_failed(gpu))]
    listed = _listed_devices(probed, options)
    if usable and listed:
        named = resolve(listed, facts["driver"]["gpus"], "devices")
        usable = [gpu for gpu in named if gpu in usable]
    elif options.devices != "all":
        usable = [gpu for gpu in usable if not any(map(_is_seen, _rivals(gpu, facts, options)))]
    return Placement(shared_gpus=tuple(usable))


def is_master_without_gpus(probed: ProbedHost, options: Options) -> bool:
    """Whether this is a master without GPUs, whose line names no devices or workers."""
    host = probed.host
    stated = host.devices is not None or host.workers is not None
    return host.master and not (stated or _host_driver_problem(probed.facts) or _has_gpus(probed))


def _cpu_workers(probed: ProbedHost, options: Options) -> int:
    host = probed.host
    cores = probed.facts["cores"]
    for count in (host.workers, host.slots, options.workers_per_host):
        if count is not None:
            return count
    if host.repeats > 1:
        return host.repeats
    threads = options.cores_per_worker
    if threads:
        return max(1, cores // threads)
    if cores <= 4:
        return cores
    return next(n for n in range(math.isqrt(cores - 1) + 1, cores + 1) if cores % n == 0)


def _listed_devices(probed: ProbedHost, options: Options) -> tuple[str, ...] | None:
    if probed.host.devices is None and isinstance(options.devices, list):
        return tuple(options.devices)
    return probed.host.devices


def _has_gpus(probed: ProbedHost) -> bool:
    try:
        return bool(allowed_gpus(probed))
    except PlacementError:
        return True  # So that the mistake is reported, and not taken for a CPU host.


def allowed_gpus(probed: ProbedHost) -> list[Gpu]:
    """The GPUs that the host's CUDA_VISIBLE_DEVICES, or Slurm, lets this cluster use."""
    facts = probed.facts
    installed = facts["driver"]["gpus"]
    bound = facts["environment"].get("CUDA_VISIBLE_DEVICES")
    if bound is None:
        return [] if probed.gpus_are_granted and facts["has_gpu_gres"] else installed
    return visible_gpus(bound, installed)


def visible_gpus(bound: str, installed: Sequence[Gpu]) -> list[Gpu]:
    """Those that this value of CUDA_VISIBLE_DEVICES names. Raises PlacementError."""
    names = [name.strip() for name in bound.split(",") if name.strip()]
    if not installed or names in (["-1"], ["NoDevFiles"], ["none"], ["void"]):
        return []
    return resolve(names, installed, "CUDA_VISIBLE_DEVICES")


def _ungranted_gpus(probed: ProbedHost) -> list[Gpu]:
    """The GPUs that NVML sees in a Slurm step that has none. Slurm sets no variable for that."""
    has_grant = "CUDA_VISIBLE_DEVICES" in probed.facts["environment"]
    return probed.facts["driver"]["gpus"] if probed.gpus_are_granted and not has_grant else []


def _staying(gpu: Gpu, facts: ProbeReport, options: Options) -> list[Occupant]:
    """A GPU's occupants, apart from the cluster that this start replaces."""
    return [each for each in occupants(gpu) if not is_being_replaced(each, gpu, facts, options)]


def _rivals(gpu: Gpu, facts: ProbeReport, options: Options) -> list[Occupant]:
    """Those that stay, and beside which no worker should start."""
    return list(filter(keeps_workers_off, _staying(gpu, facts, options)))


def _is_seen(occupant: Occupant) -> bool:
    return occupant["user"] is not None or occupant["kind"] == "reservation"


def _has_failed(gpu: Gpu) -> bool:
    return gpu["health"] == "failed"


def _host_driver_problem(facts: ProbeReport) -> tuple[str, str] | None:
    return driver_problem(facts["driver"], facts["nvidia_cards"])


def driver_problem(driver: Driver, cards: int) -> tuple[str, str] | None:
    """What is wrong with the driver, and what to try. A host without a card needs no driver."""
    if driver["state"] == "ok" or (driver["state"] in ("absent", "not-loaded") and not cards):
        return None
    what, fix = _DRIVER_PROBLEMS[driver["state"]]
    return what.format(driver["detail"]), fix


def _by_uuid(prefix: str, installed: Sequence[Gpu], source: str) -> list[Gpu]:
    if not prefix.upper().startswith(("GPU-", "MIG-")):
        return []
    uuids = {uuid for gpu in installed for uuid in (gpu["uuid"], gpu["card_uuid"]) if uuid}
    matching = [uuid for uuid in uuids if uuid.lower().startswith(prefix.lower())]
    if len(matching) > 1:
        raise PlacementError(f"{prefix} in {source} fits several GPUs", "give more of the UUID")
    return [gpu for gpu in installed if {gpu["uuid"], gpu["card_uuid"]} & set(matching)]


def _card_index(gpu: Gpu) -> str:
    return gpu["index"].partition(".")[0]


def _is_slice(gpu: Gpu) -> bool:
    return "." in gpu["index"]
