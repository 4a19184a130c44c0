"""Who is on which GPU, which are free, and how `gpus` shows that."""

import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_hosts import GiB, make_gpu, make_process
from rich.console import Console

from gpulaunch.cluster.plan.devices import PlacementError
from gpulaunch.gpus.cli.table import GpuTable, TablePrinter, describe_occupant, summary
from gpulaunch.gpus.occupancy import HostGpus, free_gpus, host_with_only, read_survey
from gpulaunch.hostfile import Host, parse_hosts
from gpulaunch.hostfile.write import format_host
from gpulaunch.terminal.spans import width_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
FAILED = {"health": "failed", "problems": ["its memory has had 1 uncorrected ECC error"]}


def process(user="ann", pid=7, line=("python", "train.py"), **facts):
    more = {"command_line": list(line) if user else [], "age": 5, "tag": None, "launched_by": None}
    return make_process(user, pid) | more | facts


def claim(index, **facts):
    return {
        "uuids": [make_gpu(index)["uuid"]],
        "name": "ddp.py",
        "is_reserved": True,
        "numbers": {"job": 3},
        "cluster": "lab",
        "pid": 50,
        "tag": 9,
        "command": ["python", "ddp.py"],
        **facts,
    }


def survey(*gpus, line="a", claims=(), visible=None, state="ok"):
    (host,) = parse_hosts([line]).hosts
    driver = {"state": state, "detail": "10 s", "gpus": list(gpus)}
    facts = {"nvidia_cards": 0, "visible_devices": visible, "user": "me", "claims": list(claims)}
    return read_survey(host.name, host, {"driver": driver, **facts})


def plain(spans):
    return "".join(text for text, _ in spans)


def who(found):
    return [
        [(each.user, plain(describe_occupant(each))) for each in gpu.occupants]
        for gpu in found.gpus
    ]


def free_line(found):
    host = host_with_only(found.host, free_gpus(found))
    return host and format_host(host)


def test_processes_are_named_in_gpulaunchs_terms_where_they_have_any():
    found = survey(
        make_gpu(0, processes=[process(line=["/env/bin/python", "/src/train.py", "--to", "/x"])]),
        make_gpu(1, processes=[process("me", 51, ["python", "loader.py"], tag=9)]),
        make_gpu(2, processes=[process("me", 60, [])]),
        make_gpu(3, processes=[process("bob", launched_by="theirs")]),
        make_gpu(4, processes=[process(None)]),
        claims=[
            claim(1, numbers={"job": 3, "rank": 2}),
            claim(2, is_reserved=False, numbers={}, name="a-gpu2", pid=60, tag=10, command=[]),
        ],
    )
    assert who(found) == [
        [("ann", "python train.py --to /x")],
        [("me", "job 3 (ddp.py) rank 2 of lab: python loader.py")],
        [("me", "worker a-gpu2 of lab")],
        [("bob", "cluster theirs: python train.py")],
        [(None, "a process that cannot be seen")],
    ]


def test_a_job_has_its_gpu_before_it_computes_and_where_a_container_hides_its_pid():
    job = [("me", "job 3 of lab: python ddp.py")]
    assert who(survey(make_gpu(0), make_gpu(1), claims=[claim(0)])) == [job, []]
    assert who(survey(make_gpu(0, processes=[process(None)]), claims=[claim(0)])) == [job]


def test_a_reservation_shows_until_its_job_says_more():
    theirs = process("bob", 30, launched_by="lab", memory=None)
    mine = process("me", 31, cluster="lab", memory=None)
    found = survey(
        make_gpu(0, reserved_by=theirs),
        make_gpu(1, reserved_by=theirs, processes=[process("bob", launched_by="lab")]),
        make_gpu(2, reserved_by=mine),
        claims=[claim(2)],
    )
    assert who(found) == [
        [("bob", "reserved by a job of lab")],
        [("bob", "cluster lab: python train.py")],
        [("me", "job 3 of lab: python ddp.py")],
    ]
    assert free_line(found) is None


def test_only_a_gpu_with_nobody_on_it_and_no_problem_is_free():
    found = survey(
        make_gpu(0, memory_used=GiB // 2, health="ok"),  # The driver's own.
        make_gpu(1, processes=[process()]),
        make_gpu(2, memory_used=30 * GiB),  # Of another container, whose processes are not listed.
        make_gpu(3, **FAILED),
        make_gpu(4, health="warning", problems=["it is hot"]),
        make_gpu(5, error="MIG is on, but it has no slices"),
        make_gpu(6, health="unknown"),
    )
    assert free_line(found) == "a devices=0,6"
    assert plain(summary([found])) == (
        "7 GPUs on 1 host: 2 free, 2 in use, 1 failed, 1 warning · ann 1"
    )


@pytest.mark.parametrize(
    ("line", "visible", "written"),
    [
        ("ops@a port=22 python='/a b'", None, 'ops@a port=22 devices=1,2,3 python="/a b"'),
        ("a devices=0,3", None, "a devices=3"),
        ("a workers=2", None, "a devices=1,2"),
        ("a slots=1", None, "a devices=1"),
        ("a", "0,2", "a devices=2"),
        ("a devices=0", None, None),
        ("a devices=none", None, None),
        ("a master devices=0", None, "a master workers=0"),
    ],
)
def test_the_free_line_keeps_the_login_and_the_limits_of_the_hosts_own(line, visible, written):
    gpus = [make_gpu(0, processes=[process()]), *map(make_gpu, (1, 2, 3))]
    assert free_line(survey(*gpus, line=line, visible=visible)) == written


def test_a_line_that_names_a_missing_gpu_is_refused():
    with pytest.raises(PlacementError, match="names GPU 5"):
        free_gpus(survey(make_gpu(0), line="a devices=5"))


@seeded
@given(
    st.builds(
        Host,
        name=st.sampled_from(["gpu1", "gpu1.example.com"]) | st.ip_addresses().map(str),
        user=st.sampled_from([None, "ops", "j.o@example.com"]),
        port=st.none() | st.integers(1, 65535),
        master=st.booleans(),
        workers=st.none() | st.integers(0, 64),
        devices=st.sampled_from([None, (), ("0",), ("3", "1.2", "GPU-ab")]),
        python=st.sampled_from([None, "python3", "~/a b/#1,2=3/pythön", '/a"b', "/it's"]),
        interface=st.sampled_from([None, "ib0", "10.0.0.0/8"]),
    )
)
def test_a_written_line_is_read_as_the_same_host(host):
    assert list(parse_hosts([format_host(host)]).hosts) == [host]


@seeded
@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=4), st.integers(20, 200))
def test_any_text_stays_on_its_line_and_within_the_width(texts, width):
    user, name, cluster, *words = (f"\x1b]0;{text}\a\n[red]" for text in texts)
    processes = [process(user, line=words), process(user, 8, words, launched_by=cluster)]
    claims = [claim(0, name=name, cluster=cluster, command=words)]
    found = survey(make_gpu(0, name=name, processes=processes), claims=claims)
    table = GpuTable([found], width, {})
    lines = [*table.host_lines(found, found.gpus), table.overview_line(found), table.headings()]
    assert all(width_of(line) <= width for line in lines)
    shown = "".join(plain(line) for line in [*lines, summary([found])])
    assert not any(ord(each) < 32 or 0x7F <= ord(each) < 0xA0 for each in shown)
    shown.encode()  # No lone surrogate is left.


def test_the_live_screen_knows_each_hosts_height_without_drawing_it():
    chance = random.Random(0)
    hosts = [survey(state="hung"), survey(), HostGpus("a", Host("a"))]
    for _ in range(20):
        faults = [chance.choice([{}, FAILED]) for _ in range(3)]
        crowds = [[process()] * chance.randrange(3) for _ in range(3)]
        hosts.append(survey(*(make_gpu(i, processes=crowds[i], **faults[i]) for i in range(3))))
    table = GpuTable(hosts, 80, {})
    assert [table.height(h, h.gpus) for h in hosts] == [
        len(table.host_lines(h, h.gpus)) for h in hosts
    ]


def test_a_late_host_is_printed_last_and_its_problem_is_not_cut_off():
    printer = TablePrinter(Console(file=(output := io.StringIO()), width=40), repeats_host=False)
    quick = survey(make_gpu(0), line="b")
    printer.print_new_hosts([HostGpus("a", Host("a")), quick])
    printer.print_new_hosts([survey(state="hung"), quick])
    heading, b, gpu, a, fix = output.getvalue().splitlines()
    assert heading.split()[0] == "GPU" and b.startswith("b  1 of 1 free") and "free" in gpu
    assert (a, fix) == (
        "a  the NVIDIA driver hangs: NVML gave no answer in 10 s",
        "  Try: reboot it",
    )
