"""A GPU's health, from what NVML and sysfs tell an ordinary user.

A reading that the card or its driver does not support speaks neither for the card nor against it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....base.text import plural
from ...facts import Gpu, Health

_UNCORRECTED = 1
_SINCE_DRIVER_LOAD = 0
_RECOVERY_ACTION_FIELD = 230  # Older bindings have no name for it.
_PROHIBITED = 2
EXCLUSIVE_PROCESS = 3
"""Compute modes, which root sets: no process, or only one, may have a context on the card."""
_NO_RECOVERY = 0
_RECOVERY_ACTIONS = {
    1: "a reset of the GPU",
    2: "a reboot",
    3: "an end to its peer-to-peer traffic",
    4: "a reset of the GPU once its work has ended",
    5: "a recovery of its IMEX domain",
    6: "a reset of its PCIe bus",
    7: "a reboot",
}
# Being idle, or at the power limit, also lowers the clocks, and is no fault.
_HARDWARE_SLOWDOWN = 0x08
_THERMAL_SLOWDOWN = 0x20 | 0x40
_POWER_BRAKE = 0x80
_SLOWEST_WORKING_STATE = 4
"""Above this performance state a card saves power, and may narrow its link to do so."""


class HealthReadings(NamedTuple):
    """What NVML says about one card's health. A reading that is not supported is None."""

    ecc_errors: int | None = None
    has_failed_remap: bool | None = None
    has_pending_remap: bool | None = None
    recovery_action: int | None = None
    clock_reasons: int | None = None
    link_width: int | None = None
    max_link_width: int | None = None
    performance_state: int | None = None
    compute_mode: int | None = None


class Verdict(NamedTuple):
    """The fields of a `Gpu` that have these names."""

    health: Health
    problems: list[str]
    remarks: list[str]


def read_health(query: Callable[..., Any]) -> HealthReadings:
    """`query(NAME, ...)` calls `nvmlDeviceGetNAME` on one card, or gives None."""
    _, _, pending, failed = query("RemappedRows") or [None] * 4
    if pending is None:  # Before Ampere, cards retire pages instead.
        pending = query("RetiredPagesPendingStatus")
    (action,) = query("FieldValues", [_RECOVERY_ACTION_FIELD]) or [None]
    reasons = query("CurrentClocksEventReasons")
    return HealthReadings(
        ecc_errors=query("TotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOAD),
        has_failed_remap=None if failed is None else bool(failed),
        has_pending_remap=None if pending is None else bool(pending),
        recovery_action=action.value.uiVal if action and not action.nvmlReturn else None,
        clock_reasons=query("CurrentClocksThrottleReasons") if reasons is None else reasons,
        link_width=query("CurrPcieLinkWidth"),
        max_link_width=query("MaxPcieLinkWidth"),
        performance_state=query("PerformanceState"),
        compute_mode=query("ComputeMode"),
    )


def judge_health(readings: HealthReadings) -> Verdict:
    """A card's verdict. It is `ok` only if a check could have failed, and else `unknown`."""
    failures = list(_failures(readings))
    warnings = list(_warnings(readings))
    decisive = readings.ecc_errors, readings.has_failed_remap, readings.recovery_action
    health: Health = "ok"
    if failures:
        health = "failed"
    elif warnings:
        health = "warning"
    elif all(each is None for each in decisive):
        health = "unknown"
    return Verdict(health, failures + warnings, list(_remarks(readings)))


def warn_of_downed_ports(gpus: Sequence[Gpu], ports: Mapping[str, str]) -> None:
    """Give each port, named with its PCI path, as a problem to the GPUs that are nearest to it."""
    for name, path in ports.items():
        shared = [len(os.path.commonpath([path, gpu["pci_path"] or "/"])) for gpu in gpus]
        for gpu, length in zip(gpus, shared, strict=True):
            if length == max(shared):
                gpu["problems"].append(f"its InfiniBand port {name} went down")
                gpu["health"] = "failed" if gpu["health"] == "failed" else "warning"


def _failures(readings: HealthReadings) -> Iterator[str]:
    if readings.ecc_errors and readings.recovery_action != _NO_RECOVERY:
        yield _describe_ecc_errors(readings.ecc_errors)
    if readings.has_failed_remap:
        yield "a faulty row of its memory could not be remapped"
    action = readings.recovery_action
    if action:
        yield f"its driver asks for {_RECOVERY_ACTIONS.get(action, f'recovery action {action}')}"
    if readings.compute_mode == _PROHIBITED:
        yield "its compute mode is PROHIBITED, so no program can use it"


def _warnings(readings: HealthReadings) -> Iterator[str]:
    if readings.has_pending_remap:
        yield "faulty memory will be remapped only at its next reset"
    reasons = readings.clock_reasons or 0
    if reasons & _THERMAL_SLOWDOWN:
        yield "it is too hot, and has slowed down (thermal slowdown)"
    if reasons & _POWER_BRAKE:
        yield "its power supply has slowed it down (power brake)"
    if reasons & _HARDWARE_SLOWDOWN and not reasons & (_THERMAL_SLOWDOWN | _POWER_BRAKE):
        yield "it runs at half its clock or less (hardware slowdown)"


def _remarks(readings: HealthReadings) -> Iterator[str]:
    if readings.ecc_errors and readings.recovery_action == _NO_RECOVERY:
        # From Ampere on, a card contains most errors: it ends one program and retires the page.
        yield f"{_describe_ecc_errors(readings.ecc_errors)}, but needs no recovery"
    # NVML's maximum is the card's, and many slots and cloud machines have fewer lanes by design.
    width = readings.link_width
    widest = readings.max_link_width
    is_saving_power = (readings.performance_state or 0) > _SLOWEST_WORKING_STATE
    if width and widest and width < widest and not is_saving_power:
        yield f"its PCIe link is x{width}, and the card could do x{widest}"


def _describe_ecc_errors(count: int) -> str:
    return f"its memory has had {plural(count, 'uncorrected ECC error')}"
