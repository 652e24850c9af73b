"""The socket between the main process and a worker, and the messages that they exchange."""

from __future__ import annotations

import array
import errno
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from distrt.utils.data._workers.errors import Failure
from distrt.utils.data._workers.shared_batch import SharedBatch

_LENGTH = struct.Struct("Q")
_CHUNK = 1 << 18
_DESCRIPTOR_ROOM = socket.CMSG_SPACE(64 * array.array("i").itemsize)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
# A program may have asked to be ended by SIGPIPE.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Job(NamedTuple):
    job_id: int
    #: The job is pickled separately, so that the listening thread runs none of the user's code.
    pickled: bytes


class Returned(NamedTuple):
    """Tells a worker that the main process has finished with these blocks."""

    blocks: list[int]


class Skip(NamedTuple):
    """Tells a worker to drop its queued jobs and, with `then_exit`, to exit."""

    then_exit: bool


class Reply(NamedTuple):
    job_id: int
    outcome: SharedBatch | Failure
    #: The numbers of the blocks whose descriptors come with this message.
    new_blocks: list[int]
    forgotten_blocks: list[int]


class Channel:
    """Sends and receives messages. The main process's end never blocks, which prevents deadlock."""

    def __init__(self, connection: socket.socket, *, blocks: bool) -> None:
        connection.setblocking(blocks)
        self.socket = connection
        #: Received file descriptors. Each arrives no later than the message that it was sent with.
        self.descriptors: deque[int] = deque()
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing)

    def post(self, message: object) -> None:
        """Queue a message for `flush`."""
        self._outgoing += _framed(message)

    def flush(self) -> None:
        """Send as much as the socket takes now. A closed peer is reported by `receive`."""
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outgoing.clear()

    def send(self, message: object, descriptors: Sequence[int]) -> None:
        """Send a message from the end that blocks."""
        frame = memoryview(_framed(message))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        sent = self.socket.sendmsg([frame], rights if descriptors else [], _NO_SIGPIPE)
        if sent < len(frame):
            self.socket.sendall(frame[sent:], _NO_SIGPIPE)

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the peer has gone."""
        try:
            data, extras, flags, _ = self.socket.recvmsg(_CHUNK, _DESCRIPTOR_ROOM, _CLOSE_ON_EXEC)
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        for _, _, numbers in extras:
            self.descriptors.extend(array.array("i", numbers))
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "DataLoader: too many open files to receive a batch")
        if not data:
            raise EOFError
        self._incoming += data
        messages = []
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_LENGTH.size : end]))
            del self._incoming[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


def _framed(message: object) -> bytes:
    content = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(content)) + content
