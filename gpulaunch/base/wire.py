"""Frames: JSON, with any bytes in it carried raw behind the text. Never pickle."""

from __future__ import annotations

import io
import json
import struct
from typing import Any

from .run_id import RunId

Message = dict[str, Any]

MAX_FRAME = 256 * 2**20
_HEADER = struct.Struct("!II")
# No path, variable or option can have such a name.
_BYTES = "\0"
_RUN = "\0run"


class FrameError(ConnectionError):
    """The stream holds something that is not a frame."""


def encode(message: Message) -> bytes:
    blobs: list[bytes] = []

    def set_aside(value: object) -> Message:
        if isinstance(value, RunId):
            return {_RUN: [value.name, value.id]}
        if not isinstance(value, bytes):
            raise TypeError(f"{type(value).__name__} cannot be sent to a host")
        blobs.append(value)
        return {_BYTES: len(value)}

    text = json.dumps(message, separators=(",", ":"), default=set_aside).encode()
    return b"".join([_HEADER.pack(len(text), sum(map(len, blobs))), text, *blobs])


class Decoder:
    """Turns a stream, however it is cut into pieces, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            text_size, blob_size = _HEADER.unpack_from(self._buffer)
            if text_size + blob_size > MAX_FRAME:
                raise FrameError(f"expected a frame, got {bytes(self._buffer[:80])!r}")
            middle = _HEADER.size + text_size
            end = middle + blob_size
            if len(self._buffer) < end:
                break
            with memoryview(self._buffer) as view:
                blobs = bytes(view[middle:end])
            messages.append(_decode(self._buffer[_HEADER.size : middle], blobs))
            del self._buffer[:end]
        return messages


def _decode(text: bytearray, blobs: bytes) -> Message:
    source = io.BytesIO(blobs)

    def put_back(value: dict[str, Any]) -> object:
        if _RUN in value:
            return RunId(*value[_RUN])
        return source.read(value[_BYTES]) if _BYTES in value else value

    try:
        message = json.loads(text, object_hook=put_back)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FrameError(f"a frame is damaged: {error}") from error
    if not isinstance(message, dict):
        raise FrameError("a frame holds no message")
    return message
