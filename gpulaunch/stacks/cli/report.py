"""Folded stacks as styled lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from gpulaunch.base.text import escape_control_chars, format_duration, plural
from gpulaunch.stacks.collect import StackSection
from gpulaunch.stacks.frames import FrameView
from gpulaunch.stacks.groups import StackGroup, fold_stacks, summarize

_MOST_GROUPS = 20
_MOST_TASKS = 20
_LIBRARY_FRAMES_KEPT = 2
"""At each end of a longer run of them."""
_WIDEST_FUNCTION = 32


def section_lines(section: StackSection, is_whole: bool = False) -> Iterator[Text]:
    """The summary, then the tasks and each group's stack. `is_whole` leaves nothing out."""
    shown = [each for each in section.sightings if is_whole or not each.is_background]
    groups = fold_stacks(shown)
    yield _line((f"{_title(section)}: ", "bold cyan"), (summarize(section.noun, groups), "bold"))
    for finding in section.nccl:
        yield _line(("NCCL ", "bold cyan"), (finding, ""))
    tasks = section.tasks if is_whole else section.tasks[:_MOST_TASKS]
    if tasks:
        yield from (Text(), Text("Running tasks, the oldest first", "bold"))
        digits = max(len(str(task.worker)) for task in tasks)
        for task in tasks:
            age = format_duration(task.seconds)
            worker = f"{task.worker:<{digits}}"
            yield _line((f"  {age:>7}  worker {worker}  {task.key}", ""))
    # The summary has said all about a rank without a stack, unless it had to leave places out.
    stacks = [g for g in groups if g.frames or g.role != "main" or len(groups) > 2]
    listed = stacks if is_whole else stacks[:_MOST_GROUPS]
    for group in listed:
        yield from (Text(), _heading(group, section.noun), *_frame_lines(group.frames, is_whole))
    if is_whole and section.nccl_report:
        yield Text()
        yield from (_line((line, "")) for line in section.nccl_report.rstrip().split("\n"))
    left_out = {
        "task": len(section.tasks) - len(tasks),
        "stack": 0 if is_whole else max(0, len(stacks) - _MOST_GROUPS),
    }
    more = [plural(count, f"more {noun}") for noun, count in left_out.items() if count]
    if more:
        yield from (Text(), Text(f"`gpulaunch stack --all` shows {' and '.join(more)}.", "dim"))


def _title(section: StackSection) -> str:
    job = section.job
    if not job:
        return "Dask"
    when = "" if job["state"] == "running" else ", just before it was ended"
    return f"Job {job['id']} ({job['name']}){when}"


def _heading(group: StackGroup, noun: str) -> Text:
    pids = {member.pid for member in group.members}
    is_one = len(pids) == len({member.host for member in group.members}) == 1 and min(pids)
    return _line((group.heading(noun), "bold"), (f"  pid {min(pids)}" if is_one else "", "dim"))


def _frame_lines(frames: Sequence[FrameView], is_whole: bool) -> Iterator[Text]:
    width = min(max((len(frame.function) for frame in frames), default=0), _WIDEST_FUNCTION)
    for is_library, alike in groupby(frames, lambda frame: frame.is_library):
        # Without colours, the mark still tells the user's frames from the libraries'.
        mark, style = (" ", "dim") if is_library else (">", "")
        lines = [f"  {mark} {each.function:{width}}  {each.file}:{each.line}" for each in alike]
        hidden = len(lines) - 2 * _LIBRARY_FRAMES_KEPT
        if is_library and hidden > 1 and not is_whole:
            lines[_LIBRARY_FRAMES_KEPT:-_LIBRARY_FRAMES_KEPT] = [f"    ... {hidden} more"]
        yield from (_line((line, style)) for line in lines)


def _line(*spans: tuple[str, str]) -> Text:
    safe = ((escape_control_chars(text).replace("\n", " "), style) for text, style in spans)
    return Text.assemble(*safe)
