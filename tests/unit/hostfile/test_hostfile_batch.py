"""The hosts of a batch job, from the variables that each system documents."""

import pytest

from gpulaunch.errors import HostfileError
from gpulaunch.hostfile import Host, allocation
from gpulaunch.hostfile.batch import gpus_granted_here


@pytest.mark.parametrize("environ", [{}, {"SLURM_JOB_NODELIST": "", "SLURM_CONF": "/etc/x"}])
def test_outside_a_job(environ):
    assert allocation(environ) is None


@pytest.mark.parametrize("variable", ["SLURM_JOB_NODELIST", "SLURM_NODELIST"])
def test_slurm_keeps_its_order_and_reads_every_word_as_a_host(variable):
    hosts = allocation({variable: "n[09-10,02],master", "PBS_NODEFILE": "/absent"}).hosts
    assert hosts == (Host("n09"), Host("n10"), Host("n02"), Host("master"))


def test_heterogeneous_slurm_job_says_what_is_left_out():
    found = allocation({"SLURM_JOB_NODELIST": "a", "SLURM_JOB_NODELIST_HET_GROUP_1": "b"})
    assert found.hosts == (Host("a"),)
    assert "heterogeneous" in found.notices[0]


def test_pbs_and_all_of_lsf_agree(tmp_path):
    (tmp_path / "nodes").write_text("b\na\na\nb\nb\n")
    for environ in (
        {"PBS_NODEFILE": str(tmp_path / "nodes")},
        {"LSB_DJOB_HOSTFILE": str(tmp_path / "nodes")},
        {"LSB_HOSTS": "b a a b b"},
        {"LSB_MCPU_HOSTS": "b 1 a 2 b 2 "},
    ):
        assert allocation(environ).hosts == (Host("b", repeats=3), Host("a", repeats=2))


def test_grid_engine(tmp_path):
    (tmp_path / "pe").write_text("a.example.com 4 all.q@a.example.com UNDEFINED\nb 2 q@b <NULL>\n")
    hosts = allocation({"PE_HOSTFILE": str(tmp_path / "pe")}).hosts
    assert hosts == (Host("a.example.com", slots=4), Host("b", slots=2))


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PBS_NODEFILE", "/absent/nodes"),
        ("PE_HOSTFILE", "/dev/zero"),
        ("LSB_MCPU_HOSTS", "a 1 b"),
        ("SLURM_JOB_NODELIST", "n[1-"),
    ],
)
def test_error_names_the_variable(variable, value):
    with pytest.raises(HostfileError, match=rf"\${variable}"):
        allocation({variable: value})


@pytest.mark.parametrize(
    ("devices", "count"), [("0,3", 2), ("GPU-1a, GPU-2b", 2), ("", 0), ("-1", 0), ("NoDevFiles", 0)]
)
def test_the_granted_gpus_are_counted(devices, count):
    assert gpus_granted_here({"CUDA_VISIBLE_DEVICES": devices}) == count
    assert gpus_granted_here({}) is None
