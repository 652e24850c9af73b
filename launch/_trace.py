"""`distrt run --trace`: fetches each rank's trace, and has them merged into one timeline.

A rank writes its trace to a file on its own host as it runs, so the trace survives a crash. Its
supervisor sends the file when the job is over. A subprocess that imports distrt does the merging.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from . import _wire
from ._errors import LaunchError
from ._output import Output
from ._single_process import outside_any_job

_LIMIT_VARIABLE = "DISTRT_TRACE_LIMIT"
#: The default limit on the number of spans in the whole timeline.
_DEFAULT_LIMIT = 500_000
_ROUND_TRIPS = 8


class _Reading(NamedTuple):
    """One reading of a host's clock. `offset` is wrong by at most half of `round_trip`."""

    round_trip: float
    theirs: float
    #: Added to their time, it gives the launcher's.
    offset: float


class Trace:
    def __init__(self, path: Path, ranks: int) -> None:
        self._name = path
        self._path = _checked(path)
        self._ranks = ranks
        self._limit = _limit()
        self._spool: tempfile.TemporaryDirectory[str] | None = None
        self._merger: subprocess.Popen[bytes] | None = None
        self._given_up = False
        self.forget()

    def forget(self) -> None:
        """Drop what was fetched, and be ready for a new start of the job."""
        if self._spool is not None:
            self._spool.cleanup()
        self._spool = None
        #: By host, and by whether they were taken after the job.
        self._readings: dict[tuple[str, bool], list[_Reading]] = defaultdict(list)
        self._hosts: dict[int, str] = {}
        self._endings: dict[int, str] = {}
        self._error: OSError | None = None
        #: The ranks that have nothing more to send, and whether they sent all they had.
        self.fetched: dict[int, bool] = {}
        self.bytes_fetched = 0

    def environment(self) -> dict[str, str]:
        """The variable that turns tracing on in a rank, and limits its number of spans."""
        return {"DISTRT_TRACE_SPANS": str(max(self._limit // self._ranks, 1))}

    def begin(self, rank: int, host: str, channel: _wire.Channel) -> None:
        self._hosts[rank] = host
        _ask_time(channel, _ROUND_TRIPS, is_over=False)

    def fetch(self, rank: int, ending: str, channel: _wire.Channel) -> None:
        """Request the trace of a rank that has ended. Clocks drift, so read its clock first."""
        try:
            self._spool = self._spool or tempfile.TemporaryDirectory(
                prefix="distrt-trace-", ignore_cleanup_errors=True
            )
        except OSError as error:
            self._error = error
        self._endings[rank] = ending
        _ask_time(channel, _ROUND_TRIPS, is_over=True)

    def on_clock(self, rank: int, answer: _wire.Message, channel: _wire.Channel) -> None:
        now, asked, theirs = time.perf_counter(), answer["asked"], answer["time"]
        reading = _Reading(now - asked, theirs, (asked + now) / 2 - theirs)
        self._readings[self._hosts[rank], answer["is_over"]].append(reading)
        if answer["left"]:
            _ask_time(channel, answer["left"], answer["is_over"])
        elif answer["is_over"]:
            channel.send("send_trace")

    def on_data(self, rank: int, data: bytes) -> None:
        self.bytes_fetched += len(data)
        try:
            if self._spool is not None:
                with open(os.path.join(self._spool.name, f"{rank}.jsonl"), "ab") as file:
                    file.write(data)
        except OSError as error:
            self._error = error

    def give_up(self) -> None:
        """Abandon the merge. It is safe to call from a signal handler."""
        self._given_up = True
        if self._merger is not None:
            self._merger.kill()

    def write(self, output: Output) -> None:
        """Print the report and write the timeline, or say why not."""
        draft = _draft_of(self._path)
        try:
            notes = self._merge(draft, output)
            draft.replace(self._path)
            output.say(f"{notes}distrt: wrote the timeline to {self._name}.")
        except (OSError, LaunchError) as error:
            reason = getattr(error, "strerror", None) or error
            output.say(f"distrt: the timeline was not written to {self._name}: {reason}.")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _merge(self, draft: Path, output: Output) -> str:
        if self._error is not None:
            raise self._error
        if self._spool is None or not self.bytes_fetched:
            raise LaunchError("no rank left a record, which begins when it imports distrt")
        ranks = [
            {
                "host": host,
                "clock": self._clock(host),
                "ending": self._endings.get(rank, ""),
                "is_whole": self.fetched.get(rank, False),
            }
            for rank, host in sorted(self._hosts.items())
        ]
        Path(self._spool.name, "ranks.json").write_text(json.dumps(ranks))
        with outside_any_job():
            environment = dict(os.environ)
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "distrt.debug._timeline", self._spool.name, draft],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as self._merger:
            if self._given_up:
                self._merger.kill()
            report, notes = self._merger.communicate()
        output.show(report)
        text = notes.decode(errors="replace")
        if self._merger.returncode != 0:
            failure = text.strip().rstrip(".") or f"status {self._merger.returncode}"
            raise LaunchError("interrupted" if self._given_up else failure)
        return text

    def _clock(self, host: str) -> list[tuple[float, float]]:
        """The host's time and offset, before the job and after it."""
        rounds = [self._readings[host, is_over] for is_over in (False, True)]
        best = [min(readings) for readings in rounds if readings]
        if all(abs(reading.offset) <= reading.round_trip / 2 for reading in best):
            return []  # It is the launcher's clock, or as good as that.
        return [(reading.theirs, reading.offset) for reading in best]


def _ask_time(channel: _wire.Channel, times: int, is_over: bool) -> None:
    channel.send("clock", asked=time.perf_counter(), left=times - 1, is_over=is_over)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".distrt-trace-{secrets.token_hex(4)}")


def _checked(name: Path) -> Path:
    """Resolve `name`, and raise unless a timeline can be written there."""
    if name.suffix == ".py":
        raise LaunchError(
            f"--trace takes the file to write, such as trace.json, and {name} looks like a script."
        )
    path = Path(os.path.realpath(name))
    try:
        if path.exists() and not path.is_file():
            raise LaunchError(f"cannot write a trace to {name}: it is not a regular file.")
        draft = _draft_of(path)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise LaunchError(
            f"cannot write a trace to {name}: {error.strerror}. "
            "Give --trace a file in a folder that exists and is writable."
        ) from None
    return path


def _limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not text.isdecimal() or int(text) == 0:
        raise LaunchError(f"{_LIMIT_VARIABLE} must be a whole number of at least 1, not {text!r}.")
    return int(text)
