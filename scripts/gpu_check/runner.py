"""Runs stages, each in its own processes and with its own time limit, and writes the report."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

WAITING, RUNNING, PASSED = "not run", "unfinished", "passed"
#: Of longer output, the report keeps the start and the end.
_MOST_CHARACTERS = 24_000
_SECONDS_TO_END = 3


@dataclass(eq=False)
class Stage:
    name: str
    command: Sequence[str]
    limit: float
    ranks: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)
    #: Whether a failure is worth tracing to one of the switches.
    trains: bool = False
    #: Whether its failure makes the report red.
    counts: bool = True
    verdict: str = WAITING
    seconds: float = 0.0
    output: str = ""


class Report:
    """A Markdown file that is rewritten as results arrive, so an interrupted run leaves one."""

    def __init__(self, path: Path, stages: list[Stage]) -> None:
        self.path, self.stages = path, stages
        self.title = "unfinished"
        self.notes: list[str] = []

    def write(self) -> None:
        lines = [f"# GPU check: {self.title}", "", *(f"- {note}" for note in self.notes), ""]
        lines += ["| Stage | Verdict | Seconds |", "|---|---|---|"]
        lines += [f"| {s.name} | {s.verdict} | {s.seconds:.0f} |" for s in self.stages]
        for stage in self.stages:
            if stage.output:
                lines += ["", f"## {stage.name}: {stage.verdict}", "````", stage.output, "````"]
        self.path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


class _Run:
    def __init__(self, stage: Stage, environment: Mapping[str, str], folder: Path) -> None:
        self.stage, self.start = stage, time.monotonic()
        self._told_to_end: float | None = None
        # A file, since a process that is left behind would hold a pipe open.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            stage.command,
            cwd=folder,
            env={**environment, **stage.variables},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        stage.verdict = RUNNING

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def is_over(self, deadline: float) -> bool:
        """Updates the stage, and ends it if it is late. The launcher ends its ranks on SIGTERM."""
        stage, now, status = self.stage, time.monotonic(), self._process.poll()
        stage.seconds = now - self.start
        if status is None and self._told_to_end is None:
            if stage.seconds > stage.limit or now > deadline:
                self._told_to_end = now
                self._signal(signal.SIGTERM)
            return False
        if status is None and now < (self._told_to_end or now) + _SECONDS_TO_END:
            return False
        self._signal(signal.SIGKILL)
        self.read_output()
        self._log.close()
        if self._told_to_end is not None:
            stage.verdict = "FAILED: out of time"
        else:
            stage.verdict = f"FAILED: status {status}" if status else PASSED
        return True

    def read_output(self) -> None:
        descriptor = self._log.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        self.stage.output = _shortened(data.decode(errors="replace").strip())


@dataclass
class Runner:
    report: Report
    environment: Mapping[str, str]
    folder: Path

    def run(self, stages: Sequence[Stage], deadline: float, cores: int = 1) -> None:
        """Starts them in order, with a core for each rank, and none after `deadline`."""
        waiting, running, written = list(stages), [], 0.0
        try:
            while running or (waiting and time.monotonic() < deadline):
                taken = sum(run.stage.ranks for run in running)
                has_room = waiting and (not running or taken + waiting[0].ranks <= cores)
                if has_room and time.monotonic() < deadline:
                    running.append(_Run(waiting.pop(0), self.environment, self.folder))
                    continue
                time.sleep(0.05)
                for run in [run for run in running if run.is_over(deadline)]:
                    running.remove(run)
                    stage = run.stage
                    print(f"{stage.name:<52} {stage.seconds:4.0f} s  {stage.verdict}", flush=True)
                if time.monotonic() > written + 1:
                    for run in running:
                        run.read_output()
                    self.report.write()
                    written = time.monotonic()
        finally:
            while running := [run for run in running if not run.is_over(deadline=0)]:
                time.sleep(0.05)
            self.report.write()
