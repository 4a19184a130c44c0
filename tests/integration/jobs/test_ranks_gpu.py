"""Ranks on a real card, with NCCL. Every cluster here is started through real SSH."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[3] / "examples"
ALL_REDUCE = """\
import os, sys
was_forked = "torch" in sys.modules
import torch, torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
values = torch.ones(2**20, device="cuda")
dist.all_reduce(values)
print("sum", int(values.sum()), dist.get_backend(), "forked:", was_forked)
print("random", torch.rand(1, device="cuda").item())
dist.destroy_process_group()
"""
OVERRUN = '''\
import sys
import cupy

KERNEL = """
extern "C" __global__ void fill(double* values, int last) {
    if (threadIdx.x <= last) values[threadIdx.x] = 1.0;
}
"""
cupy.cuda.set_allocator(None)  # CuPy's pool would round the array's size up.
values = cupy.empty(100)
cupy.RawKernel(KERNEL, "fill")((1,), (256,), (values, cupy.int32(int(sys.argv[1]))))
print("sum", values.get().sum())
'''


@pytest.fixture
def flags(machine):
    (machine.home / "all_reduce.py").write_text(ALL_REDUCE)
    hostfile = machine.hostfile(f"{machine.ssh_host} devices=0\n")
    return [hostfile, f"--python={sys.executable}", f"--workdir={machine.home}"]


def test_a_rank_reduces_with_nccl(machine, flags):
    command = ["--per-gpu", "--mode=info", "--", "python", "all_reduce.py"]
    output = machine.gpulaunch("run", *flags, *command).stdout
    print(output[-2000:])
    assert f"[rank 0] sum {2**20} nccl forked: False\n" in output
    assert "NCCL INFO" in output


def test_forked_ranks_reduce_with_nccl_and_train(machine, flags):
    machine.gpulaunch("start", *flags, "--no-dask", "--pre-import=torch")
    outputs = [
        machine.gpulaunch("exec", "--per-gpu", "--", "python", "all_reduce.py").stdout
        for _ in range(2)
    ]
    print(*outputs)
    assert all(f"[rank 0] sum {2**20} nccl forked: True\n" in output for output in outputs)
    assert len({output.partition("] random ")[2].split()[0] for output in outputs}) == 2

    command = ["python", EXAMPLES / "ddp.py", "--fail-at=30"]
    trained = machine.gpulaunch("exec", "--per-gpu", "--retries=1", "--", *command, timeout=300)
    print(trained.stdout, trained.stderr)
    assert "RuntimeError: failing at step 30" in trained.stderr
    assert "resuming from step 20" in trained.stdout and "on cuda:0, nccl" in trained.stdout
    assert "fresh interpreter" not in trained.stdout


def test_a_module_that_initialises_cuda_is_refused(machine, flags):
    folder = machine.home / "modules"
    folder.mkdir()
    (folder / "starts_cuda.py").write_text("import torch\ntorch.cuda.init()\n")
    path = f"--env=PYTHONPATH={folder}:{machine.environment['PYTHONPATH']}"
    command = ["start", *flags, "--no-dask", path, "--pre-import=torch,starts_cuda"]
    result = machine.gpulaunch(*command, check=False)
    print(result.stderr)
    assert result.returncode == 1
    assert "starts_cuda initialises CUDA as it is imported" in result.stderr


@pytest.mark.parametrize(("last_index", "findings"), [(100, 1), (99, 0)])
def test_memcheck_finds_a_jobs_overrun(machine, flags, last_index, findings):
    (machine.home / "overrun.py").write_text(OVERRUN)
    command = ["--memcheck", "--per-gpu", "--", "python", "overrun.py", last_index]
    result = machine.gpulaunch("run", *flags, *command, check=False, timeout=300)
    print(result.stdout[:2000], result.stderr)
    assert result.returncode == findings
    assert f"memcheck: the job: {findings} finding" in result.stderr
    assert ("Invalid __global__ write of size 8" in result.stdout) == bool(findings)
