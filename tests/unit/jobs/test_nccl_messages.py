"""Causes, from what three ranks printed with PyTorch 2.11 and NCCL 2.28.9.

Their C++ stacks are cut short. The logs are of test_nccl_gpu.py, where rank 1 has each fault.
"""

import re
from pathlib import Path

import pytest

from gpulaunch.jobs.host.cause import RankExit, find_cause
from gpulaunch.jobs.host.output import JobOutput
from gpulaunch.jobs.messages import unrun_exit

DATA = Path(__file__).parents[2] / "data/nccl"
XID = {"what": "GPU 0 reported Xid 43", "age": 1}


def output_of(fault, rank, skipped="$^"):
    output = JobOutput()
    for line in re.findall(rf"(?m)^\[rank {rank}\] ?(.*\n)", (DATA / f"{fault}.txt").read_text()):
        if not re.match(skipped, line):
            output(line.encode())
    return output


def ended(output, time, code, was_stopped=False, **more):
    lines = {"last_lines": output.last_lines(), "traceback_age": output.traceback_age()}
    exit = unrun_exit(code, "ended", was_stopped) | lines | more
    return RankExit("host", exit, time)


@pytest.mark.parametrize("skipped", ["$^", r"\[rank1\]: "], ids=["python", "only the watchdog"])
def test_a_device_side_assert_is_the_cause_although_all_ranks_hear_of_its_xid(skipped):
    exits = {
        0: ended(output_of("assert", 0), 1, 143, was_stopped=True, gpu_error=XID),
        1: ended(output_of("assert", 1, skipped), 3, 134, gpu_error=XID),
        2: ended(output_of("assert", 2), 2, 143, gpu_error=XID),
    }
    cause, code = find_cause(exits)
    assert (cause["rank"], code, cause["followers"], cause["stopped"]) == (1, 134, [2], [0])
    quoted = "\n".join(cause["last_lines"])
    assert "CUDA error: device-side assert triggered" in quoted
    assert not re.search("frame #|Exception raised from|For debugging", quoted)


@pytest.mark.parametrize(
    ("fault", "code", "what", "evidence"),
    [
        ("exits", 0, "exited with status 0 while", "remote process exited"),
        ("hangs", 143, "did not answer", "collective operation timeout"),
    ],
)
def test_the_rank_that_nccl_gave_up_on_is_the_cause(fault, code, what, evidence):
    outputs = [output_of(fault, rank) for rank in range(3)]
    assert [bool(each.nccl_gave_up_at) for each in outputs] == [True, False, True]
    culprit = ended(outputs[1], 3, code, was_stopped=bool(code))
    cause, _ = find_cause({0: ended(outputs[0], 2, 143), 1: culprit, 2: ended(outputs[2], 1, 143)})
    assert (cause["rank"], cause["followers"]) == (1, [0, 2]) and cause["what"].startswith(what)
    own, quoted = cause["last_lines"]
    assert own.startswith("sum 3") and quoted.startswith("[rank 2] ") and evidence in quoted
