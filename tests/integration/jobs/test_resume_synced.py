"""A queue goes on in its synced environment, on hosts that have no Python of their own."""

import pytest
from bare_hosts import make_venv, remove_python, write_files
from job_helpers import GATED, job_when


@pytest.mark.extended
@pytest.mark.safety
def test_a_waiting_job_keeps_its_environment_through_a_reboot_of_the_master(lab):
    a, b = lab.hosts("a", "b")
    remove_python(a, b)
    project = lab.controller.home / "project"
    packages = make_venv(lab.controller.home / "venv")
    write_files(packages, {"library.py": "VERSION = 'as started'"})
    write_files(project, {"main.py": "import library; print(library.VERSION)"})

    def gpulaunch(*words):
        env = {"VIRTUAL_ENV": lab.controller.home / "venv"}
        return lab.gpulaunch(*words, cwd=project, env=env, timeout=200).stdout

    gpulaunch("start", "--hosts=a,b", "--no-dask", "--sync")
    gpulaunch("submit", "--host=b", "--", "sh", "-c", f"cd; {GATED}")
    gpulaunch("submit", "--host=a", "--after=1", "--", "python", "main.py")
    job_when(lab, 1, "running")
    write_files(packages, {"library.py": "VERSION = 'edited'"})

    a.reboot()
    gpulaunch("resume")

    (b.home / "gate").touch()
    gpulaunch("wait", "1", "2")
    assert "as started" in gpulaunch("logs", "--job=2")
    gpulaunch("stop")
