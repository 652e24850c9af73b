"""Finds out which tuned CUDA paths work on this GPU, for `distrt doctor`.

Each path is compared with its formula in a process of its own, in which the other paths are off. So
a crash or a hang stops no other check, and one path's fault is not blamed on another.
"""

import contextlib
import enum
import graphlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import _mpi, _processes
from ._errors import LaunchError
from ._single_process import outside_any_job

#: The arguments to Python that run the comparisons.
PROGRAM = ("-m", "distrt._selfcheck")
#: A process that has started no new comparison for this long is taken to hang.
_PATIENCE_SECONDS = 90.0
_SECONDS_TO_END = 5
#: Compiling takes most of the time, but each process also takes about 1 GB of the GPU's memory.
_MOST_PROCESSES = 6


class TunedPath(NamedTuple):
    #: As in DISTRT_CUDA_OFF. The comparisons of "all" train models with every path on.
    name: str
    #: The other paths that are on while it is checked.
    needs: Sequence[str]
    ranks: int
    #: False if the user has turned it off.
    is_on: bool


class Verdict(enum.Enum):
    PASSED = enum.auto()
    SKIPPED = enum.auto()
    #: It passed, but perhaps on a slower path, or not at the first try.
    DOUBTFUL = enum.auto()
    FAILED = enum.auto()


class Finding(NamedTuple):
    path: str
    verdict: Verdict
    text: str
    #: For a failure, the name in DISTRT_CUDA_OFF that avoids it, if one does.
    switch: str | None = None


class _Trial(NamedTuple):
    path: TunedPath
    #: The one comparison to run, if not all of them.
    only: str | None = None
    #: A path to turn off, besides the faulty ones.
    without: str | None = None


@dataclass
class _Outcome:
    #: The comparisons that were started. A failure is about the last.
    started: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Why the path cannot be used here, if it cannot.
    unused: str | None = None
    failure: str | None = None
    #: Whether other processes may have caused the failure, by taking the GPU or its memory.
    may_be_contention: bool = False


class _Process:
    """The comparisons of one path, as they run."""

    def __init__(self, command: Sequence[str], ranks: int, off: Collection[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._events, self._log = Path(self._folder.name, "events"), Path(self._folder.name, "log")
        self._events.touch()
        launcher = ["-m", "distrt_launch", "run", "-n", str(ranks)] if ranks > 1 else []
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with self._log.open("wb") as log, outside_any_job():
            self._process = subprocess.Popen(
                [sys.executable, "-P", *launcher, *command, "--events", self._events],
                env=os.environ | threads | {"DISTRT_CUDA_OFF": ",".join(off)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_processes.ends_with_parent(signal.SIGKILL),
            )
        self._reported_bytes, self._deadline = 0, time.monotonic() + _PATIENCE_SECONDS

    def poll(self) -> _Outcome | None:
        """None while it is running and making progress."""
        status = self._process.poll()
        if (size := self._events.stat().st_size) != self._reported_bytes:
            self._reported_bytes, self._deadline = size, time.monotonic() + _PATIENCE_SECONDS
        if status is None and time.monotonic() < self._deadline:
            return None
        outcome = self._outcome(status)
        self.end()
        return outcome

    def _outcome(self, status: int | None) -> _Outcome:
        events: dict[str, list[str]] = {}
        # Two ranks report everything twice.
        for line in dict.fromkeys(self._events.read_text().splitlines()):
            kind, text = json.loads(line)
            events.setdefault(kind, []).append(text)
        outcome = _Outcome(events.get("started", []), events.get("note", []))
        outcome.unused = events.get("unused", [None])[0]
        if "mismatch" in events:
            outcome.failure = events["mismatch"][0]
        elif "error" in events:
            outcome.failure, outcome.may_be_contention = events["error"][0], True
        elif status is None:
            outcome.failure = f"the process hung, and was ended after {_PATIENCE_SECONDS:.0f} s"
        elif status or "passed" not in events:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
            outcome.failure = "\n".join([f"the process crashed ({cause})", *last_lines])
            outcome.may_be_contention = True
        return outcome

    def end(self) -> None:
        """SIGTERM makes the launcher end its ranks. Nothing ends a process stuck in the driver."""
        for send in (self._process.terminate, self._process.kill):
            send()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
        self._folder.cleanup()


def list_paths(program: Sequence[str] = PROGRAM) -> list[TunedPath]:
    try:
        with outside_any_job():
            done = subprocess.run(
                [sys.executable, "-P", *program],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PATIENCE_SECONDS,
            )
    except subprocess.TimeoutExpired:
        raise LaunchError(f"distrt did not start within {_PATIENCE_SECONDS:.0f} s") from None
    if done.returncode:
        raise LaunchError(done.stderr.strip().rpartition("\n")[2] or "distrt did not start")
    return [TunedPath(**each) for each in json.loads(done.stdout.splitlines()[-1])]


class Checker:
    """Checks paths side by side, and then looks into each failure with the GPU to itself."""

    def __init__(self, paths: Sequence[TunedPath], program: Sequence[str] = PROGRAM) -> None:
        self._program = program
        #: Each name comes after those of the paths that it needs.
        self._order = list(
            graphlib.TopologicalSorter({path.name: path.needs for path in paths}).static_order()
        )
        self._turned_off = {path.name for path in paths if not path.is_on}
        self._faulty: set[str] = set()

    def findings(self, chosen: Sequence[TunedPath]) -> Iterator[Finding]:
        """One for each of `chosen`, as soon as it is known."""
        for path in chosen:
            if not path.is_on:
                yield Finding(path.name, Verdict.SKIPPED, "turned off, so not checked")
        # Those with the most needs compile the most, and so start first.
        trials = [_Trial(p) for p in sorted(chosen, key=lambda p: -len(p.needs)) if p.is_on]
        failures = []
        for (path, _, _), outcome in self._in_parallel(trials):
            if outcome.failure is None:
                yield _success(path, outcome)
            else:
                failures.append((path, outcome))
        for path, outcome in sorted(failures, key=lambda each: self._order.index(each[0].name)):
            yield self._explained(path, outcome)

    def _explained(self, path: TunedPath, outcome: _Outcome) -> Finding:
        first_failure, faulty_needs = _failure(outcome), self._faulty.intersection(path.needs)
        if outcome.may_be_contention or faulty_needs:
            outcome = self._alone(_Trial(path))
        if outcome.failure is None and faulty_needs:
            return _success(path, outcome, off=sorted(faulty_needs))
        if outcome.failure is None:
            text = f"passed when it had the GPU to itself, but at the first try {first_failure}"
            return Finding(path.name, Verdict.DOUBTFUL, text)
        switch = self._find_switch(path, outcome.started[-1] if outcome.started else None)
        if switch is not None:
            self._faulty.add(switch)
        return Finding(path.name, Verdict.FAILED, _failure(outcome), switch)

    def _find_switch(self, path: TunedPath, comparison: str | None) -> str | None:
        """Find the narrowest path that makes the comparison pass when it is turned off."""
        is_cured = self._alone(_Trial(path, comparison, path.name)).failure is None
        if path.name == "all":
            return (self._find_switch_among_needs(path, comparison) or "all") if is_cured else None
        return path.name if is_cured else self._find_switch_among_needs(path, comparison)

    def _find_switch_among_needs(self, path: TunedPath, comparison: str | None) -> str | None:
        suspects = set(path.needs) - self._turned_off - self._faulty
        trials = [_Trial(path, comparison, name) for name in self._order if name in suspects]
        cures = [t.without for t, outcome in self._in_parallel(trials) if outcome.failure is None]
        # Turning a path off also turns off much of those that need it, so those are preferred.
        return next((name for name in reversed(self._order) if name in cures), None)

    def _start(self, trial: _Trial) -> _Process:
        path, only, without = trial
        on = {path.name, *path.needs} - self._turned_off - self._faulty - {without}
        off = ["all"] if without == "all" else [n for n in self._order if n not in {*on, "all"}]
        command = [*self._program, path.name, *(["--only", only] if only else [])]
        return _Process(command, path.ranks, off)

    def _alone(self, trial: _Trial) -> _Outcome:
        ((_, outcome),) = self._in_parallel([trial])
        return outcome

    def _in_parallel(self, trials: Sequence[_Trial]) -> Iterator[tuple[_Trial, _Outcome]]:
        room = min(_MOST_PROCESSES, _mpi.usable_cores())
        waiting = list(trials)
        running: dict[_Process, _Trial] = {}
        try:
            while waiting or running:
                if waiting and sum(trial.path.ranks for trial in running.values()) < room:
                    trial = waiting.pop(0)
                    running[self._start(trial)] = trial
                    continue
                time.sleep(0.05)
                for process in list(running):
                    if (outcome := process.poll()) is not None:
                        yield running.pop(process), outcome
        finally:
            for process in running:
                process.end()


def _success(path: TunedPath, outcome: _Outcome, off: Sequence[str] = ()) -> Finding:
    if outcome.unused is not None:
        return Finding(path.name, Verdict.SKIPPED, "\n".join([outcome.unused, *outcome.notes]))
    count = len(outcome.started)
    text = f"agrees with the CPU in {count} comparison{'s' * (count != 1)}"
    if off:
        text += f", with {' and '.join(off)} off"
    if outcome.notes:
        lines = [f"{text}, but some may have taken a slower path:", *outcome.notes[:3]]
        return Finding(path.name, Verdict.DOUBTFUL, "\n".join(lines))
    return Finding(path.name, Verdict.PASSED, text)


def _failure(outcome: _Outcome) -> str:
    return f"{outcome.started[-1] if outcome.started else 'while starting'}: {outcome.failure}"
