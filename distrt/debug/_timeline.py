"""Merges the ranks' records into a report, and a timeline in the Chrome trace format.

`distrt run --trace` runs this when the job is over. The folder has each rank's record, and in
`ranks.json` its host, that host's clock, how it ended and whether all of its record arrived.
One record at a time is in memory.

    python -m distrt.debug._timeline FOLDER FILE
"""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrt._layout.formatting import sum_up_ranks
from distrt.debug._report import Key, Rows, Totals, render
from distrt.debug._timeline_recording import BACKGROUND

Event = dict[str, Any]
#: Times are whole eighths of a microsecond, so that a reader's start + duration is exact.
_TICKS = 8
_MAIN_THREAD = "MainThread"


class _Span(NamedTuple):
    start: int
    end: int
    label: int


class _Rank:
    def __init__(
        self,
        number: int,
        folder: Path,
        host: str,
        clock: list[list[float]],
        ending: str,
        is_whole: bool,
    ) -> None:
        self.is_whole = is_whole
        self.number, self.host, self.ending = number, host, ending
        self._path = folder / f"{number}.jsonl"
        self._clock = clock

    def lines(self) -> Iterator[list[Any]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line in file:
                try:
                    # An interrupted write leaves a hole.
                    yield json.loads(line.lstrip(b"\0"))
                except ValueError:  # the rank ended in the middle of it
                    continue

    def aligned(self, nanoseconds: int) -> int:
        """The launcher's time, in ticks. The offset changes evenly between its two readings."""
        offset = 0.0
        if self._clock:
            (first, before), (last, after) = self._clock[0], self._clock[-1]
            drift = (after - before) / (last - first) if last > first else 0.0
            offset = before + drift * (nanoseconds / 1e9 - first)
        return (nanoseconds + round(offset * 1e9)) * _TICKS // 1000


class _Merger:
    def __init__(self, ranks: Sequence[_Rank]) -> None:
        self._ranks = ranks
        firsts = {rank: next(rank.lines(), None) for rank in ranks}
        self._lacking = [rank.number for rank in ranks if not (firsts[rank] and rank.is_whole)]
        self._zero = min(
            (rank.aligned(line[1]) for rank, line in firsts.items() if line is not None), default=0
        )
        #: The totals by row and group of ranks. All ranks of a group see the same transfers, so
        #: this keeps the largest totals that any of them recorded.
        self._rows: dict[tuple[Key, int], Totals] = {}
        # Perfetto wants a thread's number to differ from all other threads' and processes'.
        self._track_numbers = itertools.count(len(ranks) + 1)
        #: When each rank's timeline was cut, in seconds.
        self._cuts: dict[int, float] = {}
        self._is_full = False

    def events(self) -> Iterator[Event]:
        for rank in self._ranks:
            for event in self._events_of(rank):
                yield {**event, "pid": rank.number}

    def _events_of(self, rank: _Rank) -> Iterator[Event]:
        labels: dict[int, Event] = defaultdict(lambda: {"name": "unknown"})
        tracks: dict[str, list[_Span]] = defaultdict(list)
        marks = []
        for line in rank.lines():
            match line:
                case ["span", label, track, start, end]:
                    start, end = (rank.aligned(time) - self._zero for time in (start, end))
                    tracks[track].append(_Span(start, end, label))
                case ["label", number, name, category, details]:
                    labels[number] = {"name": name, "cat": category, "args": details}
                case ["row", key, group_key, list(totals)]:
                    row = Key(*key), group_key
                    self._rows[row] = Totals._make(map(max, self._rows.get(row, totals), totals))
                case ["full"]:
                    self._is_full = True
                case ["cut", time]:
                    cut = rank.aligned(time) - self._zero
                    marks.append(("the timeline is cut here", cut))
                    self._cuts[rank.number] = cut / _TICKS / 1e6

        yield _metadata("process_name", name=f"rank {rank.number} on {rank.host}")
        yield _metadata("process_sort_index", sort_index=rank.number)
        for name in sorted(tracks, key=lambda name: name == BACKGROUND):
            for count, members in enumerate(
                _into_tracks(tracks[name], may_nest=name != BACKGROUND), 1
            ):
                tid = next(self._track_numbers)
                title = "compute and transfers" if name == _MAIN_THREAD else name
                title += f" {count}" * (count > 1)
                yield {**_metadata("thread_name", name=title), "tid": tid}
                for start, end, label in members:
                    times = {"ts": start / _TICKS, "dur": (end - start) / _TICKS}
                    yield {"ph": "X", "tid": tid, **times, **labels[label]}
        if not marks and rank.ending:
            ends = [span.end for spans in tracks.values() for span in spans]
            marks.append((f"after this the rank {rank.ending}", max(ends, default=0)))
        for name, time in marks:
            yield {"ph": "i", "s": "p", "tid": 0, "ts": time / _TICKS, "name": name}

    def rows(self) -> Rows:
        """The rows of the job's report. They are complete once `events` is exhausted."""
        summed: dict[Key, Totals] = {}
        for (key, _), totals in self._rows.items():
            summed[key] = summed.get(key, Totals()).plus(totals)
        return summed

    def notes(self) -> Iterator[str]:
        if self._lacking:
            yield f"the trace lacks all or part of what {sum_up_ranks(self._lacking)} did."
        if self._cuts:
            yield (
                f"the timeline of {sum_up_ranks(list(self._cuts))} is cut, from "
                f"{min(self._cuts.values()):.2f} s on; the report counts the whole job. "
                "To keep more, raise DISTRT_TRACE_LIMIT."
            )
        if self._is_full:
            yield "the job has too many different transfers, and the report leaves out the last."


def _metadata(kind: str, **details: object) -> Event:
    return {"ph": "M", "tid": 0, "name": kind, "args": details}


def _into_tracks(spans: list[_Span], *, may_nest: bool) -> list[list[_Span]]:
    """Spread spans over tracks, so that those of one track do not overlap or, if allowed, nest."""
    tracks: list[list[_Span]] = []
    #: By track, the ends of the spans that are still open, the innermost last.
    open_ends: list[list[int]] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        for members, ends in zip(tracks, open_ends, strict=True):
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or (may_nest and span.end <= ends[-1]):
                members.append(span)
                ends.append(span.end)
                break
        else:
            tracks.append([span])
            open_ends.append([span.end])
    return tracks


def merge(folder: Path, target: Path) -> None:
    """Write the timeline to `target`, print the report, and warn of what the trace lacks."""
    described = json.loads((folder / "ranks.json").read_text())
    merger = _Merger([_Rank(number, folder, **each) for number, each in enumerate(described)])
    with target.open("w") as file:
        separator = '{"traceEvents": [\n'
        for event in merger.events():
            file.write(separator + json.dumps(event, separators=(",", ":")))
            separator = ",\n"
        file.write("\n]}\n")
        file.flush()
        os.fsync(file.fileno())
    count = len(described)
    text = render(merger.rows(), f"The job on {count} {'rank' if count == 1 else 'ranks'}")
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    for note in merger.notes():
        print(f"distrt: {note}", file=sys.stderr)


if __name__ == "__main__":
    try:
        merge(*map(Path, sys.argv[1:]))
    except OSError as error:
        sys.exit(error.strerror)
