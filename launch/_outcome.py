"""Collects what became of each rank in one start of a job, and says why the job ended."""

import signal
import time
from dataclasses import dataclass

from . import _wire
from ._output import Output


@dataclass(frozen=True)
class _Failure:
    time: float
    status: int
    rank: int | None
    summary: str
    text: str = ""


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def rank_list(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"ranks {listed}" if ranks[1:] else f"rank {listed}"


def report_stop(output: Output, number: int) -> int:
    """Say that a signal stopped the job while no rank was running, and return the job's status."""
    output.say(f"distrt: stopped by {signal_name(number)}.")
    return 128 + number


class Outcome:
    def __init__(self, several_hosts: bool) -> None:
        self._several_hosts = several_hosts
        self.host_of: dict[int, str] = {}
        #: The last message about each rank. It has no "code" if the rank's supervisor was lost.
        self.ended: dict[int, _wire.Message] = {}
        #: The ranks that have failed, and will end without a signal.
        self.ending_alone: set[int] = set()
        self.silent_hosts: list[str] = []
        self.mpiexec_code: int | None = None
        #: When the launcher asked the ranks to stop, and the signal that made it, if one did.
        self.stopped_at: float | None = None
        self.stop_signal: int | None = None
        #: The ranks that outlasted the grace period.
        self.killed: list[int] = []
        self._loaded_mpi: set[int] = set()
        self._failures: list[_Failure] = []
        self._lost_at: float | None = None

    @property
    def lost(self) -> list[int]:
        return [rank for rank, end in sorted(self.ended.items()) if "code" not in end]

    def has_failed(self) -> bool:
        return bool(self._failures) or self._lost_at is not None or self.mpiexec_code is not None

    def record(self, rank: int, message: _wire.Message) -> None:
        when = time.monotonic() - message.get("age", 0.0)
        match message["kind"]:
            case "hello":
                self.host_of[rank] = message["host"]
            case "loaded_mpi":
                self._loaded_mpi.add(rank)
            case "failed":
                if message["ends_alone"]:
                    self.ending_alone.add(rank)
                verb = "failed" if message["text"] else "exited"
                summary = f"{verb} with status {message['status']}"
                if message["place"]:
                    summary += f" at {message['place']}"
                self._fail(when, message["status"], rank, summary, message["text"])
            case "ended":
                self.ended[rank] = {**message, "time": when}
                if code := message["code"]:
                    self._fail(when, code if code > 0 else 128 - code, rank, ending(code))
            case "gone" if rank not in self.ended:
                self.ended[rank] = {}
                self._lost_at = self._lost_at or when
            case "unwritable":
                self._fail(when, 1, rank, f"cannot write its output: {message['error'].strerror}")
        self._check_for_early_exits()

    def _check_for_early_exits(self) -> None:
        """A rank that ends with status 0 outside MPI's start or end leaves the others waiting."""
        if self._failures or all(rank in self.ended for rank in self._loaded_mpi):
            return
        for rank, end in self.ended.items():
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
            where = f" on {self.host_of[rank]}" if self._several_hosts else ""
            summary = f"rank {rank}{where} {summary}"
            self._failures.append(_Failure(when, status, rank, summary, text.rstrip("\n")))

    def report_no_start(self, output: Output, summary: str, transcript: str) -> int:
        """Say that the ranks did not start, and return the job's status."""
        output.say(f"distrt: {summary}" + (f":\n{transcript}" if transcript else "."))
        return self._mpiexec_status()

    def _mpiexec_status(self) -> int:
        code = self.mpiexec_code
        return 128 - code if code and code < 0 else code or 1

    def _cause(self, transcript: str) -> _Failure | None:
        """What ended the job, or None if it succeeded."""
        failures = list(self._failures)
        status = self._mpiexec_status()
        if self._lost_at is not None:
            reason, text = "MPI aborted the job, or a host went away", transcript
            if self.silent_hosts:  # mpiexec knows nothing about it
                reason, text = f"{', '.join(self.silent_hosts)} went silent", ""
            summary = f"{reason}: lost {rank_list(self.lost)}"
            failures.append(_Failure(self._lost_at, status, None, summary, text))
        failures.sort(key=lambda failure: failure.time)
        stopped_at = self.stopped_at or 0.0
        number = self.stop_signal
        if number is not None and not (failures and failures[0].time < stopped_at):
            # Of what the signal caused, the first traceback shows where the job was.
            told = next((f for f in failures if f.text and f.rank is not None), None)
            summary = f"stopped by {signal_name(number)}"
            if told is None:
                return _Failure(stopped_at, 128 + number, None, summary)
            summary += f"; then {told.summary}"
            return _Failure(stopped_at, 128 + number, told.rank, summary, told.text)
        if not failures and self.stopped_at is not None:
            return _Failure(0.0, status, None, "mpiexec ended before the ranks did", transcript)
        return failures[0] if failures else None

    def report(self, output: Output, grace: float, transcript: str) -> int:
        """Say why the job ended, unless it succeeded. Returns its status."""
        cause = self._cause(transcript)
        if cause is None:
            return 0
        if self.stop_signal == signal.SIGPIPE:  # as in `distrt run ... | head`
            return cause.status
        lines = []
        if killed := [rank for rank in self.killed if rank not in self.lost]:
            lines.append(
                f"distrt: killed {rank_list(killed)}, still running when the grace period "
                f"(--grace {grace:g}) ended."
            )
        if not cause.text:
            waiting = [item for item in sorted(self.ended.items()) if item[1].get("waiting")]
            lines += [f"distrt: rank {rank} was {end['waiting']}" for rank, end in waiting[:8]]
        if not cause.text.startswith("distrt: "):
            lines.append(f"distrt: {cause.summary}" + (f":\n{cause.text}" if cause.text else "."))
        elif self._several_hosts or self.stop_signal is not None:
            lines.append(f"distrt: {cause.summary}.\n{cause.text}")
        else:  # the rank's own report names the ranks
            lines.append(cause.text)
        output.say("\n".join(lines))
        if cause.rank is not None:
            output.log(cause.rank, f"{lines[-1]}\n".encode(errors="backslashreplace"))
        return cause.status
