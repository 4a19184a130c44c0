"""Which Xid event explains a death, and whose."""

import asyncio

import pytest
from in_process import new_supervisor, wait_for

from gpulaunch.cluster.host.agent.supervisor import SupervisedProcess
from gpulaunch.cluster.host.gpus.xid import Xid, XidHistory
from gpulaunch.cluster.messages import process_spec


def telling(*events, now):
    history = XidHistory()
    for number, time in events:
        history.add(Xid(number, "0", (), time))
    error = history.most_telling(now)
    return error and error["what"]


def test_the_hardware_comes_before_the_program_and_then_the_earliest():
    lost = "GPU 0 reported Xid 79 (it has fallen off the PCIe bus)"
    assert telling((13, 0), (79, 1), (48, 2), now=3) == lost
    assert "Xid 31 (a kernel used an invalid address, usually a bug" in telling((31, 0), now=1)
    assert telling((999, 0), now=1) == "GPU 0 reported Xid 999 (see NVIDIA's Xid catalog)"


def test_a_harmless_or_old_event_explains_nothing():
    assert telling((45, 0), (63, 0), (93, 0), (121, 0), now=1) is None
    assert telling((31, 0), now=300) is None  # The program that it hit would have ended by now.
    assert "Xid 74" in telling((74, 0), now=610)  # PyTorch has only now given up on a collective.
    assert telling((74, 0), now=3600) is None


def test_a_burst_is_one_event():
    history = XidHistory()
    events = [("0", 0), ("0", 1), ("1", 1), ("0", 60)]
    assert [history.add(Xid(13, card, (), time)) for card, time in events] == [1, 0, 1, 1]


@pytest.fixture
async def supervisor(tmp_path, monkeypatch):
    """It hears of no events but those that the test gives it."""
    with new_supervisor(tmp_path) as supervisor:
        monkeypatch.setattr(supervisor.xid_monitor, "start", lambda: None)
        yield supervisor


def run(supervisor, name, uuids, job=None, status=1):
    command = ["sh", "-c", f"until [ -e gate ]; do sleep 0.02; done; exit {status}"]
    spec = process_spec(name, command=command, env=supervisor.launcher.command_env({}))
    process = SupervisedProcess(supervisor, spec)
    process.gpu_use = {"uuids": uuids, "name": name, "is_reserved": bool(job), "numbers": {}}
    return process


def report(supervisor, uuid):
    supervisor.note_xid(Xid(48, "0", (uuid,), asyncio.get_running_loop().time()))


@pytest.mark.parametrize(("uuid", "blamed"), [("A", {"worker", "any"}), ("B", {"job"})])
async def test_an_event_concerns_those_on_its_card(supervisor, tmp_path, uuid, blamed):
    processes = [
        run(supervisor, "worker", ["A"]),
        run(supervisor, "job", ["B"], job=1),
        run(supervisor, "any", [], job=2),
        run(supervisor, "successful", ["A"], status=0),
    ]
    await wait_for(lambda: all(each.state == "running" for each in processes))
    report(supervisor, uuid)
    (tmp_path / "gate").touch()
    await asyncio.gather(*(each.task for each in processes))
    assert {each.spec["name"] for each in processes if "Xid 48" in each.reason} == blamed


async def test_an_event_that_arrives_just_after_the_death_is_named(
    supervisor, tmp_path, monkeypatch
):
    async def deliver():
        assert process.attempt.ended.done() and not supervisor.gpu_claims()
        report(supervisor, "A")

    monkeypatch.setattr(supervisor.xid_monitor, "wait_for_late_events", deliver)
    (tmp_path / "gate").touch()
    process = run(supervisor, "job", ["A"], job=1)
    await process.task
    assert process.reason.startswith("exited with status 1 after GPU 0 reported Xid 48")
