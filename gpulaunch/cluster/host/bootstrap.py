# The first Python to run on a host, as `python -c`. It must parse on any version, however old.
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry]  # A ~/random.py must not be imported.
os.write(1, ("\n@gpulaunch python %d.%d\n" % sys.version_info[:2]).encode())  # noqa: UP031


def read(size):  # type: (int) -> bytearray
    data = bytearray()
    while len(data) < size:
        data += os.read(0, min(size - len(data), 2**16)) or sys.exit(1)
    return data


exec(read(int(read(10))))
