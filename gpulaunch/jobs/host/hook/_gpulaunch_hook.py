"""What `sitecustomize` does for gpulaunch. A forked job calls it in that module's place."""

import os
import sys

SHARED_VARIABLE = "_GPULAUNCH_SHARED"
"""The paths of the job's links to shared directories, one on each line."""


def start() -> None:
    """Start the responder and a rank's adapters, and leave no folder of ours on the path."""
    own = os.path.dirname(__file__)
    stacks = os.path.normpath(f"{own}/../../../stacks/host/hook")
    sys.path.insert(0, stacks)
    __import__("_gpulaunch_responder").start()
    if "_GPULAUNCH_WORLD" in os.environ:
        __import__("_gpulaunch_ranks").start()
    if SHARED_VARIABLE in os.environ:
        sys.addaudithook(_refuse_rmtree_of_shared)
    if "dask.config" in sys.modules:  # A fork has read the variables before there was a scheduler.
        sys.modules["dask.config"].refresh()
    sys.path[:] = [each for each in sys.path if each not in (own, stacks)]


def _refuse_rmtree_of_shared(event: str, arguments: "tuple[str, ...]") -> None:
    """`rmtree` leaves a link alone, and with `ignore_errors` the old files would pass for new."""
    if event == "shutil.rmtree" and os.path.islink(arguments[0]):
        path = os.fsdecode(arguments[0])
        shared = os.environ.get(SHARED_VARIABLE, "").splitlines()
        if os.path.realpath(path) in map(os.path.realpath, shared):
            raise OSError(f"{path} is a shared directory: remove what is in it, and not itself")
