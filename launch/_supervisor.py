"""The process that mpiexec starts for each rank. It runs the script as its child.

An mpiexec kills every rank as soon as one of its processes dies. A supervisor therefore stays,
and keeps the connection to mpiexec's process manager open, until the launcher hangs up.

It forks first, and its work is done by the child, in a session of its own. mpiexec's signals reach
only the parent, so they are never taken for a request to stop. If either process is killed, the
other ends the rank and cleans up after it.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from . import _processes, _runner, _shared_memory, _signals, _wire
from ._errors import LaunchError

_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_POLL_SECONDS = 0.1
_LONGEST_LINE = 1 << 20
_OPEN_LINE_SECONDS = 2.0


def _from_mpiexec(names: tuple[str, ...]) -> str:
    for name in names:
        if name in os.environ:
            return os.environ[name]
    raise LaunchError(f"mpiexec set none of {', '.join(names)}. Run `distrt doctor`.")


def _spawn(target: Callable[..., None], *arguments: Any, **keywords: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, kwargs=keywords, daemon=True)
    thread.start()
    return thread


class _Supervisor:
    def __init__(self, channel: _wire.Channel, rank: int, reports: Path) -> None:
        self._channel = channel
        self._rank = rank
        self._reports = reports
        self._exited = threading.Event()
        self._alone = threading.Event()  # the rank's descendants are gone as well
        self._reported: set[str] = set()
        self._waiting = ""
        self._dismissed = threading.Event()

    def run(self, start: _wire.Message, lifeline: _wire.Channel, parent: int) -> None:
        child = self._start(start)
        pipes = {_wire.STDOUT: child.stdout, _wire.STDERR: child.stderr}
        flush_after = (
            _POLL_SECONDS if start["environment"]["WORLD_SIZE"] == "1" else _OPEN_LINE_SECONDS
        )
        relays = [_spawn(self._relay, *item, flush_after) for item in pipes.items() if item[1]]
        _spawn(self._handle_messages, child.pid)
        _spawn(self._end_with_launcher, lifeline, child.pid)
        _spawn(self._end_with_parent, parent, child.pid)
        watcher = _spawn(self._watch_rank, child.pid)

        while (reaped := os.wait())[0] != child.pid:  # adopted orphans are reaped here too
            pass
        ended = time.time()
        child.returncode = os.waitstatus_to_exitcode(reaped[1])
        self._exited.set()
        _processes.end_descendants()
        self._alone.set()
        for thread in (watcher, *relays):
            thread.join()
        self._send_reports()
        if not self._dismissed.is_set():
            self._channel.send(
                "ended",
                code=child.returncode,
                age=time.time() - ended,
                finished=self._file(_runner.FINISHED).exists(),
                waiting=self._waiting,
            )
        self._dismissed.wait()

    def _start(self, start: _wire.Message) -> subprocess.Popen[bytes]:
        streams: dict[int, int | None] = {
            0: None if self._rank == 0 else subprocess.DEVNULL,
            _wire.STDOUT: subprocess.PIPE,
            _wire.STDERR: subprocess.PIPE,
        }
        lent = self._channel.receive_descriptors(len(start["lent"])) if start["lent"] else []
        streams.update(zip(start["lent"], lent, strict=True))
        environment = {
            **os.environ,
            **start["environment"],
            "RANK": str(self._rank),
            "LOCAL_RANK": _from_mpiexec(_LOCAL_RANK),
            "LOCAL_WORLD_SIZE": _from_mpiexec(_LOCAL_SIZE),
            "DISTRT_REPORT_DIR": str(self._reports),
        }
        _processes.adopt_orphans()
        child = subprocess.Popen(
            [sys.executable, _runner.__file__, *start["program"]],
            stdin=streams[0],
            stdout=streams[_wire.STDOUT],
            stderr=streams[_wire.STDERR],
            cwd=start["folder"],
            env=environment,
            close_fds=False,  # MPICH reaches its process manager through an inherited descriptor
            preexec_fn=_processes.ends_with_parent(signal.SIGKILL),
        )
        for descriptor in lent:
            os.close(descriptor)
        return child

    def _handle_messages(self, pid: int) -> None:
        """Act on the launcher's messages until it releases this rank or dies."""
        while (message := self._channel.receive()) is not None:
            match message["kind"]:
                case "release":
                    break
                case "clock":
                    self._channel.send(**message, time=time.perf_counter())
                case "send_trace":
                    self._send_trace()
                case "signal":
                    self._waiting = self._waiting or self._read(_runner.WAITING).strip()
                    self._signal(pid, message["number"])
        self._dismiss(pid)

    def _end_with_launcher(self, lifeline: _wire.Channel, pid: int) -> None:
        """A host that is cut off must not go on writing, since the job may restart without it."""
        lifeline.wait_until_unreachable()
        self._dismiss(pid)
        self._channel.hang_up()  # frees the threads that are blocked in sending

    def _end_with_parent(self, parent: int, pid: int) -> None:
        os.read(parent, 1)
        self._dismiss(pid)

    def _dismiss(self, pid: int) -> None:
        self._dismissed.set()
        self._signal(pid, signal.SIGKILL)

    def _send_trace(self) -> None:
        with contextlib.suppress(OSError), self._file(_runner.TRACE).open("rb") as file:
            while data := file.read(1 << 18):
                self._channel.send_frame(_wire.TRACE, data)
        self._channel.send("traced")

    def _signal(self, pid: int, number: int) -> None:
        if not self._exited.is_set():
            _shared_memory.note(pid, self._reports)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _relay(self, stream: int, pipe: IO[bytes], flush_after: float) -> None:
        """Pass output on in whole lines. A line that stays open, like a prompt, goes as it is."""
        pending, due = b"", 0.0
        while True:
            last_look = self._alone.is_set()
            if select.select([pipe], [], [], _POLL_SECONDS)[0]:
                data = os.read(pipe.fileno(), 1 << 16)
                finished = not data
            else:
                data, finished = b"", last_look
            cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if cut or not pending:
                due = time.monotonic() + flush_after
            if cut:
                cut += len(pending)
            pending += data
            if finished or len(pending) > _LONGEST_LINE or time.monotonic() > due:
                cut = len(pending)
            if cut:
                self._channel.send_frame(stream, pending[:cut])
                pending = pending[cut:]
            if finished:
                return

    def _watch_rank(self, pid: int) -> None:
        while not self._exited.wait(_POLL_SECONDS):
            if _shared_memory.has_changed_lately():
                _shared_memory.note(pid, self._reports)
            self._send_reports()

    def _send_reports(self) -> None:
        if "mpi" not in self._reported and self._file(_runner.LOADED_MPI).exists():
            self._reported.add("mpi")
            self._channel.send("loaded_mpi")
        if "failure" not in self._reported:
            try:
                report = json.loads(self._read(_runner.FAILURE))
            except ValueError:  # absent, or still being written
                return
            self._reported.add("failure")
            self._channel.send(
                "failed",
                status=report["status"],
                text=report["text"],
                place=report.get("place", ""),
                age=time.time() - report["time"],  # hosts' clocks need not agree
                ends_alone=report.get("ends_alone", False),
            )

    def _file(self, name: str) -> Path:
        return self._reports / name.format(rank=self._rank)

    def _read(self, name: str) -> str:
        try:
            return self._file(name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""


def _supervise(reports: Path, parent: int) -> None:
    """`parent` is a pipe that closes when the parent process dies."""
    rank = int(_from_mpiexec(_RANK))
    connection_info = os.environ.pop(_wire.VARIABLE)
    lifeline, channel = _wire.connect(connection_info), _wire.connect(connection_info)

    # A scheduler signals every process of a job. The launcher decides what follows.
    def pass_on(number: int, frame: object) -> None:
        _spawn(channel.send, "signalled", number=number)

    for number in _signals.STOP:
        signal.signal(number, pass_on)

    channel.send("hello", rank=rank, host=socket.gethostname())
    _spawn(channel.send_heartbeats)
    start = channel.receive()
    if start is not None and start["kind"] == "start":
        _Supervisor(channel, rank, reports).run(start, lifeline, parent)


def _main() -> int:
    for number in (*_signals.STOP, *_signals.RELAYED):
        signal.signal(number, lambda number, frame: None)  # a rank would inherit SIG_IGN
    reports = Path(tempfile.mkdtemp(prefix="distrt-"))
    reader, writer = os.pipe()
    _processes.adopt_orphans()
    try:
        if child := os.fork():
            return int(os.waitpid(child, 0)[1] != 0)
        os.setsid()
        os.close(writer)
        _supervise(reports, reader)
        return 0
    finally:
        _processes.end_descendants()
        _shared_memory.remove_noted(reports)
        shutil.rmtree(reports, ignore_errors=True)


if __name__ == "__main__":
    try:
        sys.exit(_main())
    except (LaunchError, OSError) as error:
        sys.exit(f"distrt: cannot start a rank on {socket.gethostname()}: {error}")
