"""Formats a plan as the text that `distrt plan` prints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from distrt._layout.formatting import format_bytes, format_seconds, rank_list, sum_up_ranks
from distrt._planning.memory import USES

_MOST_LINES = 12

Json = dict[str, Any]


def render(plan: Json) -> str:
    heading = (
        f"One training step on {_counted(plan['ranks'], 'rank')} ({plan['device']}), "
        f"{_counted(plan['nodes'], 'node')}"
    )
    notes = [f"  {_place(each)}: {each['note']}" for each in plan["placeholders"]]
    sections = [
        [heading],
        _memory(plan),
        _transfers(plan),
        _time(plan),
        ["Placeholders, since a plan has no values", *notes] if notes else [],
        [f"Warning: {warning}" for warning in plan["warnings"]],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _memory(plan: Json) -> Iterator[str]:
    peak, room = plan["peak_bytes"], plan["device_memory_bytes"]
    verdict = "fits" if plan["fits"] else "DOES NOT FIT" + (" at start-up" if peak <= room else "")
    yield f"Peak memory per rank: {format_bytes(peak)} of {format_bytes(room)}, {verdict}"
    rows = [["ranks", *(use.replace("_", " ") for use in USES), "peak", "start-up"]]
    for group in plan["groups"]:
        sizes = [*group["memory"].values(), group["peak_bytes"], group["startup_peak_bytes"]]
        rows.append([rank_list(group["ranks"]), *map(format_bytes, sizes)])
    yield from _table(rows, left=1)
    if bounded := [group for group in plan["groups"] if group["run_as"] != group["ranks"][0]]:
        ranks = sum_up_ranks(rank for group in bounded for rank in group["ranks"])
        yield f"  Upper bounds for {ranks}, from the run of a rank with shards at least as large."
    gradients = max(group["gradient_bytes"] for group in plan["groups"])
    if gradients > 1.05 * max(group["memory"]["gradients"] for group in plan["groups"]):
        yield f"  These are the shares at the peak. Gradients grow to {format_bytes(gradients)}."


def _transfers(plan: Json) -> Iterator[str]:
    def total(rows: Sequence[Json], key: str) -> Any:
        return sum(row[key] for row in rows)

    def amounts(rows: Sequence[Json]) -> list[str]:
        sizes = [total(rows, key) for key in ("bytes", "inside_node_bytes", "between_nodes_bytes")]
        seconds = total(rows, "estimated_seconds")
        return [f"{total(rows, 'count'):,}", *map(format_bytes, sizes), format_seconds(seconds)]

    groups = plan["groups"]
    busiest = max(groups, key=lambda group: total(group["transfers"], "estimated_seconds"))
    if not busiest["transfers"]:
        yield "Transfers per rank: none"
        return
    headings = ["count", "global size", "inside node", "between nodes", "est. time"]
    yield "Transfers per rank"
    by_group = [[rank_list(group["ranks"]), *amounts(group["transfers"])] for group in groups]
    yield from _table([["ranks", *headings], *by_group], left=1)

    lines: dict[tuple[str, ...], list[Json]] = {}
    for row in busiest["transfers"]:
        op = row["op"] + (" (backward)" if row["backward"] and row["op"] != "backward" else "")
        kind = row["kind"] + ("" if row["explicit"] else " *")
        lines.setdefault((_place(row), op, kind), []).append(row)
    ranked = sorted(lines, key=lambda key: -total(lines[key], "bytes"))
    table = [[*key, *amounts(lines[key])] for key in ranked[:_MOST_LINES]]
    if rest := [row for key in ranked[_MOST_LINES:] for row in lines[key]]:
        table.append([f"{len(ranked) - _MOST_LINES} more", "", "", *amounts(rest)])
    yield ""
    yield f"Transfers by line, on {sum_up_ranks(busiest['ranks'])} (* = not asked for)"
    yield from _table([["line", "op", "kind", *headings], *table], left=3)


def _time(plan: Json) -> Iterator[str]:
    seconds = plan["estimated_step_seconds"]
    yield f"Estimated step time: {format_seconds(seconds)} (not a measurement)"
    rows = [["ranks", "compute", "transfers, not overlapped", "waiting for others"]]
    for group in plan["groups"]:
        rows.append(
            [rank_list(group["ranks"]), *map(format_seconds, group["estimated_seconds"].values())]
        )
    yield from _table(rows, left=1)


def _table(rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """The first `left` columns are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if number < left else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        yield "  " + "  ".join(cells)


def _place(row: Json) -> str:
    return f"{os.path.basename(row['file'])}:{row['line']}" if row["file"] else "(no line)"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
