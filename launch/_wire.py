"""The connection between the launcher and a supervisor.

Both ends first prove that they know the job's secret. After that a frame is a JSON message, or
bytes that a rank wrote to one of its output streams or to its trace.

A host that loses its power or its network closes no connection, so both ends watch for silence. The
launcher expects a supervisor's heartbeats. A supervisor cannot expect the launcher's, which Ctrl-Z
may have stopped. It keeps a second, idle connection, on which TCP probes the launcher's host.
"""

import contextlib
import json
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import psutil

from ._errors import LaunchError

Message = dict[str, Any]

VARIABLE = "DISTRT_LAUNCHER"
STDOUT, STDERR, TRACE = 1, 2, 3
_MESSAGE = 0
_HANDSHAKE_SECONDS = 60
_HEARTBEAT_SECONDS = 2
#: After this long the launcher takes a host for lost.
SILENCE_SECONDS = 30
# A supervisor gives up sooner, so its rank has ended before the job starts again.
_UNREACHABLE_SECONDS = 20


class Channel:
    """One end of a connection. Any thread may send; one receives."""

    def __init__(self, link: socket.socket) -> None:
        link.settimeout(None)
        #: Whether `receive` gave up on the other end, rather than saw it close.
        self.fell_silent = False
        self._is_tcp = link.family != socket.AF_UNIX
        if self._is_tcp:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = link
        self._frames = Connection(os.dup(link.fileno()))
        self._sending = threading.Lock()

    def authenticate(self, secret: str, first: bool) -> bool:
        steps = (deliver_challenge, answer_challenge)
        limit = threading.Timer(_HANDSHAKE_SECONDS, self.hang_up)
        limit.daemon = True
        limit.start()
        try:
            for step in steps if first else reversed(steps):
                step(self._frames, secret.encode())
        except (AuthenticationError, AssertionError, EOFError, OSError):
            self.close()
            return False
        finally:
            limit.cancel()
        return True

    def send(self, kind: str, **fields: Any) -> None:
        self.send_frame(_MESSAGE, json.dumps({"kind": kind, **fields}).encode())

    def send_frame(self, stream: int, data: bytes) -> None:
        # The receiving thread is the one that reports a broken connection.
        with self._sending, contextlib.suppress(OSError):
            self._frames.send_bytes(bytes([stream]) + data)

    def receive(self, on_output: Callable[[int, bytes], None] | None = None) -> Message | None:
        """The next message, or None once the other end has gone."""
        while True:
            try:
                frame = self._frames.recv_bytes()
            except (EOFError, OSError) as error:
                self.fell_silent = isinstance(error, BlockingIOError)
                return None
            if frame[0] == _MESSAGE:
                return json.loads(frame[1:])
            if on_output is not None:
                on_output(frame[0], frame[1:])

    def send_heartbeats(self) -> None:
        while self._is_tcp:
            self.send("heartbeat")
            time.sleep(_HEARTBEAT_SECONDS)

    def expect_heartbeats(self) -> None:
        """From now on, `receive` gives up when nothing has come for `SILENCE_SECONDS`."""
        if self._is_tcp:
            timeval = struct.pack("ll", SILENCE_SECONDS, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def wait_until_unreachable(self) -> None:
        """On an idle connection, wait until the other end closes it or its host stops answering."""
        if self._is_tcp and sys.platform == "linux":
            probes = _UNREACHABLE_SECONDS // _HEARTBEAT_SECONDS - 1
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _HEARTBEAT_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _HEARTBEAT_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.receive()

    def send_descriptors(self, descriptors: list[int]) -> None:
        with self._sending, contextlib.suppress(OSError):
            socket.send_fds(self._socket, [b"."], descriptors)

    def receive_descriptors(self, count: int) -> list[int]:
        descriptors = socket.recv_fds(self._socket, 1, count)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._frames.close()
            self._socket.close()


class Listener:
    """Accepts supervisors: on a Unix socket, or over TCP when there are `remote_hosts`."""

    def __init__(self, remote_hosts: list[str], serve: Callable[[Channel], None]) -> None:
        self._secret = secrets.token_hex(32)
        self._serve = serve
        addresses: list[Any]
        if remote_hosts:
            chosen = os.environ.get("DISTRT_LAUNCHER_ADDRESS", "")
            try:
                self._socket = socket.create_server((chosen, 0), backlog=socket.SOMAXCONN)
            except OSError as error:
                raise LaunchError(
                    f"cannot listen for the other hosts: {error}. "
                    "Set DISTRT_LAUNCHER_ADDRESS to an IPv4 address of this host."
                ) from None
            names = [chosen] if chosen else _own_addresses(remote_hosts)
            addresses = [(name, self._socket.getsockname()[1]) for name in names]
        else:
            # Linux's abstract names leave no file behind when the launcher is killed.
            folder = "\0" if sys.platform == "linux" else "/tmp/"
            addresses = [f"{folder}distrt-{secrets.token_hex(8)}"]
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(addresses[0])
            self._socket.listen(socket.SOMAXCONN)
        # This is passed in the environment, because other users can read a command line.
        self.connection_info = json.dumps({"addresses": addresses, "secret": self._secret})

    def start(self) -> None:
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(self._socket.accept()[0])
                threading.Thread(target=self._handshake, args=[channel], daemon=True).start()

    def _handshake(self, channel: Channel) -> None:
        if channel.authenticate(self._secret, first=True):
            self._serve(channel)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if isinstance(path := self._socket.getsockname(), str):
                os.unlink(path)
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _own_addresses(hosts: Iterable[str]) -> list[str]:
    """This host's addresses on the routes to `hosts`, or all of them if a route is unknown."""
    found = []
    unknown = False
    for host in hosts:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            try:
                route.connect((host, 1))  # looks the route up; sends nothing
                found.append(route.getsockname()[0])
            except (OSError, UnicodeError):  # a name that only ssh knows
                unknown = True
    if unknown:
        for entries in psutil.net_if_addrs().values():
            found += [entry.address for entry in entries if entry.family == socket.AF_INET]
    return list(dict.fromkeys(found))


def connect(connection_info: str) -> Channel:
    """Reach the launcher that wrote `connection_info`."""
    details = json.loads(connection_info)
    for address in details["addresses"]:
        try:
            if isinstance(address, str):
                link = socket.socket(socket.AF_UNIX)
                link.connect(address)
            else:
                link = socket.create_connection(tuple(address), timeout=5)
        except OSError:
            continue
        channel = Channel(link)
        if channel.authenticate(details["secret"], first=False):
            return channel
    raise LaunchError(
        f"{socket.gethostname()} cannot reach the launcher at {details['addresses']}. "
        "Set DISTRT_LAUNCHER_ADDRESS to an address of the launching host that it can reach."
    )
