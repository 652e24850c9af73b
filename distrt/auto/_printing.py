"""Formats a strategy as a table, and as the lines of Python that do the same by hand."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from distrt._layout import sbp as sbps
from distrt._layout.formatting import format_bytes, format_seconds, printable
from distrt._layout.layout import parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B

if TYPE_CHECKING:
    from distrt.auto._strategy import Strategy

#: Splits a module's name at its first part that is a number.
_NUMBERED = re.compile(r"((?:\w+\.)*?)(\d+)((?:\.\w+)*)")


def describe(strategy: Strategy) -> str:
    lines = [*_table(strategy), "", "# The same by hand:", *_by_hand(strategy)]
    return "\n".join(map(printable, lines))


def _sbp(strategy: Strategy, given: object) -> tuple[sbps.Sbp, ...]:
    return parse_layout("Strategy", strategy.placement, given, None).sbp


def _patterns(strategy: Strategy) -> dict[str, tuple[sbps.Sbp, ...]]:
    given = strategy.sbp if isinstance(strategy.sbp, Mapping) else {"*": strategy.sbp}
    return {pattern: _sbp(strategy, sbp) for pattern, sbp in given.items()}


def _table(strategy: Strategy) -> Iterator[str]:
    mesh, patterns = strategy.placement, _patterns(strategy)
    rows = [
        ("mesh", f"{' x '.join(map(str, mesh._shape))} on {mesh.type}"),
        ("batch", sbps.describe(_sbp(strategy, strategy.batch_sbp))),
        *((pattern, sbps.describe(sbp)) for pattern, sbp in patterns.items()),
        ("other parameters" if patterns else "parameters", sbps.describe(_sbp(strategy, B))),
        ("ZeRO stage", str(strategy.zero_stage or "none")),
        ("recomputed modules", str(len(strategy.recompute) or "none")),
    ]
    if strategy.peak_bytes:
        rows.append(("planned peak per rank", format_bytes(strategy.peak_bytes)))
        rows.append(("planned step", format_seconds(strategy.step_seconds)))
    width = max(len(label) for label, _ in rows)
    return (f"{label:<{width}}  {value}" for label, value in rows)


def _by_hand(strategy: Strategy) -> Iterator[str]:
    def source(sbp: Sequence[sbps.Sbp]) -> str:
        return f"[{', '.join(f'S({e._dim})' if e._dim is not None else e._code for e in sbp)}]"

    yield "B, S = flow.sbp.broadcast, flow.sbp.split"
    yield f'mesh = flow.placement("{strategy.placement.type}", {_ranks(strategy.placement)})'
    yield f"batch_sbp = {source(_sbp(strategy, strategy.batch_sbp))}"
    if patterns := _patterns(strategy):
        yield "flow.distribute(model, mesh, {"
        yield from (f"    {_quoted(pattern)}: {source(sbp)}," for pattern, sbp in patterns.items())
        yield "})"
    else:
        yield "flow.distribute(model, mesh)"
    if stage := strategy.zero_stage:
        axis = f", mesh_axis={strategy.zero_axis}" if strategy.zero_axis else ""
        yield f"flow.nn.parallel.enable_zero(model, optimizer, {stage=}{axis})"
    if strategy.recompute:
        yield "flow.utils.checkpoint.checkpoint_modules(model, ["
        yield from (f"    {item}," for item in _names(strategy.recompute))
        yield "])"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _ranks(mesh: Placement) -> str:
    """An expression for the ranks, which is short for a large regular mesh."""
    ranks = mesh.ranks
    if ranks.size > 16:
        for arranged, suffix in ((ranks, ""), (ranks.T, ".T")):
            if (arranged.ravel() == np.arange(ranks.size)).all():
                if ranks.ndim == 1:
                    return f"range({ranks.size})"
                shape = ", ".join(map(str, arranged.shape))
                return f"flow.arange({ranks.size}).view({shape}){suffix}.tolist()"
    return str(ranks.tolist())


def _names(names: Sequence[str]) -> Iterator[str]:
    """The items of a list of `names`, with a loop for those that have consecutive numbers."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        if (parts := _NUMBERED.fullmatch(name)) and parts[2] == str(int(parts[2])):
            numbers.setdefault((parts[1], parts[3]), []).append(int(parts[2]))
        else:
            yield _quoted(name)
    for (before, after), found in numbers.items():
        for _, pairs in itertools.groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            if len(run) > 2:
                yield f'*(f"{before}{{i}}{after}" for i in range({run[0]}, {run[-1] + 1}))'
            else:
                yield from (_quoted(f"{before}{number}{after}") for number in run)
