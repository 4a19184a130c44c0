"""A host's log files: the real writer and reader, with small segments where that saves time."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpulaunch.base import disk, timeouts
from gpulaunch.base.rpc import RemoteError
from gpulaunch.base.waiting import until
from gpulaunch.cluster.host.logs import (
    ALARM,
    PIECE,
    losses,
    read_final_status,
    segment_path,
    segment_writer,
)
from gpulaunch.cluster.host.logs.writer import Log, close_logs, open_logs
from gpulaunch.logs.host import source
from gpulaunch.logs.host.reader import read_logs
from gpulaunch.logs.messages import Query


def batches(directory, positions=None, **query):
    async def agent_has_lost_nothing():
        return 0

    query = Query(interval=0.01, **query)
    return read_logs(str(directory), None, query, positions, agent_has_lost_nothing)


async def read(directory, positions=None, **query):
    found = batches(directory, positions, **query)
    return [entry async for batch in found for entry in batch.get("entries", ())]


def text_of(entries):
    return "".join(os.fsdecode(text) + "\n" * (kind != PIECE) for _, _, kind, _, text in entries)


def stored(second, text, kind="|"):
    return f"{datetime.fromtimestamp(second, UTC):%FT%T.%fZ} {kind} {text}\n".encode()


async def write(log, data):
    os.write(log.fd, data)
    await written(log)


async def written(log):
    await close_logs(log.directory, b"")


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.fixture
async def log(tmp_path):
    log = Log("w", tmp_path)
    yield log
    log.close()
    log.flush()


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lines=st.lists(st.lists(st.text("ab", min_size=1, max_size=30), min_size=1, max_size=4)),
    per_segment=st.integers(1, 20),
    count=st.none() | st.integers(0, 12),
    since=st.none() | st.integers(1, 12),
    grep=st.sampled_from([None, "abba", "^a.*b$"]),
)
def test_any_query_gives_what_a_plain_filter_would(
    monkeypatch, lines, per_segment, count, since, grep
):
    monkeypatch.setattr(source, "_FIRST_WINDOW", 32)
    entries = [
        stored(second, piece, "|" if index == len(pieces) else PIECE)
        for second, pieces in enumerate(lines, 1)
        for index, piece in enumerate(pieces, 1)
    ]
    wanted = ["".join(pieces) + "\n" for pieces in lines[(since or 1) - 1 :]]
    wanted = [line for line in wanted if re.search(grep or "", line)]
    wanted = wanted if count is None else wanted[max(0, len(wanted) - count) :]
    with tempfile.TemporaryDirectory() as directory:
        for index in range(0, len(entries), per_segment):
            path = segment_path(Path(directory), "w", sum(map(len, entries[:index])))
            path.write_bytes(b"".join(entries[index : index + per_segment]))
        found = asyncio.run(read(directory, lines=count, since=since, grep=grep))
    assert text_of(found) == "".join(wanted)


@pytest.mark.parametrize("query", [{"lines": 100}, {"since": 4900}])
async def test_the_end_of_a_1_gb_log_is_all_that_is_read(tmp_path, query):
    with segment_path(tmp_path, "w", 0).open("wb") as file:
        file.seek(10**9)
        file.writelines(stored(number, number) for number in range(5000))
    before = bytes_read()
    assert text_of(await read(tmp_path, **query)).split() == [str(n) for n in range(4900, 5000)]
    assert bytes_read() - before < 500_000


async def test_the_last_lines_of_many_logs_are_the_latest(tmp_path):
    for name, seconds in {"a": [1, 4, 5, 8], "b": [2, 3], "c": [6, 7]}.items():
        segment_path(tmp_path, name, 0).write_bytes(b"".join(stored(s, s) for s in seconds))
    assert text_of(await read(tmp_path)).split() == list("12345678")
    assert text_of(await read(tmp_path, lines=4)).split() == list("5678")


async def test_a_reader_goes_on_from_any_batch_without_a_gap_or_a_repeat(tmp_path):
    frames = ["WARNING:root:look", "Traceback (most recent call last):", *["  in f" * 50] * 20]
    for name in "ab":
        segment_path(tmp_path, name, 0).write_bytes(
            b"".join(stored(second, frame) for second in range(100) for frame in frames)
        )
    whole, seen, positions = await read(tmp_path, lines=3000), [], {}
    async for batch in batches(tmp_path, lines=3000):
        seen += batch.get("entries", ())
        positions |= batch.get("positions", {})
        rest = await read(tmp_path, positions, lines=3000)
        assert sorted(seen + rest) == sorted(whole)
    assert [level for _, _, _, level, _ in whole] == ["warning"] * 3000


async def test_rotation_in_the_middle_of_a_read_is_reported(tmp_path, log, monkeypatch):
    monkeypatch.setattr(segment_writer, "SEGMENT_SIZE", 200_000)

    async def flood():
        for _ in range(100):
            await write(log, b"x" * 9969 + b"\n")  # 10,000 bytes with its stamp

    await flood()
    seen = []
    async for batch in batches(tmp_path):
        if not seen and batch.get("entries"):
            await flood()
        seen += batch.get("entries", ())
    gaps = [text.split()[0].replace(",", "") for _, _, kind, _, text in seen if kind == ALARM]
    assert len(gaps) == 2
    assert sum(map(int, gaps)) + 10_000 * (len(seen) - 2) == 1_200_000
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 800_000


async def test_a_follower_with_a_rate_counts_what_it_skips(tmp_path, log):
    following = batches(tmp_path, follow=True, rate=100_000)
    while not (await anext(following)).get("is_current"):
        pass
    for _ in range(100):
        await write(log, b"some text\n" * 1000)
    batch = await anext(following)
    await following.aclose()
    assert 0 < len(batch["entries"]) <= 100_000 / 40
    assert len(batch["entries"]) + batch["skipped"] == 100_000


async def test_an_unfinished_line_is_filed_but_not_half_a_character(tmp_path, log):
    observed = []
    log.observer = observed.append
    os.write(log.fd, "1 €".encode()[:-1])
    assert await until(lambda: observed, 60)
    os.write(log.fd, "€".encode()[-1:] + b"\n")
    log.event("not output")
    await written(log)
    assert [text for *_, text in await read(tmp_path)] == ["1 ", "€", "not output"]
    assert observed == [b"1 ", "€".encode()]


@pytest.mark.parametrize("remove", [Path.unlink, lambda path: os.truncate(path, 0)])
async def test_a_log_outlives_the_removal_of_its_file(tmp_path, log, remove):
    await write(log, b"before\n")
    remove(segment_path(tmp_path, "w", 0))
    await write(log, b"after\n")
    gap, line = text_of(await read(tmp_path)).splitlines()
    assert "37 bytes" in gap and line == "after"


async def test_what_a_power_cut_left_does_not_spoil_the_next_line(tmp_path):
    segment_path(tmp_path, "w", 0).write_bytes(stored(1, "whole") + b"\0\0\n" + stored(2, "x")[:9])
    log = Log("w", tmp_path)
    await write(log, b"again\n")
    log.close()
    log.flush()
    assert text_of(await read(tmp_path, grep="whole|again")).splitlines()[::2] == ["whole", "again"]


async def test_a_closed_log_hears_its_last_writer_and_then_holds_no_descriptor(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    log = Log("w", tmp_path)
    orphan = os.dup(log.fd)
    log.close()
    os.write(orphan, b"late")
    os.close(orphan)
    assert await until(lambda: len(os.listdir("/proc/self/fd")) <= before, 60)
    await written(log)
    assert text_of(await read(tmp_path)) == "late"


async def test_a_pattern_that_would_run_for_ever_is_given_up(tmp_path, log, monkeypatch):
    monkeypatch.setattr("gpulaunch.logs.host.filter._LOG_SEARCH_TIMEOUT", 0.05)
    await write(log, b"a" * 100 + b"\n")
    with pytest.raises(RemoteError, match="the pattern took over"):
        await read(tmp_path, grep="(a+)+b")


async def test_a_final_status_lasts_until_the_run_is_opened_again(tmp_path):
    run = tmp_path / "default/a/20300101-120000-0123abcd"
    await close_logs(run, b"status")
    assert await read_final_status(run) == b"status"
    await open_logs(run)
    assert await read_final_status(run) is None


async def test_the_pipe_is_made_blocking_again_for_this_process_and_the_next(log):
    seen = []
    log.observer = seen.append
    os.set_blocking(log.fd, False)
    os.write(log.fd, b"from a program that made it non-blocking\n")
    assert await until(lambda: seen, 60) and os.get_blocking(log.fd)
    os.set_blocking(log.fd, False)
    log.event("restarting")
    assert os.get_blocking(log.fd)


LINES = 500_000


@pytest.fixture
async def stuck_disk():
    """The disk thread is in an operation that takes until this event is set."""
    release = threading.Event()
    operation = disk.DISK.submit(release.wait)
    yield release
    release.set()
    await operation


async def count_up(log):
    return await asyncio.create_subprocess_exec("seq", str(LINES), stdout=log.fd)


def stored_texts(directory):
    data = b"".join(path.read_bytes() for path in sorted(directory.glob("*.log")))
    return [entry[30:] for entry in data.decode().splitlines()]


async def test_a_slow_disk_slows_the_process_and_loses_nothing(log, stuck_disk, monkeypatch):
    monkeypatch.setattr(timeouts, "DISK_HUNG", 600)
    process = await count_up(log)
    assert await until(lambda: log._pause_timer, 60)
    assert process.returncode is None and len(log._backlog) < 3 * 2**20
    stuck_disk.set()
    await process.wait()
    await close_logs(log.directory, b"")
    is_whole = stored_texts(log.directory) == [str(n + 1) for n in range(LINES)]
    assert is_whole and log.lost == 0


async def test_a_hung_disk_costs_lines_and_the_log_says_where(log, stuck_disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(timeouts, "DISK_HUNG", 0.1)
        await (await count_up(log)).wait()
        log.flush()
    assert log.lost and len(log._backlog) < 3 * 2**20
    stuck_disk.set()
    await written(log)
    await write(log, b"back again\n")
    *numbers, gap, last = stored_texts(log.directory)
    is_whole = numbers == [str(n + 1) for n in range(LINES - log.lost)]
    assert is_whole and last == "back again"
    assert gap.endswith(f"lines lost here: {log.lost:,}")
    assert losses(log.directory) == {"w": log.lost}


def test_no_call_waits_for_a_hung_disk_and_the_process_can_exit(tmp_path):
    run = tmp_path / "default/a/20300101-120000-0123abcd"
    run.mkdir(parents=True)
    os.mkfifo(run / "status.json")  # Opening it blocks, as on a disk that has hung.
    script = f"""if True:
        import asyncio, pathlib
        from gpulaunch.base import timeouts
        from gpulaunch.cluster.host.logs import read_final_status, writer

        async def main(run):
            print(await read_final_status(run), await writer.close_logs(run, b""))
            print(*await asyncio.gather(writer.open_logs(run), return_exceptions=True))

        timeouts.DISK_HUNG = 0.1
        asyncio.run(main(pathlib.Path({str(run)!r})))
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == f"None None\n[Errno 110] the disk does not answer: '{run}'\n"


async def test_a_reader_says_that_the_disk_has_hung(tmp_path, stuck_disk, monkeypatch):
    monkeypatch.setattr(timeouts, "DISK_HUNG", 0.1)
    with pytest.raises(RemoteError, match="does not answer"):
        await read(tmp_path)


async def test_a_follower_goes_on_after_a_hang(tmp_path, log, monkeypatch):
    following = batches(tmp_path, follow=True)
    while not (await anext(following)).get("is_current"):
        pass
    with monkeypatch.context() as patch:
        patch.setattr(timeouts, "DISK_HUNG", 0.01)
        release = threading.Event()
        disk.DISK.submit(release.wait)
        batch = asyncio.ensure_future(anext(following))
        assert await until(lambda: disk.DISK.is_hung, 60)
        with pytest.raises(RemoteError):
            await read(tmp_path)
    release.set()
    await write(log, b"afterwards\n")
    assert text_of((await batch)["entries"]) == "afterwards\n"
    await following.aclose()


LIKE_A_PREFIX = stored(5, "")[:-1]
_TEXTS = st.lists(st.sampled_from([LIKE_A_PREFIX, b"\xff", b"\r", b"a", "é".encode()]), max_size=3)
_KINDS = st.sampled_from("|||||||+*")


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(_KINDS, _TEXTS), max_size=6), st.sampled_from([b"", b"", b"\0\0\n"]))
def test_joined_lines_give_the_same_text(entries, damage):
    lines = [stored(1, "", kind)[:-1] + b"".join(text) + b"\n" for kind, text in entries]
    with tempfile.TemporaryDirectory() as directory:
        segment_path(Path(directory), "w", 0).write_bytes(b"".join([*lines[:1], damage, *lines]))
        joined = asyncio.run(read(directory, is_verbatim=True))
        assert text_of(joined) == text_of(asyncio.run(read(directory)))


async def test_a_verbatim_reader_gets_lines_in_bulk_unless_it_filters(tmp_path):
    segment_path(tmp_path, "w", 0).write_bytes(stored(1, "ERROR: one") + stored(2, "two"))
    assert [entry[4] for entry in await read(tmp_path, is_verbatim=True)] == [b"ERROR: one\ntwo"]
    assert text_of(await read(tmp_path, is_verbatim=True, level="error")) == "ERROR: one\n"
    assert text_of(await read(tmp_path, is_verbatim=True, grep="w")) == "two\n"
    assert text_of(await read(tmp_path, is_verbatim=True, since=2)) == "two\n"
