"""Runs a job: starts the ranks, watches them, stops them, and says why it ended."""

import contextlib
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import _environment, _hosts, _processes, _wire
from ._mpi import Mpiexec
from ._output import Output
from ._trace import Trace

_START_SECONDS = 120.0
# Ranks often fail together. This lets the slower ones print their messages.
_SETTLE_SECONDS = 0.5
_KILL_SECONDS = 5.0
# Longest wait for more trace data before the launcher gives up on it.
_TRACE_SECONDS = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RELAYED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

# The sending rank, or None for the launcher itself, and the message.
_Events = queue.SimpleQueue[tuple[int | None, _wire.Message]]


@dataclass(frozen=True)
class Job:
    program: list[str]  # a script or "-m" and a module, then their arguments
    hosts: dict[str, int]
    mpiexec: Mpiexec
    timeout: float | None = None
    grace: float = 10.0
    max_restarts: int = 0
    log_dir: Path | None = None
    tag_output: bool = False
    trace: Trace | None = None

    @property
    def size(self) -> int:
        return sum(self.hosts.values())


@dataclass(frozen=True)
class _Failure:
    time: float
    status: int
    rank: int | None
    summary: str
    text: str = ""


def run(job: Job) -> int:
    """Run the job, again after each failure while restarts are left, and return its status."""
    _reserve_descriptors(job.size)
    _processes.adopt_orphans()
    signals: list[int] = []
    with contextlib.closing(Output(job.size, job.tag_output, job.log_dir)) as output:
        restarts = 0
        while True:
            attempt = _Attempt(job, output, restarts, signals)
            with _catching_signals(attempt.on_signal):
                status = attempt.run()
            if status == 0 or signals or not attempt.started or restarts == job.max_restarts:
                if job.trace is not None and attempt.started:
                    _write_trace(job.trace, output)
                return status
            restarts += 1
            output.say(f"distrt: restarting the job ({restarts} of {job.max_restarts}).")


def _write_trace(trace: Trace, output: Output) -> None:
    def on_signal(number: int, frame: object) -> None:
        if number in _STOP_SIGNALS:
            trace.give_up()

    with _catching_signals(on_signal):
        trace.write(output)
        trace.forget()


def _reserve_descriptors(ranks: int) -> None:
    # Fill any closed standard stream, or a socket would take its number and be passed to ranks.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _wire.STDERR:
        os.set_inheritable(spare, True)
    os.close(spare)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * ranks + 256
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else hard, hard))


@contextlib.contextmanager
def _catching_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [*_STOP_SIGNALS, *_RELAYED_SIGNALS]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _ending(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _rank_list(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"ranks {listed}" if ranks[1:] else f"rank {listed}"


class _Attempt:
    """One start of the job. Threads only queue events; the main thread acts on them."""

    def __init__(self, job: Job, output: Output, restarts: int, signals: list[int]) -> None:
        self.started = False
        self._job = job
        self._output = output
        self._restarts = restarts
        self._signals = signals
        self._remote_hosts = [host for host in job.hosts if not _hosts.is_this_host(host)]
        self._events: _Events = queue.SimpleQueue()
        self._channels: dict[int, _wire.Channel] = {}
        self._host_of: dict[int, str] = {}
        self._ended: dict[int, _wire.Message] = {}
        self._loaded_mpi: set[int] = set()
        self._ending_alone: set[int] = set()
        self._failures: list[_Failure] = []
        self._mpiexec_code: int | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._lost_at: float | None = None
        self._stopped_at: float | None = None
        self._stop_signal: int | None = None
        self._killed: list[int] = []

    def on_signal(self, number: int, frame: object) -> None:
        self._events.put((None, {"kind": "signalled", "number": number}))

    def run(self) -> int:
        # A shell may have left children of its own to this process, such as `> >(tee log)`.
        spared = _processes.children()
        listener = _wire.Listener(self._remote_hosts, self._serve)
        with tempfile.TemporaryFile() as transcript:
            try:
                self._start_mpiexec(listener.connection_info, transcript.fileno())
                listener.start()
                self._wait(lambda: self._all_connected() or self._must_stop(), _START_SECONDS)
                listener.close()
                if self._all_connected() and not self._must_stop():
                    self._start_ranks()
                    self._wait(lambda: self._all_ended() or self._must_stop())
                    self._stop_ranks()
                    if self._job.trace is not None:
                        self._fetch_trace(self._job.trace)
                for channel in self._channels.values():
                    channel.send("release")
                self._wait(lambda: self._mpiexec_code is not None, self._mpiexec_exit_timeout())
            finally:
                listener.close()
                for channel in self._channels.values():
                    channel.hang_up()
                _processes.end_descendants(spared)
            transcript.seek(0)
            return self._report(transcript.read().decode(errors="replace").strip())

    def _mpiexec_exit_timeout(self) -> float:
        return _KILL_SECONDS if self.started or not self._signals else 0.0

    def _start_mpiexec(self, connection_info: str, transcript: int) -> None:
        environment = _environment.for_mpiexec(not self._remote_hosts)
        environment[_wire.VARIABLE] = connection_info
        command = self._job.mpiexec.command(self._job.hosts, not self._remote_hosts, environment)
        # In a session of its own, so that Ctrl-C reaches the ranks only through the launcher.
        mpiexec = subprocess.Popen(
            [*command, sys.executable, "-P", "-m", f"{__package__}._supervisor"],
            stdin=None if self._remote_hosts else subprocess.DEVNULL,
            stdout=transcript,
            stderr=transcript,
            env=environment,
            start_new_session=True,
        )
        # Without the delay, mpiexec would kill the supervisors before they have ended their ranks.
        self._guard = _processes.interrupt_after_this_process(mpiexec.pid, seconds=2)
        threading.Thread(
            target=lambda: self._events.put((None, {"kind": "mpiexec", "code": mpiexec.wait()})),
            daemon=True,
        ).start()

    def _start_ranks(self) -> None:
        self.started = True
        environment = {
            "WORLD_SIZE": str(self._job.size),
            "DISTRT_RESTART_COUNT": str(self._restarts),
            # A set of strings then has one order, on every rank and in a job that resumes this one.
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0",
        }
        if self._job.timeout is not None:
            environment["DISTRT_TIMEOUT"] = str(self._job.timeout)
        if (trace := self._job.trace) is not None:
            trace.forget()
            environment |= trace.environment()
        order = {"program": self._job.program, "folder": os.getcwd()}
        here = environment | _environment.withheld(not self._remote_hosts)
        for rank, channel in self._channels.items():
            lent = [0] * (rank == 0) + self._output.terminals() if not self._remote_hosts else []
            is_here = self._host_of[rank] == socket.gethostname()
            channel.send("start", lent=lent, environment=here if is_here else environment, **order)
            if lent:
                channel.send_descriptors(lent)
            if trace is not None:
                trace.begin(rank, self._host_of[rank], channel)

    def _stop_ranks(self) -> None:
        if not self._signals:
            self._wait(lambda: self._all_ended() or bool(self._signals), _SETTLE_SECONDS)
        if self._all_ended() and not self._signals:
            return
        self._stopped_at = time.monotonic()
        self._stop_signal = self._signals[0] if self._signals else None
        number = signal.SIGINT if self._stop_signal == signal.SIGINT else signal.SIGTERM
        self._signal_ranks(number, but=self._ending_alone)
        self._wait(
            lambda: self._all_ended() or self._signals.count(signal.SIGINT) > 1, self._job.grace
        )
        self._killed = [rank for rank in sorted(self._channels) if rank not in self._ended]
        self._signal_ranks(signal.SIGKILL, but=set())
        self._wait(self._all_ended, _KILL_SECONDS)

    def _fetch_trace(self, trace: Trace) -> None:
        """Wait for as long as the records keep coming, or until another signal does."""
        asked = {rank for rank, end in self._ended.items() if "code" in end}
        for rank in asked:
            end = self._ended[rank]
            waiting = f", while {end['waiting']}" if end["waiting"] else ""
            ending = _ending(end["code"]) + waiting if end["code"] else ""
            trace.fetch(rank, ending, self._channels[rank])
        signals, fetched = len(self._signals), -1

        def done() -> bool:
            return asked <= trace.fetched.keys() or len(self._signals) > signals

        while not done() and trace.bytes_fetched > fetched:
            fetched = trace.bytes_fetched
            self._wait(done, _TRACE_SECONDS)

    def _signal_ranks(self, number: int, but: set[int]) -> None:
        for rank, channel in self._channels.items():
            if rank not in self._ended and rank not in but:
                channel.send("signal", number=number)

    def _serve(self, channel: _wire.Channel) -> None:
        hello = channel.receive()
        if hello is not None:
            rank, trace = hello["rank"], self._job.trace

            def write(stream: int, data: bytes) -> None:
                try:
                    if trace is not None and stream == _wire.TRACE:
                        trace.on_data(rank, data)
                    else:
                        self._output.write(rank, stream, data)
                except OSError as error:
                    self._events.put((rank, {"kind": "unwritable", "error": error}))

            self._events.put((rank, {**hello, "channel": channel}))
            while (message := channel.receive(write)) is not None:
                if trace is not None and message["kind"] == "clock":
                    trace.on_clock(rank, message, channel)  # here, since a queue would add delay
                else:
                    self._events.put((rank, message))
            self._events.put((rank, {"kind": "gone"}))
        channel.close()

    def _all_connected(self) -> bool:
        return len(self._channels) == self._job.size

    def _all_ended(self) -> bool:
        return len(self._ended) == self._job.size

    def _must_stop(self) -> bool:
        mpiexec_failed = self._lost_at is not None or self._mpiexec_code is not None
        return bool(self._failures or self._signals or mpiexec_failed)

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            try:
                # Short, because a signal that lands on another thread does not wake this one.
                rank, message = self._events.get(timeout=min(left, 0.25))
            except queue.Empty:
                continue
            if rank is None:
                self._on_own_event(message)
            else:
                self._on_message(rank, message)
                self._check_for_early_exits()

    def _on_own_event(self, message: _wire.Message) -> None:
        if message["kind"] == "mpiexec":
            self._mpiexec_code = message["code"]
        elif message["number"] in _STOP_SIGNALS:
            self._signals.append(message["number"])
        elif self.started:
            self._signal_ranks(message["number"], but=set())

    def _on_message(self, rank: int, message: _wire.Message) -> None:
        when = time.monotonic() - message.get("age", 0.0)
        if self._job.trace is not None and message["kind"] in ("traced", "gone"):
            self._job.trace.fetched.setdefault(rank, message["kind"] == "traced")
        match message["kind"]:
            case "hello":
                self._channels[rank] = message["channel"]
                self._host_of[rank] = message["host"]
            case "loaded_mpi":
                self._loaded_mpi.add(rank)
            case "signalled" if not self._signals and self._stopped_at is None:
                self._signals.append(message["number"])
            case "failed":
                if message["ends_alone"]:
                    self._ending_alone.add(rank)
                verb = "failed" if message["text"] else "exited"
                summary = f"{verb} with status {message['status']}"
                if message["place"]:
                    summary += f" at {message['place']}"
                self._fail(when, message["status"], rank, summary, message["text"])
            case "ended":
                self._ended[rank] = {**message, "time": when}
                if code := message["code"]:
                    self._fail(when, code if code > 0 else 128 - code, rank, _ending(code))
            case "gone" if rank not in self._ended:
                self._ended[rank] = {"lost": True}
                self._lost_at = self._lost_at or when
            case "unwritable":
                error = message["error"]
                if not isinstance(error, BrokenPipeError):
                    self._fail(when, 1, rank, f"cannot write its output: {error.strerror}")
                elif signal.SIGPIPE not in self._signals:
                    self._signals.append(signal.SIGPIPE)

    def _check_for_early_exits(self) -> None:
        """A rank that ends with status 0 outside MPI's start or end leaves the others waiting."""
        if self._failures or all(rank in self._ended for rank in self._loaded_mpi):
            return
        for rank, end in self._ended.items():
            if end.get("code") != 0:
                continue
            if rank not in self._loaded_mpi:
                summary = "ended without importing distrt, while other ranks wait for it to"
                self._fail(end["time"], 1, rank, summary)
            elif not end["finished"]:
                summary = "left through os._exit or exec while other ranks were running"
                self._fail(end["time"], 1, rank, summary)

    def _fail(self, when: float, status: int, rank: int, summary: str, text: str = "") -> None:
        if all(failure.rank != rank for failure in self._failures):
            where = f" on {self._host_of[rank]}" if self._remote_hosts else ""
            summary = f"rank {rank}{where} {summary}"
            self._failures.append(_Failure(when, status, rank, summary, text.rstrip("\n")))

    def _cause(self, transcript: str) -> _Failure | None:
        """What ended the job, or None if it succeeded."""
        failures = list(self._failures)
        code = self._mpiexec_code
        status = 128 - code if code and code < 0 else code or 1
        if not self.started and not self._signals:
            missing = [rank for rank in range(self._job.size) if rank not in self._channels]
            summary = f"{self._job.mpiexec.path} did not start {_rank_list(missing or [0])}"
            if code is None and self._lost_at is None:
                summary += f" within {_START_SECONDS:g} s"
            return _Failure(0.0, status, None, summary, transcript)
        if self._lost_at is not None:
            lost = [rank for rank, end in sorted(self._ended.items()) if "lost" in end]
            summary = f"MPI aborted the job, or a host went away: lost {_rank_list(lost)}"
            failures.append(_Failure(self._lost_at, status, None, summary, transcript))
        failures.sort(key=lambda failure: failure.time)
        stopped_at = self._stopped_at or 0.0
        number = self._stop_signal if self.started else self._signals[0]
        if number is not None and not (failures and failures[0].time < stopped_at):
            # Of what the signal caused, the first traceback shows where the job was.
            told = next((f for f in failures if f.text and f.rank is not None), None)
            summary = f"stopped by {_signal_name(number)}"
            if told is None:
                return _Failure(stopped_at, 128 + number, None, summary)
            summary += f"; then {told.summary}"
            return _Failure(stopped_at, 128 + number, told.rank, summary, told.text)
        if not failures and self._stopped_at is not None:
            return _Failure(0.0, status, None, "mpiexec ended before the ranks did", transcript)
        return failures[0] if failures else None

    def _report(self, transcript: str) -> int:
        cause = self._cause(transcript)
        if cause is None:
            return 0
        if self._stop_signal == signal.SIGPIPE:  # as in `distrt run ... | head`
            return cause.status
        lines = []
        if self._killed:
            lines.append(
                f"distrt: killed {_rank_list(self._killed)}, still running when the grace period "
                f"(--grace {self._job.grace:g}) ended."
            )
        if not cause.text:
            waiting = [item for item in sorted(self._ended.items()) if item[1].get("waiting")]
            lines += [f"distrt: rank {rank} was {end['waiting']}" for rank, end in waiting[:8]]
        if not cause.text.startswith("distrt: "):
            lines.append(f"distrt: {cause.summary}" + (f":\n{cause.text}" if cause.text else "."))
        elif self._remote_hosts or self._stop_signal is not None:
            lines.append(f"distrt: {cause.summary}.\n{cause.text}")
        else:  # the rank's own report names the ranks
            lines.append(cause.text)
        self._output.say("\n".join(lines))
        if cause.rank is not None:
            self._output.log(cause.rank, f"{lines[-1]}\n".encode(errors="backslashreplace"))
        return cause.status
