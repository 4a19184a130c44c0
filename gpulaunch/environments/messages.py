"""What the calls about environments carry."""

from __future__ import annotations

import os
from typing import TypedDict

INSPECTION_TIMEOUT = 60.0
"""For a program that describes or activates an environment."""
BUNDLED_LIBRARIES = "$ORIGIN/../lib/gpulaunch"
"""For LD_LIBRARY_PATH. $ORIGIN is each program's own directory, so only our Python gets them."""
OWN_CERTIFICATES = "base/cert.pem"
"""The controller's authorities in an environment, for a host that has none."""


class Platform(TypedDict):
    """Which programs a host can run, and where it keeps environments."""

    cache: str
    architecture: str
    glibc: str | None
    python: str
    python_version: list[int]
    has_own_python: bool
    """False if the gateway's was sent."""
    nvidia_driver: str | None
    signatures: list[str | None]
    """Of the paths that it was asked about."""


class EnvironmentDetails(TypedDict):
    """What an environment's manifest says besides its files."""

    prefix: str
    """The path that its files name, and that the host replaces with its own."""
    extends: str | None
    """The Python of an environment that the host uses where it is, and that this only adds to."""
    bundled_certificates: str | None
    """If its Python comes with its libraries, the path that is compiled into that OpenSSL."""
    variables: dict[str, str]


def signature_of(path: str) -> str | None:
    """Equal on two machines only if both see the very same file, or clones of one disk."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"
