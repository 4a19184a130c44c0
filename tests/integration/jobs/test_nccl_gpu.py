"""Real NCCL between three test hosts that share one card. Run with `-rA` to see the ranks' logs.

NCCL refuses two ranks on one card only if they are on one host, and each test host has a name and
a network of its own.
"""

import re
import sys
from importlib.util import find_spec

import pytest
from bare_hosts import write_files
from job_helpers import jobs, submit
from lab import CHECKOUT, wait_until

pytestmark = pytest.mark.gpu

TRAIN = """
    import datetime, os, signal, sys, time
    import torch, torch.distributed as dist

    def hang():
        time.sleep(600)

    def index_out_of_range():
        values[torch.tensor([2**30], device="cuda")] += 1

    fault, seconds = sys.argv[1:]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=int(seconds)))
    values = torch.ones(2**20, device="cuda")
    dist.all_reduce(values)
    print("sum", int(values[0]), "at", time.time())
    if dist.get_rank() == 1:
        exec(fault)
    dist.all_reduce(values)
    print("sum", int(values[0]))
    dist.destroy_process_group()
"""
LIGHTNING = """
    import torch, lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            print("ranks", int(self.all_gather(1).sum()), "on", self.device)
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    trainer = lightning.Trainer(devices=1, num_nodes=3, strategy="ddp", max_steps=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9, 1)))
"""
PYTORCHS_OWN_WAIT = 60


@pytest.fixture(scope="module")
def lab(module_lab):
    for host in module_lab.hosts("a", "b", "c"):
        write_files(host.home, {"train.py": TRAIN, "with_lightning.py": LIGHTNING})
    flags = ["--no-dask", "--devices=all", "--workdir=~", f"--python={sys.executable}"]
    module_lab.gpulaunch("start", "--hosts=a,b,c", *flags, "--pre-import=torch")
    return module_lab


def run(lab, *command, placement="--per-host"):
    """The result of `exec`, and its job."""
    result = lab.gpulaunch("exec", placement, "--", *command, check=False, timeout=200)
    print(result.stdout, result.stderr)
    return result, jobs(lab)[-1]


def test_ddp_trains_and_resumes(lab):
    command = ["python", CHECKOUT / "examples/ddp.py", "--steps=40", "--fail-at=30"]
    result = lab.gpulaunch("exec", "--per-gpu", "--retries=1", "--", *command, timeout=200)
    print(result.stdout, result.stderr)
    weights = re.findall(r"rank \d of 3 on cuda:0, nccl: mean weight ([\d.]+)\n", result.stdout)
    assert len(weights) == 3 and len(set(weights)) == 1
    assert "resuming from step 20" in result.stdout


def test_a_standalone_torchrun_on_each_host_is_one_world(lab):
    torchrun = ["python", "-m", "torch.distributed.run", "--standalone"]
    result, _ = run(lab, *torchrun, "train.py", "pass", 100)
    assert result.returncode == 0 and result.stdout.count("sum 9") == 3


def test_lightning_trains(lab):
    if not find_spec("lightning"):  # Its import would set variables for all later tests.
        pytest.skip("needs lightning")
    result, _ = run(lab, "python", "with_lightning.py")
    assert result.returncode == 0 and result.stdout.count("ranks 3 on cuda:0") == 3


@pytest.mark.parametrize(
    ("fault", "what", "evidence"),
    [
        ("raise ValueError('a bad batch')", "", "ValueError: a bad batch"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL", "sum 3"),
        ("torch.empty(2**42, device='cuda')", "", "CUDA out of memory"),
        ("index_out_of_range()", "", "device-side assert triggered"),
        ("index_out_of_range(); values.cpu()", "", "device-side assert triggered"),
        ("sys.exit(0)", "status 0 while the other ranks still needed it", "remote process exited"),
        ("hang()", "did not answer the other ranks", "collective operation timeout"),
    ],
    ids=["raises", "killed", "out-of-memory", "assert", "assert-in-python", "exits", "hangs"],
)
def test_the_cause_is_named_and_the_job_ends_soon(lab, fault, what, evidence):
    timeout = 15 if fault == "hang()" else 150
    result, job = run(lab, "python", "train.py", fault, timeout)
    cause = job["cause"]
    assert result.returncode != 0 and cause["rank"] == 1 and what in cause["what"]
    assert evidence in result.stderr
    assert not re.search(r"NCCL (WARN|INFO)|frame #", result.stderr)
    fault_at = float(re.search(r"sum 3 at ([\d.]+)", result.stdout)[1])
    assert job["ended"] - fault_at < PYTORCHS_OWN_WAIT


def test_stack_shows_the_rank_that_the_others_wait_for(lab):
    (number,) = submit(lab, "--per-gpu", "--", "python", "train.py", "hang()", 150)

    def seen():
        output = lab.gpulaunch("stack", "--job", number, check=False).stdout
        return "rank 1 on b is in hang" in output and "NCCL finds rank 1 behind" in output

    try:
        wait_until(seen, "the hang to show", timeout=60)
    finally:
        print(lab.gpulaunch("stack", "--job", number, "--all", check=False).stdout)
        lab.gpulaunch("cancel", number)
