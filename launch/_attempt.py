"""One start of a job: starts the ranks through mpiexec, watches them, and stops them."""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import _environment, _hosts, _processes, _signals, _wire
from ._mpi import Mpiexec
from ._outcome import Outcome, ending, rank_list, report_stop
from ._output import Output
from ._trace import Trace

_START_SECONDS = 120.0
# Ranks often fail together. This lets the slower ones print their messages.
_SETTLE_SECONDS = 0.5
_KILL_SECONDS = 5.0
# Longest wait for more trace data before the launcher gives up on it.
_TRACE_SECONDS = 10.0

# The sending rank, or None when mpiexec has ended, and the message.
_Events = queue.SimpleQueue[tuple[int | None, _wire.Message]]


@dataclass(frozen=True)
class Job:
    """What the command line asks for."""

    program: list[str]  # a script or "-m" and a module, then their arguments
    slots: dict[str, int]  # of every listed host, spare ones too
    ranks: int
    min_ranks: int
    mpiexec: Mpiexec
    timeout: float | None = None
    grace: float = 10.0
    max_restarts: int = 0
    log_dir: Path | None = None
    tag_output: bool = False
    trace: Trace | None = None


class Attempt:
    """Threads only queue events; the main thread acts on them."""

    def __init__(
        self,
        job: Job,
        hosts: dict[str, int],
        output: Output,
        restarts: int,
        signals: _signals.Received,
    ) -> None:
        self.started = False
        self._job = job
        self._hosts = hosts
        self._size = sum(hosts.values())
        self._output = output
        self._restarts = restarts
        self._stops, self._to_relay = signals.stops, signals.to_relay
        self._remote_hosts = [host for host in hosts if not _hosts.is_this_host(host)]
        self._outcome = Outcome(several_hosts=bool(self._remote_hosts))
        self._events: _Events = queue.SimpleQueue()
        self._channels: dict[int, _wire.Channel] = {}
        self._gone: set[int] = set()
        self._guard: subprocess.Popen[bytes] | None = None

    @property
    def ran_in_full(self) -> bool:
        """Whether the job had all its ranks, and heard from each to its end."""
        return self.started and self._size == self._job.ranks and not self._outcome.lost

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
                self._release_supervisors()
            finally:
                listener.close()
                for channel in self._channels.values():
                    channel.hang_up()
                _processes.end_descendants(spared)
            transcript.seek(0)
            return self._report(transcript.read().decode(errors="replace").strip())

    def _start_mpiexec(self, connection_info: str, transcript: int) -> None:
        environment = _environment.for_mpiexec(not self._remote_hosts)
        environment[_wire.VARIABLE] = connection_info
        command = self._job.mpiexec.command(self._hosts, not self._remote_hosts, environment)
        # In a session of its own, so that Ctrl-C reaches the ranks only through the launcher.
        mpiexec = subprocess.Popen(
            [*command, sys.executable, "-P", "-m", f"{__package__}._supervisor"],
            stdin=None if self._remote_hosts else subprocess.DEVNULL,
            stdout=transcript,
            stderr=transcript,
            env=environment,
            start_new_session=True,
        )
        # mpiexec ends with the supervisors, unless it waits for a host that does not answer.
        self._guard = _processes.interrupt_after_this_process(mpiexec.pid, seconds=2)
        threading.Thread(
            target=lambda: self._events.put((None, {"code": mpiexec.wait()})),
            daemon=True,
        ).start()

    def _start_ranks(self) -> None:
        self.started = True
        environment = {
            "WORLD_SIZE": str(self._size),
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
            is_here = self._outcome.host_of[rank] == socket.gethostname()
            channel.send("start", lent=lent, environment=here if is_here else environment, **order)
            if lent:
                channel.send_descriptors(lent)
            if trace is not None:
                trace.begin(rank, self._outcome.host_of[rank], channel)

    def _stop_ranks(self) -> None:
        if not self._stops:
            self._wait(lambda: self._all_ended() or bool(self._stops), _SETTLE_SECONDS)
        if self._all_ended() and not self._stops:
            return
        self._outcome.stopped_at = time.monotonic()
        self._outcome.stop_signal = self._stops[0] if self._stops else None
        number = signal.SIGINT if self._outcome.stop_signal == signal.SIGINT else signal.SIGTERM
        self._signal_ranks(number, but=self._outcome.ending_alone)
        self._wait(
            lambda: self._all_ended() or self._stops.count(signal.SIGINT) > 1, self._job.grace
        )
        self._outcome.killed = [
            rank for rank in sorted(self._channels) if rank not in self._outcome.ended
        ]
        self._signal_ranks(signal.SIGKILL, but=set())
        self._wait(self._all_ended, _KILL_SECONDS)
        if self._remote_hosts:
            # The signal may not have reached a host. Its ranks have ended once it counts as silent.
            self._wait(lambda: self._all_ended() or bool(self._stops), _wire.SILENCE_SECONDS)

    def _release_supervisors(self) -> None:
        """Let the supervisors clean up and leave, and then mpiexec."""
        for channel in self._channels.values():
            channel.send("release")
        self._wait(lambda: self._gone == self._channels.keys(), _KILL_SECONDS)
        # Otherwise mpiexec is waiting for hosts that have not answered.
        if not self._outcome.silent_hosts and (self.started or not self._stops):
            self._wait(lambda: self._outcome.mpiexec_code is not None, _KILL_SECONDS)

    def _fetch_trace(self, trace: Trace) -> None:
        """Wait for as long as the records keep coming, or until another signal does."""
        asked = {rank for rank, end in self._outcome.ended.items() if "code" in end}
        for rank in asked:
            end = self._outcome.ended[rank]
            waiting = f", while {end['waiting']}" if end["waiting"] else ""
            how = ending(end["code"]) + waiting if end["code"] else ""
            trace.fetch(rank, how, self._channels[rank])
        signals, fetched = len(self._stops), -1

        def done() -> bool:
            return asked <= trace.fetched.keys() or len(self._stops) > signals

        while not done() and trace.bytes_fetched > fetched:
            fetched = trace.bytes_fetched
            self._wait(done, _TRACE_SECONDS)

    def _signal_ranks(self, number: int, but: set[int]) -> None:
        for rank, channel in self._channels.items():
            if rank not in self._outcome.ended and rank not in but:
                channel.send("signal", number=number)

    def _serve(self, channel: _wire.Channel) -> None:
        hello = channel.receive()  # nothing ever comes on a supervisor's idle connection
        if hello is not None:
            channel.expect_heartbeats()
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
                elif message["kind"] != "heartbeat":
                    self._events.put((rank, message))
            self._events.put((rank, {"kind": "gone"}))
        channel.close()

    def _all_connected(self) -> bool:
        return len(self._channels) == self._size

    def _all_ended(self) -> bool:
        return len(self._outcome.ended) == self._size

    def _must_stop(self) -> bool:
        return self._outcome.has_failed() or bool(self._stops)

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            while self._to_relay:
                number = self._to_relay.pop(0)
                if self.started:
                    self._signal_ranks(number, but=set())
            try:
                # Short, because a signal does not end the wait.
                rank, message = self._events.get(timeout=min(left, 0.05))
            except queue.Empty:
                continue
            if rank is None:
                self._outcome.mpiexec_code = message["code"]
            else:
                self._on_message(rank, message)

    def _on_message(self, rank: int, message: _wire.Message) -> None:
        if self._job.trace is not None and message["kind"] in ("traced", "gone"):
            self._job.trace.fetched.setdefault(rank, message["kind"] == "traced")
        match message["kind"]:
            case "hello":
                self._channels[rank] = message["channel"]
            case "signalled" if not self._stops:
                self._stops.append(message["number"])
            case "gone":
                self._gone.add(rank)
                host = self._outcome.host_of[rank]
                if self._channels[rank].fell_silent and host not in self._outcome.silent_hosts:
                    self._outcome.silent_hosts.append(host)
                    self._output.say(f"distrt: no word from {host} for {_wire.SILENCE_SECONDS} s.")
            case "unwritable" if isinstance(message["error"], BrokenPipeError):
                if signal.SIGPIPE not in self._stops:
                    self._stops.append(signal.SIGPIPE)
                return
        self._outcome.record(rank, message)

    def _report(self, transcript: str) -> int:
        outcome = self._outcome
        if self.started:
            return outcome.report(self._output, self._job.grace, transcript)
        if self._stops:
            return report_stop(self._output, self._stops[0])
        missing = [rank for rank in range(self._size) if rank not in self._channels]
        summary = f"{self._job.mpiexec.path} did not start {rank_list(missing or [0])}"
        if not outcome.has_failed():
            summary += f" within {_START_SECONDS:g} s"
        return outcome.report_no_start(self._output, summary, transcript)
