"""The outcome of a comparison, as text."""

from __future__ import annotations

import linecache
import math

from distrt._core.trace.calls import Site
from distrt._layout.formatting import printable
from distrt._verification.comparison import Difference, Outcome, counterparts
from distrt._verification.records import Key, Kind, Run, Value
from distrt._verification.tensors import place

_NOTHING = (
    "nothing was compared, so nothing is verified. The two runs share no global tensors and no "
    "parameters under DistributedDataParallel."
)
_DDP = (
    "Under DDP the ranks' batches must be equal parts of one rank's batch. Dropout and batch norm "
    "on local tensors also depend on the number of ranks."
)


def render(outcome: Outcome) -> str:
    runs = f"the runs on 1 rank and on {_ranks(outcome.parallel)}"
    found, count = outcome.difference, len(outcome.agreeing)
    if outcome.unrepeatable is not None:
        lines = [
            "two runs on 1 rank get different data, so the script cannot be verified. Seed what "
            "makes this value:",
            _line(outcome.unrepeatable.record.label.site),
        ]
    elif found is not None and outcome.jump is not None:
        lines = [f"{runs} agree within rounding in {_values(count)}. The rest cannot be judged."]
    elif found is not None:
        lines = [f"{runs} differ, first at", *_details(found, outcome.parallel)]
    elif outcome.parallel.has_diverged:
        lines = [f"with -n {outcome.parallel.ranks}, the script failed before any value differed."]
    elif outcome.status:
        steps = outcome.reference.steps, outcome.parallel.steps
        lines = [f"{runs} take different numbers of steps: {steps[0]} and {steps[1]}."]
    elif count:
        steps_taken = outcome.parallel.steps
        within = f", in {steps_taken} step{'s' * (steps_taken != 1)}" if steps_taken else ""
        lines = [f"{runs} agree within rounding in all {_values(count)}{within}."]
    else:
        lines = [_NOTHING]
    if found is not None and outcome.parallel.has_diverged:
        lines.append(f"The run on {_ranks(outcome.parallel)} then failed with a DivergenceError.")
    if found is not None and not outcome.has_drift:
        lines.append("No perturbed run has got this far, so rounding is judged by the dtype alone.")
    if outcome.per_rank is not None:
        record = outcome.per_rank.record
        lines += [
            f"A value of shape {record.shape} has an entry for each rank, and was not compared:",
            _line(record.label.site),
        ]
    if outcome.jump is not None:
        record = outcome.jump.expected.record
        lines += [
            f"In step {record.step}, rounding has made {record.label.description} jump, as a near "
            "tie or an overflow does:",
            _line(record.label.site),
        ]
    lines += _different_ops(outcome)
    return "distrt verify: " + "\n".join(map(printable, lines))


def _details(found: Difference, parallel: Run) -> list[str]:
    expected, actual, many = found.expected.record, found.actual.record, _ranks(parallel)
    own = expected.label.sources[:1]
    label = actual.label
    if len({each.label.sources for each in found.actual.records}) > 1:
        # Only some ranks have run the line that is the cause, and they have run it last.
        label = max((each.label for each in found.actual.records), key=lambda each: each.made_at)
    first, *others = dict.fromkeys(label.sources or [label.site])
    rows = [
        ("op", first.op),
        ("value", f"{label.description}, {actual.dtype} of shape {actual.shape}"),
        ("step", str(expected.step)),
        ("layouts", f"{expected.layout} with 1 rank, {actual.layout} with {many}"),
        ("difference", _size(found, many)),
    ]
    if ranks := found.differing_replicas:
        rows.append(
            ("replicas", "the copies on ranks {} and {} differ from each other".format(*ranks))
        )
    if label.kind is Kind.OPERAND and first != label.site:
        rows.append(("used at", _line(label.site)))
    if label.kind is Kind.OPERAND and own != (first,):
        rows.append(("on 1 rank", f"a different op gives it, at {_line(own[0])}"))
    rows += [("see also", _line(site)) for site in others if site[:2] != first[:2]]
    lines = [_line(first), *(f"  {name:<12}{text}" for name, text in rows)]
    return lines if actual.is_global or label.kind is not Kind.ACCUMULATED else [*lines, _DDP]


def _size(found: Difference, many: str) -> str:
    expected, shape = found.expected.sketch, found.expected.record.shape
    if shapes := [each.shape for each in found.actual.records if each.shape != shape]:
        return f"the shape is {shape} with 1 rank, and {shapes[0]} with {many}"
    copies = found.actual.replicas.values()
    if counts := [each.non_finite for each in copies if each.non_finite != expected.non_finite]:
        return f"{expected.non_finite} NaNs or infinities with 1 rank, and {counts[0]} with {many}"
    if not shape:
        worst = max(copies, key=expected.distance)
        size = f"{expected.projections[0]:.7g} with 1 rank, {worst.projections[0]:.7g} with {many}"
    else:
        size = f"about {found.size:.3g} in norm"
    if not expected.norm:
        return f"{size}, where 1 rank has zeros"
    share, allowed = (100 * each / expected.norm for each in (found.size, found.tolerance))
    size = f"{size}, or {share:.3g}% of the value"
    if found.differing_replicas or not found.expected.record.own_epsilon:
        return size
    return f"{size}; rounding explains {allowed:.2g}%"


def _different_ops(outcome: Outcome) -> list[str]:
    """Name each run's first op without a counterpart, if it precedes the difference."""
    reference, parallel, found = outcome.reference, outcome.parallel, outcome.difference
    keys = [
        key
        for key in {*reference.values, *parallel.values} - parallel.incomplete
        if key.kind is Kind.RESULT
        and not (parallel.has_diverged and key.step > parallel.steps)
        and len(counterparts(reference, key)) != len(parallel.values.get(key, ()))
        and (key in parallel.values or counterparts(reference, key)[0].record.is_global)
    ]
    ends = (found.expected.position, found.actual.position) if found else (math.inf, math.inf)
    firsts = [_first(run, keys, end) for run, end in zip((reference, parallel), ends, strict=True)]
    if not any(firsts):
        return []
    lines = ["The two runs do different ops, whose results were not compared. The first are:"]
    for run, values in zip((reference, parallel), firsts, strict=True):
        text = "none that the other run lacks"
        if values:
            record = values[0].record
            times = f"{len(values)} time{'s' * (len(values) > 1)} in step {record.step}"
            text = f"{record.label.site.op}, {times}, at {_line(record.label.site)}"
        lines.append(f"  {_ranks(run):<12}{text}")
    return lines


def _first(run: Run, keys: list[Key], end: float) -> list[Value]:
    groups = [run.values[key] for key in keys if key in run.values]
    earlier = [group for group in groups if group[0].position < end]
    return min(earlier, key=lambda group: group[0].position, default=[])


def _line(site: Site) -> str:
    return f"{place(site)}: {linecache.getline(site.filename, site.lineno).strip()}"


def _ranks(run: Run) -> str:
    return f"{run.ranks} rank{'s' * (run.ranks > 1)}"


def _values(count: int) -> str:
    return f"{count:,} value{'s' * (count != 1)}"
