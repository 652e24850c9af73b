"""Builds `show`'s figure of a module: a grid for each placement, with a bar for each parameter."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from distrt._core.distributed import zero
from distrt._core.tensor import Tensor
from distrt._layout import sbp as sbps
from distrt._layout.formatting import GAP, format_bytes, printable, rank_list
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt.debug._show_drawing import Cell, Figure, Grid, Row, width_for
from distrt.debug._show_tensors import (
    MOST_SHOWN,
    PAGE_WIDTH,
    Pieces,
    mesh_of,
    name_placement,
    outsiders,
    shard_shapes,
    some_of,
    span,
    split_dims,
)
from distrt.nn import Module

#: A module with no more parameters than this has a row for each.
_MOST_UNFOLDED = 24
_MOST_ROWS = 80
#: The least width of a bar in characters, however long the names are.
_LEAST_BAR = 40


class _Entry(NamedTuple):
    #: The parts of the dotted name. A tuple has the numbers of repeated blocks that share a row.
    path: tuple[str | tuple[int, ...], ...]
    spec: Spec
    #: The ZeRO stage, or 0.
    stage: int
    #: The first name of a parameter that has several.
    tied_to: str

    @property
    def name(self) -> str:
        parts = (p if isinstance(p, str) else f"{{{rank_list(p)}}}" for p in self.path)
        return ".".join(parts)


_COLUMNS: dict[str, Callable[[_Entry], str]] = {
    "parameter": lambda entry: entry.name,
    "shape": lambda entry: str(entry.spec.shape),
    "dtype": lambda entry: entry.spec.dtype._name,
    "sbp": lambda entry: sbps.describe(sbp) if (sbp := entry.spec.layout.sbp) else "",
    "ZeRO": lambda entry: f"ZeRO {entry.stage}" if entry.stage else "",
}


def module_figure(module: Module) -> Figure:
    first_names: dict[Tensor, str] = {}
    homes: dict[object, list[_Entry]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        name, spec = printable(name), parameter._spec
        tied_to = first_names.get(parameter, "")
        first_names.setdefault(parameter, name)
        entry = _Entry(tuple(name.split(".")), spec, zero.stage_of(parameter), tied_to)
        homes.setdefault(spec.layout.placement or spec.layout.device, []).append(entry)
    title = printable(type(module).__name__)
    if not homes:
        return [f"{title} has no parameters."]

    specs = [parameter._spec for parameter in first_names]
    elements, nbytes = sum(s.numel for s in specs), sum(s.nbytes for s in specs)
    tensors = f"{len(specs):,} {'tensor' if len(specs) == 1 else 'tensors'}"
    figure: list[str | Grid] = [
        f"{title}: {elements:,} values in {tensors}, {format_bytes(nbytes)}"
    ]
    sections = list(homes.values())
    shown = some_of(len(sections), MOST_SHOWN if len(sections) <= MOST_SHOWN else 4)
    for index in shown:
        if index is None:
            figure += ["", f"{GAP} and {len(sections) - len(shown) + 1} more placements {GAP}"]
        else:
            figure += ["", *_section(sections[index], folds=len(specs) > _MOST_UNFOLDED)]
    return [*figure, *_notes([entry for section in sections for entry in section])]


def _notes(entries: Sequence[_Entry]) -> list[str]:
    meanings = {
        1: "each rank has a share of the optimizer's state.",
        2: "each rank has a share of the gradient and of the optimizer's state.",
        3: "an op gathers the shards when it needs them.",
    }
    stages = sorted({entry.stage for entry in entries} - {0})
    notes = [f"ZeRO {stage}: {meanings[stage]}" for stage in stages]
    placements = {entry.spec.layout.placement for entry in entries}
    if None not in placements:
        meshes = [placement.ranks.ravel().tolist() for placement in placements if placement]
        notes += outsiders(set(itertools.chain(*meshes)))
    return notes


def _section(entries: list[_Entry], *, folds: bool) -> Figure:
    """The title and grid of the parameters on one placement, or on one of this rank's devices."""
    layout = entries[0].spec.layout
    place = name_placement(layout.placement) if layout.placement else f"{layout.device}, local"
    size = _bytes_per_rank(entry.spec for entry in entries if not entry.tied_to)
    if folds:
        entries = _folded(entries)
    shown = [None if i is None else entries[i] for i in some_of(len(entries), _MOST_ROWS)]
    common, (heading, *labels) = _labels(shown)
    title = f"On {place}: {', '.join([*common, size])}"
    room = max(PAGE_WIDTH - len(heading) - 1, _LEAST_BAR)

    bars = {entry.spec: _bar(entry.spec, room) for entry in shown if entry is not None}
    rows = []
    for entry in shown:
        if entry is not None and not entry.tied_to:
            rows.append(bars[entry.spec])
            continue
        text = f"tied to {entry.tied_to}" if entry else f"{len(entries) - len(shown) + 1:,} more"
        rows.append([Cell(text, width_for([text]))])
    width = max(sum(cell.width for cell in cells) for cells in rows)
    lines = [Row(label, _stretched(row, width)) for label, row in zip(labels, rows, strict=True)]
    return [title, Grid(Row(heading, [Cell("held by", width)]), lines, is_list=True)]


def _bytes_per_rank(specs: Iterable[Spec]) -> str:
    counts = Counter(specs)
    held = np.zeros(world.size, np.int64)
    for spec, count in counts.items():
        for shape, ranks in shard_shapes(spec):
            held[ranks] += count * math.prod(shape) * spec.dtype.itemsize
    held = held[mesh_of(next(iter(counts))).ravel()]
    least, most = format_bytes(held.min()), format_bytes(held.max())
    return f"{most} per rank" if least == most else f"{least} to {most} per rank"


def _folded(entries: list[_Entry]) -> list[_Entry]:
    """Merge entries whose names differ in one number, starting with the innermost numbers."""
    for depth in reversed(range(max(len(entry.path) for entry in entries))):
        alike: dict[_Entry, list[int]] = {}
        for entry in entries:
            part = entry.path[depth] if depth < len(entry.path) else None
            if isinstance(part, str) and part.isdecimal() and str(int(part)) == part:
                alike.setdefault(_with_part(entry, depth, ()), []).append(int(part))
            else:
                alike[entry] = []
        entries = [
            _with_part(entry, depth, tuple(numbers) if numbers[1:] else str(numbers[0]))
            if numbers
            else entry
            for entry, numbers in alike.items()
        ]
    return entries


def _with_part(entry: _Entry, depth: int, part: str | tuple[int, ...]) -> _Entry:
    return entry._replace(path=(*entry.path[:depth], part, *entry.path[depth + 1 :]))


def _labels(entries: Sequence[_Entry | None]) -> tuple[list[str], list[str]]:
    """Return what all entries have in common, and a label for the heading and for each entry."""
    common: list[str] = []
    columns = []
    for heading, describe in _COLUMNS.items():
        texts = [describe(entry) if entry else GAP for entry in entries]
        distinct = set(texts) - {GAP}
        if distinct == {""}:
            continue
        if len(distinct) == 1 and heading in ("dtype", "ZeRO"):
            common += distinct
        else:
            width = max(map(len, [heading, *texts]))
            columns.append([text.ljust(width) for text in [heading, *texts]])
    return common, ["  ".join(line) + " " for line in zip(*columns, strict=True)]


def _bar(spec: Spec, room: int) -> list[Cell]:
    """A cell for each piece. To fit in `room` it leaves out the indices, and then pieces."""
    dims = split_dims(spec)
    pieces = Pieces(spec, dims)

    def briefly(piece: int) -> str:
        return pieces.holders(piece).partition(" ")[2]

    def fully(piece: int) -> str:
        cuts = dict(zip(dims, pieces.ranges(piece), strict=True))
        index = ", ".join(span([cuts[d]]) if d in cuts else ":" for d in range(dims[-1] + 1))
        return f"[{index}] on {briefly(piece)}"

    most = MOST_SHOWN if pieces.count <= MOST_SHOWN else 4
    forms = [(fully, most)] if dims else []
    forms += [(pieces.holders, most), (briefly, most), (briefly, 4), (briefly, 3)]
    for text, places in forms:
        shown = some_of(pieces.count, places)
        width = width_for([text(piece) for piece in shown if piece is not None])
        cells = [
            Cell(GAP, width_for([GAP])) if p is None else Cell(text(p), width, pieces.colour(p))
            for p in shown
        ]
        if sum(cell.width for cell in cells) <= room:
            break
    return cells


def _stretched(cells: Sequence[Cell], width: int) -> list[Cell]:
    """Resize the cells that are not gaps equally, so that the row is `width` wide."""
    wide = [index for index, cell in enumerate(cells) if cell.text != GAP]
    spare = width - sum(cell.width for cell in cells if cell.text == GAP)
    edges = [spare * place // len(wide) for place in range(len(wide) + 1)]
    widths = {index: edges[place + 1] - edges[place] for place, index in enumerate(wide)}
    return [cell._replace(width=widths.get(i, cell.width)) for i, cell in enumerate(cells)]
