"""What a host makes sure of in a job's directory, once its last process there has ended."""

import errno
import os
from types import SimpleNamespace

import pytest

from gpulaunch.jobs.host.directory import _make_durable


@pytest.mark.parametrize(
    ("number", "fault"),
    [
        (errno.EDQUOT, "wrote files that its disk has not kept: Disk quota exceeded"),
        (errno.EIO, "wrote files that its disk has not kept: Input/output error"),
        (errno.EINVAL, None),  # A file system that cannot flush.
    ],
)
async def test_a_write_that_the_disk_refuses_only_later_fails_the_job(
    tmp_path, monkeypatch, number, fault
):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    (tmp_path / "model.pt").write_text("weights")
    monkeypatch.setattr(os, "fsync", fsync)

    assert await _make_durable(SimpleNamespace(workdir=str(tmp_path))) == fault
