"""Finds the first value of the run on N ranks that rounding does not explain.

The reference is a run on one rank. A value may differ from the reference's by a small part of its
norm, which depends on the dtypes in use, plus a few times its drift. The drift is how far the value
has moved in perturbed runs on one rank. Those are made only if the dtypes alone do not suffice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distrt._verification.perturbation import Perturbation
from distrt._verification.records import Key, Kind, Record, Run, Value
from distrt._verification.sketches import Sketch

#: The part of a value's norm by which it may always differ, in units of the dtype's spacing.
_SPACINGS, _HALF_SPACINGS = 128, 0.5
#: The relative error of a sketch itself.
_SKETCH_ERROR = 1e-13
#: How many times its drift a value may differ by.
_DRIFTS = 3
#: The size of a perturbed run's errors. They are far larger than real ones, so that a ReLU or an
#: argmax which real ones could tip is tipped in that run or in its mirror image. Small ones are for
#: a script that does not get far enough with those, because it checks its own accuracy.
_LARGE_ERRORS, _SMALL_ERRORS = 32, 1
#: How many times the reference's records a perturbed run may write.
_LONGEST_RUN = 4
#: A difference of more than this many tolerances is not worth a second pair of perturbed runs.
_BEYOND_DOUBT = 100
_FLOAT16_EPSILON = float(np.finfo(np.float16).eps)


class Difference(NamedTuple):
    """A value of the reference, and how far the corresponding one on N ranks is from it."""

    expected: Value
    actual: Value
    #: The norm of the difference. It is infinite if shapes or counts of non-finite elements differ.
    size: float
    tolerance: float

    @property
    def is_rounding(self) -> bool:
        return self.size <= self.tolerance

    @property
    def differing_replicas(self) -> tuple[int, int] | None:
        """Two ranks whose copies differ. They have done the same sums, so no drift excuses that."""
        (first, sketch), *others = self.actual.replicas.items()
        record = self.actual.record
        tolerance = _relative_tolerance(record.own_epsilon) * sketch.norm
        for rank, other in others:
            if _distance(sketch, other, record.is_partial) > tolerance:
                return first, rank
        return None


@dataclass
class Outcome:
    reference: Run
    parallel: Run
    #: The values of the reference that agree with those on N ranks, up to `difference`.
    agreeing: list[Value] = field(default_factory=list)
    difference: Difference | None = None
    #: False if there are perturbed runs, but none has got as far as `difference`.
    has_drift: bool = True
    #: The first value that has an entry for each rank, and so cannot be compared.
    per_rank: Value | None = None
    #: A jump before `difference` that rounding has caused, such as another argmax or an overflow.
    #: The difference then proves nothing.
    jump: Difference | None = None
    #: An input that differs between two runs on one rank, which makes the comparison void.
    unrepeatable: Value | None = None

    @property
    def status(self) -> int:
        """The command's exit status."""
        if self.unrepeatable is not None:
            return 2
        if self.parallel.has_diverged and (self.difference is None or self.jump is not None):
            return 2
        differs = self.difference is not None or self.reference.steps != self.parallel.steps
        return int(differs and self.jump is None)


def compare(reference: Run, parallel: Run, perturbed_run: Callable[[Perturbation], Run]) -> Outcome:
    """Compare two runs. `perturbed_run` makes a perturbed run on one rank."""
    perturbed: list[Run] = []
    most_records = _LONGEST_RUN * sum(map(len, reference.values.values()))
    outcome = _compare(reference, parallel, perturbed)
    for seed in range(2):
        size = _LARGE_ERRORS if outcome.has_drift else _SMALL_ERRORS
        for sign in (1, -1):
            if outcome.difference is None:
                return outcome
            perturbed.append(perturbed_run(Perturbation(seed, sign * size, most_records)))
            outcome = _compare(reference, parallel, perturbed)
            outcome.unrepeatable = _unrepeatable(reference, perturbed[-1])
            found = outcome.difference
            if outcome.unrepeatable is not None or (found and found.differing_replicas):
                return outcome
        if (found := outcome.difference) is not None and outcome.has_drift:
            is_far = found.size > _BEYOND_DOUBT * found.tolerance
            if is_far and not _is_half(found.expected.record.epsilon):
                break
    return outcome


def counterparts(run: Run, key: Key) -> list[Value]:
    """The values of a run on one rank that may correspond to those of `key` on N ranks."""
    values = run.values.get(key, [])
    return [value for value in values if value.record.is_global] or values


def _compare(reference: Run, parallel: Run, perturbed: Sequence[Run]) -> Outcome:
    outcome = Outcome(reference, parallel)
    unmatched = {key: list(values) for key, values in parallel.values.items()}
    work = []
    for key, values in parallel.values.items():
        expected = counterparts(reference, key)
        if parallel.has_diverged and key.step > parallel.steps:
            # The step was cut short, so a gradient may lack some of its backward passes.
            expected = [] if key.kind is Kind.ACCUMULATED else expected[: len(values)]
        if len(expected) == len(values):
            others = [counterparts(run, key) for run in perturbed]
            for number, value in enumerate(expected):
                work.append((value, key, [each[number] for each in others if number < len(each)]))
    work.sort(key=lambda item: item[0].position)

    has_changed, overflowed_step = False, 0
    for expected_value, key, moved in work:
        drifts = [_difference(expected_value, each, 0).size for each in moved]
        has_drift = bool(moved) or not perturbed
        tolerance = _tolerance(expected_value, drifts, is_unknown=not has_drift)
        found = _take_match(expected_value, unmatched[key], tolerance)
        record, actual = expected_value.record, found.actual.record
        if _has_one_entry_per_rank(record, actual):
            outcome.per_rank = outcome.per_rank or found.actual
            continue
        skips = [key.step in run.skipped_steps for run in (reference, parallel)]
        if key.step == overflowed_step or (any(skips) and _is_overflow(found)):
            # The rest of the step is thrown away. A sum can overflow although its addends do not,
            # so the runs may differ in that.
            overflowed_step = key.step
            outcome.jump = outcome.jump or (None if all(skips) else found)
            continue
        if found.differing_replicas:
            outcome.difference, outcome.has_drift, outcome.jump = found, has_drift, None
            break
        if outcome.difference is not None:
            # The runs have parted after a jump, so only replicas can still be judged.
            continue
        is_discrete = record.label.settings is not None
        is_tie = is_discrete and all(
            each.label.settings == record.label.settings for each in found.actual.records
        )
        has_changed |= is_tie and found.size > 0
        # A mask that rounding has changed selects another number of elements.
        is_selection = has_changed and record.shape != actual.shape
        is_erratic = found.size == math.inf and math.inf in drifts
        if found.is_rounding:
            outcome.agreeing.append(expected_value)
        elif is_tie or is_selection or is_erratic:
            outcome.jump = outcome.jump or found
        else:
            outcome.difference, outcome.has_drift = found, has_drift
            if outcome.jump is None:
                break
    return outcome


def _take_match(expected: Value, candidates: list[Value], tolerance: float) -> Difference:
    """Remove the candidate that agrees with `expected`, or else the first, and compare the two.

    The first is the usual match, but a pipeline's order depends on the number of ranks.
    """
    first = None
    for index, candidate in enumerate(candidates):
        found = _difference(expected, candidate, tolerance)
        first = first or found
        if found.is_rounding:
            del candidates[index]
            return found
    assert first is not None
    del candidates[0]
    return first


def _difference(expected: Value, actual: Value, tolerance: float) -> Difference:
    record = expected.record
    if any(each.shape != record.shape for each in actual.records):
        return Difference(expected, actual, math.inf, tolerance)
    is_partial = actual.record.is_partial
    size = max(_distance(expected.sketch, each, is_partial) for each in actual.replicas.values())
    return Difference(expected, actual, size, tolerance)


def _distance(expected: Sketch, actual: Sketch, is_partial: bool) -> float:
    if is_partial and expected.non_finite and actual.non_finite:
        # The addends do not tell which elements of their sum are finite.
        return 0.0
    if expected.non_finite != actual.non_finite:
        return math.inf
    return expected.distance(actual)


def _tolerance(expected: Value, drifts: Sequence[float], *, is_unknown: bool) -> float:
    """`is_unknown` says that there are perturbed runs, but none of them has the value."""
    record = expected.record
    epsilon = record.epsilon if record.own_epsilon else 0
    relative = _relative_tolerance(epsilon) + is_unknown * math.sqrt(epsilon)
    return relative * expected.sketch.norm + _DRIFTS * max(filter(math.isfinite, drifts), default=0)


def _relative_tolerance(epsilon: float) -> float:
    return _SKETCH_ERROR + epsilon * (_HALF_SPACINGS if _is_half(epsilon) else _SPACINGS)


def _is_half(epsilon: float) -> bool:
    return epsilon >= _FLOAT16_EPSILON


def _is_overflow(found: Difference) -> bool:
    sketches = [found.expected.sketch, *found.actual.replicas.values()]
    is_gradient = found.expected.record.label.kind in (Kind.GRADIENT, Kind.ACCUMULATED)
    return is_gradient and any(each.non_finite for each in sketches)


def _has_one_entry_per_rank(expected: Record, actual: Record) -> bool:
    """Whether the shapes differ only where one rank has one entry, as for the ranks' counts."""
    if expected.shape == actual.shape or len(expected.shape) != len(actual.shape):
        return False
    return all(one in (1, many) for one, many in zip(expected.shape, actual.shape, strict=True))


def _unrepeatable(reference: Run, perturbed: Run) -> Value | None:
    """The first input that differs, although no error can have reached it."""
    differing = [
        value
        for key, values in reference.values.items()
        for value, other in zip(values, perturbed.values.get(key, []), strict=False)
        if value.record.label.is_input and _difference(value, other, 0).size
    ]
    return min(differing, key=lambda value: value.position, default=None)
