"""Each kind of environment, and the hosts that it cannot be copied to."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from bare_hosts import (
    make_venv,
    make_wheel,
    remove_python,
    small_disk,
    stalling_uplink,
    uv,
    write_files,
)
from lab import wait_until

RUN = "run", "--hosts=a", "--per-host"
PRINT_VERSION = "def main(): import needed, sys; print(VERSION, needed.VERSION, sys.base_prefix)"
OWN_PACKAGE = """
    project = {name = "own", version = "1"}
    build-system = {requires = ["uv_build"], build-backend = "uv_build"}
"""


@pytest.fixture
def wheels(lab):
    """A folder that stands for the package index. The hosts see neither it nor uv's settings."""
    folder = lab.controller.home / "wheels"
    requires = ["needed", "linuxonly; platform_machine == 'x86_64'"]
    for version in ("1.0", "2.0"):
        make_wheel(folder, "tool", version, requires, code=PRINT_VERSION)
        make_wheel(folder, "needed", version)
    make_wheel(folder, "linuxonly", tag="py3-none-manylinux_2_17_x86_64")
    settings = f'[pip]\nno-index = true\nfind-links = ["{folder}"]'
    write_files(lab.controller.home, {".config/uv/uv.toml": settings})
    return folder


def test_requirements_are_resolved_here_for_the_hosts_own_python(lab, wheels):
    lab.host("a", gpus=1)
    home = lab.controller.home
    write_files(home, {"requirements.txt": "-r more.txt\ntool", "more.txt": "needed<2"})
    flags = "--requirements=requirements.txt", "--python=/usr/bin/python3"
    assert lab.gpulaunch(*RUN, *flags, "--", "tool").stdout == "[rank 0] 2.0 1.0 /usr\n"

    write_files(home, {"more.txt": "needed>2"})
    refused = lab.gpulaunch(*RUN, *flags, "--", "tool", check=False)
    assert refused.returncode == 2 and "uv cannot get these packages for Python" in refused.stderr


def test_another_architecture_gets_the_same_versions_and_what_only_it_needs(lab, wheels):
    lab.host("a", gpus=1)
    make_venv(venv := lab.controller.home / "venv")
    chosen = (wheels / f"{name}-1.0-py3-none-any.whl" for name in ("tool", "needed"))
    uv("pip", "install", "--no-index", "--no-deps", "--python", venv, *chosen)
    project = lab.controller.home / "project"
    write_files(project, {"pyproject.toml": OWN_PACKAGE, "src/own/__init__.py": ""})
    uv("pip", "install", "--no-index", "--python", venv, "--editable", project)
    script = "python -c 'import linuxonly, os, own; assert os.getcwd() in own.__file__' && tool"
    job = "--sync-env", "--sync-dir=project", "--python=/usr/bin/python3", "--", "sh", "-c", script
    as_another = "setarch", "i686", sys.executable, "-m", "gpulaunch"

    ran = lab.controller.run(*as_another, *RUN, *job, env={"VIRTUAL_ENV": venv})

    assert "a: it is Linux on x86_64, and this machine Linux on i686" in ran.stderr
    assert ran.stdout == "[rank 0] 1.0 1.0 /usr\n"


def test_nothing_is_sent_that_cannot_run_or_does_not_fit(lab):
    a, b, c = lab.hosts("a", "b", "c", gpus=1)
    small_disk(a, ".cache", "500m", ",noexec")
    small_disk(b, ".cache", "1m")
    remove_python(c)
    small_disk(c, ".cache", "500m", ",noexec")
    make_venv(venv := lab.controller.home / "venv", "/usr/bin/python3")

    checked = lab.gpulaunch(
        "check", "--hosts=a,b,c", "--sync-env", "--no-dask", env={"VIRTUAL_ENV": venv}, check=False
    )

    assert checked.returncode == 1 and checked.stdout.count("(noexec)") == 2
    assert "MiB are needed" in checked.stdout and "--cache-directory" in checked.stdout


@pytest.mark.extended
@pytest.mark.safety
def test_an_interrupted_environment_is_never_used_and_two_starts_share_one(lab):
    host = lab.host("a", gpus=1)
    make_venv(venv := lab.controller.home / "venv", "/usr/bin/python3")
    arguments = *RUN, "--sync-env", "--cache-directory=/tmp/cache", "--", "python", "-V"
    cache, env = host.path("/tmp/cache/gpulaunch-0"), {"VIRTUAL_ENV": venv}
    with stalling_uplink(lab.controller, 4):
        first = lab.spawn(*arguments, env=env)
        wait_until(lambda: len(list(cache.glob("objects/*"))) > 30, "files to arrive")
        first.kill()
    assert not list(cache.glob("envs/*"))

    for each in [lab.spawn(*arguments, env=env) for _ in range(2)]:
        output, errors = each.communicate(timeout=120)
        assert "Python 3" in output and not each.returncode, errors
    assert len(list(cache.glob("envs/*"))) == 1


@pytest.mark.extended
def test_packages_that_need_a_newer_glibc_or_driver(lab):
    _, b = lab.hosts("a", "b", gpus=1)
    remove_python(b)
    make_venv(venv := lab.controller.home / "venv", "/usr/bin/python3")
    site = next(venv.glob("lib/*/site-packages"))
    check = "check", "--sync-env", "--no-dask"
    write_files(site, {"nvidia_cublas_cu19-1.dist-info/METADATA": ""})
    write_files(site, {"torch/version.py": "__version__ = '2.9.1'\ncuda = None"})
    warned = lab.gpulaunch(*check, "--hosts=a", env={"VIRTUAL_ENV": venv})
    assert "but the packages are for CUDA 19" in warned.stdout
    assert "gets a PyTorch without CUDA" in warned.stdout

    write_files(site, {"future-1.dist-info/WHEEL": "Tag: py3-none-manylinux_2_99_x86_64"})
    refused = lab.gpulaunch(*check, "--hosts=b", env={"VIRTUAL_ENV": venv}, check=False)
    assert "and future needs 2.99" in refused.stdout
    assert not list(b.home.glob(".cache/gpulaunch/objects/[0-9a-f]*"))


@pytest.mark.extended
def test_a_conda_environment_is_activated_at_its_new_prefix(lab):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    remove_python(host := lab.host("a", gpus=1))
    prefix = lab.controller.home / "conda"
    create = "micromamba", "create", "-yq", "-c", "conda-forge", "-p", prefix, "python=3.12", "pip"
    subprocess.run(create, check=True)
    write_files(prefix, {"etc/conda/activate.d/mark.sh": "export MARK=$CONDA_PREFIX"})
    script = """
        import os, sqlite3, ssl, subprocess, sys
        print(os.environ["MARK"], sys.prefix, ssl.get_default_verify_paths().openssl_cafile)
        print(subprocess.check_output(["pip", "-V"], text=True).split()[3])
    """
    write_files(lab.controller.home, {"project/show.py": script})
    flags = "--sync-env", "--sync-dir=project", "--", "python", "show.py"

    ran = lab.gpulaunch(*RUN, *flags, env={"CONDA_PREFIX": prefix})

    paths = ran.stdout.replace("[rank 0]", "").split()
    assert [path.startswith(f"{host.home}/.cache/gpulaunch/envs/") for path in paths] == [True] * 4


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_torch_on_the_tests_own_python_reduces_between_bare_hosts(lab, torch_python):
    remove_python(*lab.hosts("a", "b", gpus=1))
    script = """
        import torch, torch.distributed as group
        group.init_process_group("gloo")
        group.all_reduce(total := torch.ones(1))
        print(int(total), file=open("out", "w"))
        group.destroy_process_group()
    """
    write_files(project := lab.controller.home / "project", {"train.py": script})
    command = "run", "--hosts=a,b", "--sync", "--per-gpu", "--get=out", "--", "python", "train.py"

    env = {"VIRTUAL_ENV": Path(torch_python).parents[1]}
    lab.gpulaunch(*command, cwd=project, env=env, timeout=800)

    assert (project / "out").read_text() == "2\n"


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_dask_runs_on_bare_hosts(lab, oldest_python):
    remove_python(*lab.hosts("a", "b", gpus=1))
    env = {"VIRTUAL_ENV": Path(oldest_python).parents[1]}
    lab.gpulaunch("start", "--hosts=a,b", "--sync-env", env=env, python=oldest_python, timeout=500)
    assert lab.client("client.submit(sum, [1, 2]).result()", python=oldest_python) == 3


@pytest.mark.extended
def test_a_python_that_is_no_venv_brings_its_packages_and_scripts(lab):
    remove_python(lab.host("a", gpus=1))
    user = lab.controller.home / ".local"
    script = "#!/usr/bin/python3\nimport mine"
    version = subprocess.getoutput("/usr/bin/python3 -V").split()[1].rpartition(".")[0]
    write_files(user, {f"lib/python{version}/site-packages/mine.py": "print(1)", "bin/my": script})
    (user / "bin/python").symlink_to("/usr/bin/python3")

    ran = lab.gpulaunch(*RUN, "--sync-env", "--", "my", env={"VIRTUAL_ENV": user}, timeout=200)

    assert ran.stdout == "[rank 0] 1\n"
