"""Sharding propagation: chooses the sbps in which an op runs.

A candidate has one of the rule's signatures for each mesh axis. `solve` prices the transfers that
would bring the operands to each candidate and the work of its busiest rank, and takes the cheapest.
Every rank gets the same answer, because it depends only on global metadata.

In this product both operands are split by rows, which no signature allows. Gathering the small
second operand is cheapest:

>>> from distrt._layout.rule import Rule
>>> from distrt._layout.sbp import describe, split
>>> rule = BoundRule(Rule.parse("mk,kn->mn"), [(1000, 8), (8, 8)], [(1000, 8)])
>>> operands = [Operand((split(0),), nbytes=32000), Operand((split(0),), nbytes=256)]
>>> solution = solve(rule, operands, output_nbytes=[32000], mesh_shape=(2,))
>>> [describe(sbp) for sbp in solution.operands], describe(solution.outputs[0])
(['S0', 'B'], 'S0')
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distrt._layout.redistribution import moving_axes
from distrt._layout.rule import BoundRule, Signature
from distrt._layout.sbp import B, P, Sbp

#: The fixed cost of starting a transfer, expressed in bytes.
_LATENCY = 4096
#: The bytes that a rank reads or writes, and the multiplications that it does, in the time that it
#: takes to receive one byte.
_LOCAL_BYTES, _MULTIPLICATIONS = 4, 128

#: One sbp per mesh axis.
NdSbp = tuple[Sbp, ...]


@dataclass(frozen=True)
class Operand:
    """An operand's current sbp and its global size."""

    sbp: NdSbp
    nbytes: int
    #: False if the op casts the operand in a way that needs a partial sum reduced first.
    may_stay_partial: bool = True


@dataclass(frozen=True)
class Solution:
    """The sbps in which an op takes its operands and gives its outputs."""

    operands: tuple[NdSbp, ...]
    outputs: tuple[NdSbp, ...]
    #: The signature of each mesh axis.
    signatures: Sequence[Signature]


def candidates(rule: BoundRule, mesh_shape: tuple[int, ...]) -> Iterator[Solution]:
    """Every legal combination of one signature per mesh axis."""
    choice: Sequence[Signature]
    for choice in itertools.product(rule.signatures(), repeat=len(mesh_shape)):
        if rule.allows(choice, mesh_shape):
            yield Solution(
                tuple(zip(*(signature.operands for signature in choice), strict=True)),
                tuple(zip(*(signature.outputs for signature in choice), strict=True)),
                choice,
            )


def solve(
    rule: BoundRule,
    operands: Sequence[Operand],
    output_nbytes: Sequence[int],
    mesh_shape: tuple[int, ...],
) -> Solution:
    """The cheapest candidate. Operands that already fit one, or fit once sliced, never move.

    Ties go to the rule's preferred output, then to the fewest changed sbps, then to the fewest
    splits.
    """
    # An axis of one rank is priced as two, so that a program gets the same sbps on one rank as on
    # several.
    priced = tuple(max(size, 2) for size in mesh_shape)

    # The time that one rank would take for the whole op, in bytes received.
    all_bytes = sum(operand.nbytes for operand in operands) + sum(output_nbytes)
    work = all_bytes / _LOCAL_BYTES + rule.iterations / _MULTIPLICATIONS
    # Only the mesh axes that already split an operand are expected to divide the work. Otherwise a
    # split that the program did not ask for would win.
    is_split = [any(o.sbp[axis]._dim is not None for o in operands) for axis in range(len(priced))]
    dividing = tuple(size if flag else 1 for size, flag in zip(priced, is_split, strict=True))

    def cost(solution: Solution) -> tuple[float, ...]:
        pairs = list(zip(operands, solution.operands, strict=True))
        busiest = rule.busiest_share(solution.signatures, dividing)
        imbalance = busiest * _shard_count(solution, dividing)
        total = sum(_transfer_cost(o.nbytes, o.sbp, sbp, priced, imbalance) for o, sbp in pairs)
        if total:
            # The other ranks wait while the busiest does more than an even share.
            total += work * (busiest - 1 / math.prod(dividing))
            # A partial output is charged for the all-reduce that it will need later.
            for nbytes, sbp in zip(output_nbytes, solution.outputs, strict=True):
                total += _transfer_cost(nbytes, sbp, tuple(B if s is P else s for s in sbp), priced)
        unpreferred = sum(
            wanted._dim is not None and actual is not wanted
            for wanted, actual in zip(rule.rule.prefer, solution.outputs[0], strict=False)
        )
        changes = [sum(a is not b for a, b in zip(o.sbp, sbp, strict=True)) for o, sbp in pairs]
        splits = sum(entry._dim is not None for sbp in solution.operands for entry in sbp)
        return (total, unpreferred, sum(changes), splits, *changes)

    def reachable(solution: Solution) -> bool:
        # No operand is made partial to fit, except a bias. That is free now, but costs a reduction
        # later.
        return all(
            wanted is not P or (held is P and operand.may_stay_partial)
            for index, (operand, sbp) in enumerate(zip(operands, solution.operands, strict=True))
            if index not in rule.rule.addends
            for held, wanted in zip(operand.sbp, sbp, strict=True)
        )

    def keeps_pinned(solution: Solution) -> bool:
        return all(
            held._dim is None or wanted is held
            for index in rule.rule.pinned
            for held, wanted in zip(operands[index].sbp, solution.operands[index], strict=True)
        )

    return min(filter(keeps_pinned, filter(reachable, candidates(rule, mesh_shape))), key=cost)


def _shard_count(solution: Solution, mesh_shape: tuple[int, ...]) -> int:
    pairs = zip(solution.signatures, mesh_shape, strict=True)
    return math.prod(size for signature, size in pairs if signature.factor is not None)


@functools.lru_cache(maxsize=4096)
def _transfer_cost(
    nbytes: int, source: NdSbp, target: NdSbp, mesh_shape: tuple[int, ...], imbalance: float = 1.0
) -> float:
    """An estimate of the bytes that the busiest rank receives to go from `source` to `target`.

    `imbalance` is the size of the largest new shard over the average.
    """
    moving = moving_axes(source, target, mesh_shape)
    share = nbytes / math.prod(
        size
        for axis, size in enumerate(mesh_shape)
        if axis not in moving and source[axis]._dim is not None
    )
    total = 0.0
    for axis in moving:
        size = mesh_shape[axis]
        if source[axis] is P:
            # A reduce-scatter is priced as an all-reduce. It would leave a split that the program
            # did not ask for, and gathering that later is the other half of the all-reduce.
            factor = 2.0
        elif target[axis] is B:
            factor = 1.0
        else:
            factor = min(imbalance / size, 1.0)
        total += _LATENCY + factor * share * (size - 1) / size
    return total
