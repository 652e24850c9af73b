"""`check_op`, which tests a custom op's rule by playing every rank's part in one process."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from distrt._core.state import override
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import cut
from distrt._layout.formula import ELLIPSIS
from distrt._layout.rule import Factors
from distrt._layout.world import world
from distrt._ops.custom.call import DEFINITION, Call
from distrt.testing._example import Example, Total

#: A factor, and the indices of it that each rank gets.
Split = tuple[Hashable, Sequence[range]]
#: How many addends a sum is divided into. Rounding is judged by the largest of them, so there must
#: be too many for all to be small by chance.
_RANKS = 8


def check_op(op: Callable[..., Any], /, *examples: Any, **keywords: Any) -> None:
    """Test that a custom op gives the same values and gradients on every layout that it allows.

    Each factor that is not in `whole` is split into even, uneven and empty shards, alone and
    together with each other one. Each operand in `linear` is made a partial sum. The joined results
    must agree with those of the whole examples, within the rounding of their dtypes. All of this
    runs in the calling process, and changes neither the examples nor the random state.

    Gradients are compared for every floating point operand that the op can differentiate. Whether
    they are the true ones is a question for `flow.autograd.gradcheck`.

    Args:
        op: A function or method that `flow.custom_op` has decorated.
        *examples: The arguments of one call. Random values, and sizes of 3 or more, show the most.
            If a tensor is global, all ranks call this.
        **keywords: That call's keyword arguments.

    Raises:
        AssertionError: If the rule is not true of the function. It names the factor that must
            stay whole, or the wrong entry of `linear`.

    Example:
        >>> @flow.custom_op("bn->bn", whole="n")
        ... def centre(x):
        ...     return x - x.mean(1, keepdim=True)
        >>> flow.testing.check_op(centre, flow.randn(4, 5))
    """
    definition = getattr(op, DEFINITION, None)
    if definition is None:
        raise TypeError(f"check_op: {op!r} is not a function that flow.custom_op has decorated.")
    if inspect.ismethod(op):
        examples = (op.__self__, *examples)
    call, operands = Call.bind(definition, examples, keywords)
    if world.is_fake:
        return  # A plan has no values to compare.
    with (
        override(grad_enabled=True, autocast=(), default_layout=None),
        np.errstate(all="ignore"),
    ):
        example = Example(call, operands)
        if problem := example.difference(functools.partial(_joined, example, example.inputs, [])):
            raise AssertionError(
                f"check_op: {definition.name} does not repeat itself: on a second call {problem}\n"
                "It must depend on its arguments alone. Pass random numbers as an operand."
            )
        # A sum and both its halves may be far smaller than its terms, so look at many addends.
        for factor, size in example.sizes.items():
            splits = [(factor, _even(size, _RANKS))]
            example.calibrate(functools.partial(_joined, example, example.inputs, splits))
        faults = [
            *_faults_of_splits(example, definition.declaration.whole),
            *_faults_of_linearity(example),
        ]
    if faults:
        raise AssertionError(
            f"check_op: the rule of {definition.name} is wrong.\n" + "\n".join(faults)
        )


# Splits


def _faults_of_splits(example: Example, whole: Sequence[str]) -> Iterator[str]:
    """Describe each factor that cannot be split, or else the first pair that cannot."""
    partitions = {factor: _partitions(size) for factor, size in example.sizes.items()}
    wrong = []
    for factor, choices in partitions.items():
        if fault := _first_fault(example, [[(factor, parts)] for parts in choices]):
            wrong.append(factor)
            yield f"The {_describe(factor)} must stay whole. {fault}"
    for pair in () if wrong else itertools.combinations(partitions, 2):
        # Both in the same way, since all combinations would take too long.
        trials = zip(*([(f, parts) for parts in partitions[f]] for f in pair), strict=True)
        if fault := _first_fault(example, trials):
            wrong.append(pair[0])
            yield f"One of two factors must stay whole. {fault}"
            break
    if wrong:
        names = dict.fromkeys([*whole, *(f if isinstance(f, str) else ELLIPSIS for f in wrong)])
        yield f'Mend the function, or give custom_op whole="{"".join(names)}".'
        if ELLIPSIS in names and ELLIPSIS not in whole:
            yield "To keep only some of those dimensions whole, give them letters of their own."


def _partitions(size: int) -> list[list[range]]:
    """Ways to divide a dimension: in two, in three, into one index and the rest, and emptily."""
    indices = range(size)
    return [_even(size, 2), _even(size, 3), [indices[:-1], indices[-1:]], [indices, indices[size:]]]


def _even(size: int, count: int) -> list[range]:
    return [cut(range(size), count, part) for part in range(count)]


def _first_fault(example: Example, trials: Iterable[Sequence[Split]]) -> str | None:
    for splits in trials:
        if problem := example.difference(
            functools.partial(_joined, example, example.inputs, splits)
        ):
            how = " and ".join(
                f"{_describe(factor)} is split into {' + '.join(str(len(part)) for part in parts)}"
                for factor, parts in splits
            )
            is_empty = not all(part for _, parts in splits for part in parts)
            return f"When {how}{', which leaves a shard empty' * is_empty}, {problem}"
    return None


def _describe(factor: Hashable) -> str:
    return (
        f"factor {factor!r}" if isinstance(factor, str) else f"dimension {factor} of '{ELLIPSIS}'"
    )


def _joined(example: Example, inputs: Sequence[HostArray], splits: Sequence[Split]) -> list[Total]:
    """The example's results, put together from those of the shards that `splits` give."""
    if not splits:
        return example.evaluate(inputs)
    (factor, parts), *others = splits

    def shard(array: HostArray, factors: Factors, part: range) -> HostArray:
        return array.take(part, factors.index(factor)) if factor in factors else array

    by_rank = []
    for part in parts:
        pairs = zip(inputs, example.input_factors, strict=True)
        by_rank.append(_joined(example, [shard(*pair, part) for pair in pairs], others))
    return [
        Total.concatenate(shards, factors.index(factor)) if factor in factors else Total.add(shards)
        for factors, *shards in zip(example.result_factors, *by_rank, strict=True)
    ]


# Partial sums


def _faults_of_linearity(example: Example) -> Iterator[str]:
    for group in example.schema.linear:
        if problem := example.difference(functools.partial(_added, example, group)):
            alone = len(group) == 1
            which = f"operand {group[0]} alone" if alone else f"operands {group} together"
            yield (
                f"It is not linear in {which}. On the addends of a partial sum, {problem}\n"
                f"Remove {group[0] if alone else group} from linear=."
            )
            if len(example.schema.operands) > 1:
                yield "A product has linear=(0, 1), and a sum has linear=[(0, 1)]."


def _added(example: Example, group: Sequence[int]) -> list[Total | None]:
    """The example's results when the operands in `group` are partial sums."""
    generator = np.random.default_rng(0)
    addends = [
        _addends(array, generator) if index in group else [array] * _RANKS
        for index, array in enumerate(example.inputs)
    ]
    by_rank = [example.evaluate(inputs) for inputs in zip(*addends, strict=True)]
    # Backward adds up a partial sum before it computes that operand's own gradient.
    return [
        None if operand in group else Total.add(shards)
        for operand, *shards in zip(example.result_operands, *by_rank, strict=True)
    ]


def _addends(array: HostArray, generator: np.random.Generator) -> list[HostArray]:
    """Arrays whose sum is `array`, with values of both signs and of about its magnitude."""
    if array.dtype == bool:
        owners = generator.integers(_RANKS, size=array.shape)
        return [array & (owners == rank) for rank in range(_RANKS)]
    total = Total.of(array)
    noise = generator.uniform(-2, 2, (_RANKS - 1, *array.shape)) * (total.scale or 1)
    noise = noise.astype(array.dtype)
    rest = total.values - noise.sum(0, total.values.dtype)
    return [*noise, np.asarray(rest).astype(array.dtype)]
