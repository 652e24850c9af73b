"""The table of transfers by source line.

Events are first summed into rows of plain data, which can be stored, or merged over ranks.
"""

from __future__ import annotations

import linecache
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from distrt._core.trace.events import Transfer
from distrt._layout import sbp as sbps
from distrt._layout.formatting import format_bytes, format_seconds, printable
from distrt._layout.layout import Layout

_WIDTH = 100
_MOST_MODULES = 3
_HEADING = f"{'bytes':>10} {'time':>9} {'waiting':>9} {'count':>6}  "
_ROOM = _WIDTH - len(_HEADING)


class Key(NamedTuple):
    """What the transfers of one row have in common."""

    filename: str
    lineno: int
    module: str
    op: str
    kind: str
    layouts: str
    reason: str
    explicit: bool
    in_backward: bool
    in_background: bool
    in_recording: bool


class Totals(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    nbytes: int = 0
    #: How long the program was blocked, and how much of that it waited for other ranks.
    seconds: float = 0.0
    waited: float = 0.0

    def plus(self, other: Totals) -> Totals:
        return Totals._make(a + b for a, b in zip(self, other, strict=True))


Rows = Mapping[Key, Totals]


class Text(str):
    """A string that a prompt or a notebook shows as it is printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def key_of(event: Transfer) -> Key:
    return Key(
        event.filename,
        event.lineno,
        event.module,
        event.op,
        event.kind,
        _layouts(event.source, event.target),
        event.reason,
        event.explicit,
        event.in_backward,
        event.in_background,
        event.in_recording,
    )


def add_event(rows: dict[Key, Totals], event: Transfer) -> None:
    key = key_of(event)
    rows[key] = rows.get(key, Totals()).plus(Totals(1, event.nbytes, event.blocked, event.waited))


def report(events: Iterable[Transfer], title: str = "") -> str:
    rows: dict[Key, Totals] = {}
    for event in events:
        add_event(rows, event)
    return render(rows, title)


def render(rows: Rows, title: str = "") -> str:
    """Format the table. Lines that move more bytes come first, and then the slower ones."""
    counted = {key: totals for key, totals in rows.items() if not key.in_recording}
    by_line: dict[tuple[str, int], dict[Key, Totals]] = {}
    for key, totals in _with_modules_merged(counted).items():
        by_line.setdefault((key.filename, key.lineno), {})[key] = totals

    text = textwrap.wrap(f"{printable(title)}{': ' if title else ''}{_summary(counted)}", _WIDTH)
    if by_line:
        text += ["", f"{_HEADING}line, and what it moves"]
    for line in sorted(by_line, key=lambda line: _largest_first(_sum(by_line[line].values()))):
        text += _paragraph(*line, by_line[line])
    if recorded := sum(totals.count for key, totals in rows.items() if key.in_recording):
        text += ["", f"Not counted: {_transfers(recorded)} of the run that a Graph recorded."]
    return Text("\n".join(text))


def _summary(rows: Rows) -> str:
    total = _sum(rows.values())
    if not total.count:
        return "no transfers"
    implicit = _sum(totals for key, totals in rows.items() if not key.explicit)
    unasked = "All were asked for."
    if implicit.count:
        unasked = f"Implicit (!): {implicit.count}, of {format_bytes(implicit.nbytes)}."
    return (
        f"{_transfers(total.count)} of {format_bytes(total.nbytes)} "
        f"in {format_seconds(total.seconds)}. {unasked}"
    )


def _paragraph(filename: str, lineno: int, rows: Rows) -> Iterator[str]:
    place = _place(printable(filename), lineno)
    code = printable(linecache.getline(filename, lineno).strip())
    yield ""
    parts = [f"{place}  {code}"] if len(place) + 2 + len(code) <= _ROOM else [place, code]
    yield (_figures(_sum(rows.values())) + parts[0]).rstrip()
    for part in parts[1:]:
        yield " " * len(_HEADING) + (part if len(part) <= _ROOM else part[: _ROOM - 3] + "...")
    for key in sorted(rows, key=lambda key: _largest_first(rows[key])):
        left = _figures(rows[key]) if len(rows) > 1 else ""
        for part in _description(key):
            yield left.ljust(len(_HEADING)) + part
            left = ""


def _description(key: Key) -> Iterator[str]:
    what = f"{'' if key.explicit else 'implicit '}{key.kind} for {key.op}"
    if key.in_backward and key.op != "backward":
        what += " (backward)"
    if key.in_background:
        what += ", in the background"
    inside = f"in {key.module}" if key.module else ""
    heads = [what, key.layouts]
    if key.layouts and len(one_line := f"{what}: {key.layouts}") <= _ROOM - 2:
        heads = [one_line]
    mark = "- " if key.explicit else "! "
    for sentence in map(printable, filter(None, (*heads, inside, key.reason))):
        yield from textwrap.wrap(sentence, _ROOM, initial_indent=mark, subsequent_indent="  ")
        mark = "  "


def _with_modules_merged(rows: Rows) -> Rows:
    """Merge rows that differ only in their module. The modules that move most are named."""
    alike: dict[Key, list[Key]] = {}
    for key in sorted(rows, key=lambda key: _largest_first(rows[key])):
        alike.setdefault(key._replace(module=""), []).append(key)
    merged = {}
    for common, keys in alike.items():
        modules = _modules(key.module for key in keys if key.module)
        merged[common._replace(module=modules)] = _sum(rows[key] for key in keys)
    return merged


def _modules(paths: Iterable[str]) -> str:
    """Paths that differ only in their numbers are given once, with stars."""
    by_pattern: dict[str, list[str]] = {}
    for path in paths:
        by_pattern.setdefault(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path), []).append(path)
    names = [pattern if len(found) > 1 else found[0] for pattern, found in by_pattern.items()]
    rest = len(names) - _MOST_MODULES
    return ", ".join(names[:_MOST_MODULES]) + (f" and {rest} more" if rest > 0 else "")


def _layouts(source: Layout | None, target: Layout | None) -> str:
    if source is None and target is None:
        return ""
    if source is not None and target is not None:
        assert source.placement is not None and target.placement is not None
        if source.placement._same_mesh(target.placement):
            return f"{sbps.describe(source.sbp)} -> {sbps.describe(target.sbp)}"
    return f"{source or 'local'} -> {target or 'local'}"


def _place(filename: str, lineno: int) -> str:
    if not filename:
        return "(no line of the program)"
    place = f"{filename.removeprefix(os.getcwd() + os.sep)}:{lineno}"
    return place if len(place) <= _ROOM else "..." + place[3 - _ROOM :]


def _sum(totals: Iterable[Totals]) -> Totals:
    return Totals._make(map(sum, zip(Totals(), *totals, strict=True)))


def _largest_first(totals: Totals) -> tuple[int, float]:
    return -totals.nbytes, -totals.seconds


def _figures(totals: Totals) -> str:
    times = f"{format_seconds(totals.seconds):>9} {format_seconds(totals.waited):>9}"
    return f"{format_bytes(totals.nbytes):>10} {times} {totals.count:>6}  "


def _transfers(count: int) -> str:
    return f"{count} transfer{'' if count == 1 else 's'}"
