"""Writes the ranks' output to the launcher's streams and to log files."""

import os
import re
import select
import threading
from pathlib import Path

from ._errors import LaunchError
from ._wire import STDERR, STDOUT

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Output:
    def __init__(self, ranks: int, tagged: bool, log_dir: Path | None) -> None:
        self._tagged = tagged
        self._log_dir = log_dir
        self._locks = {STDOUT: threading.Lock(), STDERR: threading.Lock()}
        self._open_line: dict[int, int | None] = {STDOUT: None, STDERR: None}  # by which rank
        self._logs: dict[int, int] = {}
        if log_dir is not None:
            try:
                log_dir.mkdir(parents=True, exist_ok=True)
                for rank in range(ranks):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                    self._logs[rank] = os.open(log_dir / f"rank-{rank}.log", flags, 0o666)
            except OSError as error:
                raise LaunchError(
                    f"cannot write logs to {log_dir}: {error.strerror}. Choose another --log-dir."
                ) from None

    def terminals(self) -> list[int]:
        """The streams that ranks may write to directly, so that they see a terminal."""
        if self._tagged or self._log_dir is not None:
            return []
        return [stream for stream in (STDOUT, STDERR) if os.isatty(stream)]

    def write(self, rank: int, stream: int, data: bytes) -> None:
        """Raises OSError if the launcher's own stream takes no more."""
        self.log(rank, data)
        with self._locks[stream]:
            open_line = self._open_line[stream]
            if self._tagged:
                data = self._tag(rank, data, goes_on=open_line == rank)
            if open_line not in (None, rank):
                data = b"\n" + data
            self._open_line[stream] = None if data.endswith((b"\n", b"\r")) else rank
            _write_all(stream, data)

    @staticmethod
    def _tag(rank: int, data: bytes, goes_on: bool) -> bytes:
        tag = b"[%d] " % rank
        tagged = b"".join(tag + line for line in _LINE.findall(data))
        return tagged.removeprefix(tag) if goes_on else tagged

    def log(self, rank: int, data: bytes) -> None:
        if rank not in self._logs:
            return
        try:
            _write_all(self._logs[rank], data)
        except OSError as error:  # a full disk is no reason to end the job
            self._logs.pop(rank, None)
            self.say(f"distrt: the log of rank {rank} ends here: {error.strerror}.")

    def say(self, text: str) -> None:
        """Print a message from the launcher itself, starting on a new line."""
        self.show(f"{text}\n".encode(errors="backslashreplace"), STDERR)

    def show(self, lines: bytes, stream: int = STDOUT) -> None:
        start = b"" if self._open_line[stream] is None else b"\n"
        self._open_line[stream] = None
        try:
            _write_all(stream, start + lines)
        except OSError:
            return  # nobody is left to read it

    def close(self) -> None:
        while self._logs:
            os.close(self._logs.popitem()[1])


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
