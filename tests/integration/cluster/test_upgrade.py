"""Today's code beside what earlier releases have started, stored and documented."""

import json
import subprocess
import sys

import pytest
from faults import assert_nothing_left
from lab import wait_until
from releases import FIRST, LAST, release_python

DESCRIBE_INTERFACE = """
import inspect, json, sys
from importlib import import_module
import click, gpulaunch

found, group = [], import_module(sys.argv[1]).gpulaunch
for name in group.list_commands(None):
    for parameter in group.get_command(None, name).params:
        if isinstance(parameter, click.Option):
            found += [f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts]
for name in gpulaunch.__all__:
    value = getattr(gpulaunch, name)
    if isinstance(value, type):
        found += [f"{name}.{member}" for member in dir(value) if not member.startswith("_")]
        found += [f"{name} is a {base.__name__}" for base in value.__mro__]
    for position, each in enumerate(inspect.signature(value).parameters.values()):
        if each.kind == each.POSITIONAL_OR_KEYWORD and name != "Job":
            found.append(f"{name}({each.name}) at {position}")
problem = gpulaunch.errors.Problem("where", "what")
print(json.dumps(found + [f"Problem.{field}" for field in vars(problem)]))
"""
SAVES_ON_TERM = """
trap 'sleep 1; echo saved >checkpoint; exit' TERM
echo begun >partial
echo training
while :; do sleep 0.1; done
"""


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    return release_python(LAST, tmp_path_factory.mktemp("release"))


def key_paths(value, prefix=""):
    """`workers[].name` and the like, for everything in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if isinstance(value, dict):
        nested = (key_paths(item, f"{prefix}.{key}") for key, item in value.items())
        return {f"{prefix}.{key}" for key in value}.union(*nested)
    return set()


def json_keys(lab, python):
    """The keys that each command with --json prints about the running cluster."""
    found = set()
    for words in (["status"], ["list"], ["jobs"], ["logs", "--lines=1"], ["hosts", "--hosts=a"]):
        printed = lab.gpulaunch(*words, "--json", python=python).stdout
        found |= key_paths(json.loads(printed), " ".join(words))
    return found


def test_every_released_flag_and_python_name_still_exists(last_release, tmp_path):
    def describe(python, module):
        command = [python, "-c", DESCRIBE_INTERFACE, module]
        return set(json.loads(subprocess.check_output(command, cwd=tmp_path)))

    then = describe(last_release, "gpulaunch.cli.main")

    assert {"start --rmm-pool-size", "Cluster.close"} < then
    assert then - describe(sys.executable, "gpulaunch.main") == set()


def test_the_last_releases_cluster_is_read_and_stopped_and_its_json_keys_stay(lab, last_release):
    hosts = lab.hosts("a", "b", gpus=1)
    project = lab.controller.home / "project"
    project.mkdir()
    (project / "train.sh").write_text(SAVES_ON_TERM)

    def gpulaunch(*words, **options):
        return lab.gpulaunch(*words, cwd=project, **options)

    def start_training(python):
        gpulaunch("start", "--hosts=a,b", "--sync-dir=.", python=python)
        gpulaunch("submit", "--gpus=1", "--host=b", "--", "sh", "train.sh", python=python)
        wait_until(lambda: "training" in gpulaunch("logs", "--job=1").stdout, "the job to begin")
        return json_keys(lab, python)

    then = start_training(last_release)

    for words in (["status"], ["exec", "--", "true"], ["restart"], ["attach", "b"]):
        refusal = gpulaunch(*words, check=False).stderr
        assert "another release" in refusal
        assert "gpulaunch stop" in refusal
    assert "may be in use" in gpulaunch("start", "--hosts=a,b", check=False).stderr
    assert "nothing was stopped" in gpulaunch("stop", "--drain", check=False).stderr
    assert "running" in gpulaunch("jobs").stdout
    gpulaunch("get", "--job=1", "partial")
    assert (project / "partial").read_text() == "begun\n"

    assert "is stopped" in gpulaunch("stop", "--grace=30").stdout

    assert_nothing_left(*hosts)
    assert [worker["state"] for worker in lab.status()["workers"]] == ["stopped"] * 2
    assert "cancelled" in gpulaunch("jobs").stdout
    assert "Start worker at" in gpulaunch("logs", "--worker=1").stdout
    gpulaunch("get", "--job=1", "checkpoint")
    assert (project / "checkpoint").read_text() == "saved\n"

    assert "status.workers[].restarts" in then
    assert then - start_training(None) == set()
    assert "Start worker at" in gpulaunch("logs", "--worker=1", "--previous").stdout


@pytest.mark.extended
@pytest.mark.safety
def test_the_first_releases_cluster_is_read_and_stopped(lab, tmp_path):
    a = lab.host("a", gpus=1)
    lab.gpulaunch("start", "--hosts=a", python=release_python(FIRST, tmp_path))

    assert "another release" in lab.gpulaunch("exec", "--", "true", check=False).stderr
    assert "Start worker at" in lab.gpulaunch("logs", "--worker=0").stdout
    assert "nothing is left on a" in lab.gpulaunch("stop").stdout

    assert_nothing_left(a)
    assert lab.status()["state"] == "stopped"
    assert "Start worker at" in lab.gpulaunch("logs", "--worker=0").stdout
