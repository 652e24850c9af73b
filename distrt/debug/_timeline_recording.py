"""Writes one rank's record for `distrt run --trace`, which `_timeline` merges with the others'.

Each line goes to the file at once, so nothing is left to do however the rank ends. A line is a JSON
list, and times are nanoseconds by `time.perf_counter`:

    ["began", time]
    ["label", number, name, category, details]
    ["span", label, track, start, end]
    ["cut", time]                  no more spans follow
    ["row", key, group, totals]    a row of the report, rewritten in place as its totals grow
    ["full"]                       no more rows follow
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from distrt._backends import Kernel
from distrt._core.tasks import timing
from distrt._core.trace import events
from distrt._core.trace.events import Transfer
from distrt._core.trace.origins import Origin, current_origin
from distrt._layout.digest import digest
from distrt._layout.formatting import rank_list
from distrt._layout.world import world
from distrt._transport.watchdog.failure import say
from distrt.debug._report import Key, Totals, key_of
from distrt.debug._show_tensors import name_layout

#: The track of transfers that run while the rank computes. The others are named after threads.
BACKGROUND = "background transfers"
#: The limit on the report's rows, since each new shape may add one.
_MOST_ROWS = 20_000
_TOTALS_WIDTH = 160


def record_into(folder: Path, spans: int) -> None:
    """Record all transfers, and the first `spans` spans. Call it before any plan is made."""
    record = _Record(folder / f"trace-{world.rank}.jsonl", spans)
    timing.wrap = record.timed
    events.listen(record.add_transfer)
    os.register_at_fork(after_in_child=record.stop)


class _Record:
    def __init__(self, path: Path, spans: int) -> None:
        self._file: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._size = 0
        #: How many more spans to write. It is negative once the timeline has been cut.
        self._spans_left = spans
        self._labels: dict[object, int] = {}
        #: Each row's totals, and their offset in the file.
        self._rows: dict[tuple[Key, int], tuple[Totals, int]] = {}
        self._is_full = False
        # A signal handler may compute while its thread holds the lock.
        self._lock = threading.RLock()
        self._append(["began", time.perf_counter_ns()])

    def stop(self) -> None:
        if self._file is not None:
            events.stop_listening(self.add_transfer)
        self._file, self._spans_left = None, -1
        self._lock = threading.RLock()

    def timed(self, name: str, run: Kernel, category: str) -> Kernel:
        def run_timed(*arguments: Any) -> Any:
            if self._spans_left < 0:
                return run(*arguments)
            start = time.perf_counter_ns()
            try:
                return run(*arguments)
            finally:
                self._add_call(name, category, start, time.perf_counter_ns())

        return run_timed

    def _add_call(self, name: str, category: str, start: int, end: int) -> None:
        origin = current_origin()
        with self._lock:
            label = self._label(name, category, _origin_details(origin))
            self._span(label, threading.current_thread().name, start, end)

    def add_transfer(self, event: Transfer) -> None:
        with self._lock:
            self._count(event)
            if self._spans_left >= 0:
                self._add_transfer_spans(event)

    def _add_transfer_spans(self, event: Transfer) -> None:
        thread = threading.current_thread().name
        start, end = int(event.start * 1e9), int((event.start + event.duration) * 1e9)
        if event.in_background:
            track, wait = BACKGROUND, (max(end - int(event.blocked * 1e9), start), end)
        else:
            track, wait = thread, (start, min(start + int(event.waited * 1e9), end))
        self._span(self._label(event.kind, "transfer", _details(event)), track, start, end)
        if wait[0] < wait[1]:
            label = self._label("waiting", "waiting", {"for": event.kind, **_origin_details(event)})
            self._span(label, thread, *wait)

    def _count(self, event: Transfer) -> None:
        row = key_of(event), _group_key(event)
        if row not in self._rows:
            if len(self._rows) == _MOST_ROWS:
                if not self._is_full:
                    self._append(["full"])
                self._is_full = True
                return
            self._append(["row", *row, " " * (_TOTALS_WIDTH - len('""'))])
            self._rows[row] = Totals(), self._size - _TOTALS_WIDTH - len("]\n")
        totals, place = self._rows[row]
        totals = totals.plus(Totals(1, event.nbytes, event.blocked, event.waited))
        self._rows[row] = totals, place
        self._write(json.dumps(totals).ljust(_TOTALS_WIDTH), place)

    def _label(self, name: str, category: str, details: dict[str, object]) -> int:
        key = (name, category, *details.items())
        if key not in self._labels:
            self._labels[key] = len(self._labels)
            self._append(["label", self._labels[key], name, category, details])
        return self._labels[key]

    def _span(self, label: int, track: str, start: int, end: int) -> None:
        self._spans_left -= 1
        if self._spans_left >= 0:
            self._append(["span", label, track, start, end])
        elif self._spans_left == -1:
            self._append(["cut", start])

    def _append(self, line: list[object]) -> None:
        text = f"{json.dumps(line)}\n"
        place, self._size = self._size, self._size + len(text)
        self._write(text, place)

    def _write(self, text: str, place: int) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError):
            if os.pwrite(self._file, text.encode(), place) == len(text):
                return
        # A full disk is no reason to end the job.
        self.stop()
        say(f"distrt: the trace of rank {world.rank} ends here: its temporary file takes no more.")


def _group_key(event: Transfer) -> int:
    """Identifies a transfer's group: equal on its ranks, and different for two pipeline stages."""
    if event.source is None and event.target is None:
        return digest(str(sorted(event.ranks)))
    return digest(f"{event.source} {event.target}")


def _origin_details(origin: Origin | Transfer) -> dict[str, object]:
    found = {
        "source": origin.filename and f"{origin.filename}:{origin.lineno}",
        "op": origin.op,
        "module": origin.module,
        "backward": origin.in_backward,
    }
    return {name: value for name, value in found.items() if value}


def _details(event: Transfer) -> dict[str, object]:
    layouts = {"from": event.source, "to": event.target}
    return {
        **_origin_details(event),
        "bytes": event.nbytes,
        **{name: name_layout(layout) for name, layout in layouts.items() if layout is not None},
        "ranks": rank_list(event.ranks),
        "asked for": event.explicit,
        "reason": event.reason,
    }
