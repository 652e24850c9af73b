"""Sharding rules, with which an op declares how its work can be divided among ranks.

A rule labels the dimensions of the operands and the outputs, as einsum does. The labels are called
*factors*. From the rule follow the op's *signatures*: the sbps with which each rank along a mesh
axis can run the kernel on its own shards, without communication. For a matrix product:

>>> rule = Rule.parse("mk,kn->mn", linear=EITHER)
>>> from distrt._layout.sbp import describe
>>> for each in BoundRule(rule, [(4, 6), (6, 8)], [(4, 8)]).signatures():
...     print(describe(each.operands), "->", describe(each.outputs), each.factor)
(B, B) -> B None
(S0, B) -> S0 m
(S1, S0) -> P k
(B, S1) -> S1 n
(P, B) -> P None
(B, P) -> P None

The first signature is legal for every op. The next three each split one factor, and the last two
come from `linear`. `solver.py` picks one signature for each mesh axis.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from distrt._layout.formula import UNNAMED, Formula, Term
from distrt._layout.sbp import B, P, Sbp, split

#: One factor per dimension. None marks a dimension that the kernel needs whole.
Factors = Sequence[Hashable | None]
Shape = tuple[int, ...]

#: `linear=` for an op that is linear in its first operand.
FIRST = ((0,),)
#: `linear=` for a product: linear in either of two operands while the other is fixed.
EITHER = ((0,), (1,))


@dataclass(frozen=True)
class Signature:
    """One way to run an op along one mesh axis: an sbp for each operand and each output."""

    operands: tuple[Sbp, ...]
    outputs: tuple[Sbp, ...]
    #: The factor that is split, if any.
    factor: Hashable | None = None


@dataclass(frozen=True)
class Rule:
    """An op's sharding rule: a factor for each dimension of its operands and outputs.

    Splitting a factor splits every dimension that has it. An operand that lacks the factor is
    broadcast, and an output that lacks it is a partial sum. A dimension of size 1 that is broadcast
    against a longer one counts as lacking its factor. Trailing operands that the rule leaves out
    are never split, and neither are numbers and None.

    One factor may label dimensions of different sizes, such as heads and channels. It is then split
    only into a number of shards that divides all the sizes, so that the shards correspond.
    """

    operands: Sequence[Factors]
    outputs: Sequence[Factors]
    #: Groups of operands in which the op is linear. If all operands of a group are partial sums and
    #: the rest are broadcast, the outputs are partial sums. `a + b` has `[(0, 1)]`, and `a * b` has
    #: `[(0,), (1,)]`.
    linear: Sequence[Sequence[int]] = ()
    #: Operands that are added to the result, such as a bias. If the output is a partial sum, they
    #: are made partial too. Otherwise every rank would add them.
    addends: Sequence[int] = ()
    #: Factors that may be split only by mesh axes of exactly these sizes. An op that gives one
    #: result per shard uses this, since its output's shape depends on the number of shards.
    cut_as: Mapping[Hashable, tuple[int, ...]] = field(default_factory=dict)
    #: The sbp that the first output should have, if that costs no extra transfer. A backward op
    #: uses this to split a gradient like its tensor when no operand is split that way.
    prefer: Sequence[Sbp] = ()
    #: Operands that keep their splits, even if moving them would take fewer bytes.
    pinned: Sequence[int] = ()

    @classmethod
    def parse(
        cls,
        formula: str,
        *ndims: int,
        whole: Container[str] = (),
        linear: Sequence[Sequence[int]] = (),
        addends: Sequence[int] = (),
        prefer: Sequence[Sbp] = (),
    ) -> Rule:
        """Build a rule from a formula such as "...mk,...kn->...mn".

        A letter is a factor, and "_" is a dimension that must not be split. "..." stands for an
        operand's remaining dimensions, aligned at the right as in broadcasting. In an output it
        stands for the longest of those. `ndims` gives the operands' numbers of dimensions, which
        only "..." needs. The letters in `whole`, or "...", are not split either.

        >>> Rule.parse("..._->...", 3).operands
        [(-2, -1, None)]
        """
        parsed = Formula(formula)
        spans, longest = parsed.spans(ndims)

        def factors(term: Term, span: int) -> Factors:
            return tuple(
                None if label.name == UNNAMED or label.name in whole else factor
                for factor, label in term.expanded(span)
            )

        return cls(
            [factors(term, span) for term, span in zip(parsed.operands, spans, strict=True)],
            [factors(term, longest) for term in parsed.outputs],
            linear=linear,
            addends=addends,
            prefer=prefer,
        )

    @classmethod
    def elementwise(
        cls,
        *ndims: int,
        whole: Iterable[int] = (),
        outputs: int = 1,
        linear: Sequence[Sequence[int]] = (),
        prefer: Sequence[Sbp] = (),
    ) -> Rule:
        """The rule for operands that broadcast together. Dimensions in `whole` are not split."""
        ndim = max(ndims)
        unsplit = set(whole)
        factors = tuple(None if dim in unsplit else dim for dim in range(ndim))
        operands = [factors[ndim - count :] for count in ndims]
        return cls(operands, [factors] * outputs, linear=linear, prefer=prefer)


#: The rule of an op that cannot be sharded: all its operands are broadcast.
WHOLE = Rule((), ())


class BoundRule:
    """A rule applied to concrete shapes, which can list its signatures.

    An operand that is not a tensor has the shape None.
    """

    def __init__(
        self, rule: Rule, operand_shapes: Sequence[Shape | None], output_shapes: Sequence[Shape]
    ) -> None:
        self.rule = rule
        self._operand_shapes = operand_shapes
        self._sizes: dict[Hashable, set[int]] = {}
        operands = _sized(rule.operands, operand_shapes)
        self._outputs = _sized(rule.outputs, output_shapes)
        for dims in (*operands, *self._outputs):
            for factor, (_, size) in dims.items():
                self._sizes.setdefault(factor, set()).add(size)
        for factor, sizes in self._sizes.items():
            if len(sizes) > 1 and factor not in rule.cut_as and self._only_operands_have_1(factor):
                sizes.discard(1)
        self._operands = [
            {factor: dim for factor, dim in dims.items() if dim[1] in self._sizes[factor]}
            for dims in operands
        ]

    def _only_operands_have_1(self, factor: Hashable) -> bool:
        return not any(dims[factor][1] == 1 for dims in self._outputs if factor in dims)

    def signatures(self) -> list[Signature]:
        """Every signature for one mesh axis. The first is all-broadcast."""
        count = len(self._operands)
        found = [Signature((B,) * count, (B,) * len(self._outputs))]
        for factor in self._sizes:
            outputs = tuple(split(d[factor][0]) if factor in d else P for d in self._outputs)
            operands = tuple(
                split(dims[factor][0]) if factor in dims else self._lacking(index, outputs[0])
                for index, dims in enumerate(self._operands)
            )
            found.append(Signature(operands, outputs, factor))
        for group in self.rule.linear:
            operands = tuple(
                P if index in group else self._lacking(index, P) for index in range(count)
            )
            found.append(Signature(operands, (P,) * len(self._outputs)))
        return found

    def _lacking(self, index: int, output: Sbp) -> Sbp:
        is_addend = index in self.rule.addends and self._operand_shapes[index] is not None
        return P if output is P and is_addend else B

    def sizes_of(self, factor: Hashable) -> set[int]:
        """The sizes of the dimensions that have `factor`."""
        return self._sizes[factor]

    @property
    def iterations(self) -> int:
        """The product of the factors' sizes: for a matrix product, its multiplications."""
        return math.prod(max(sizes) for sizes in self._sizes.values())

    def busiest_share(self, choice: Sequence[Signature], mesh_shape: Shape) -> float:
        """The fraction of the op's work that `choice` gives to the rank with the largest shards."""
        return math.prod(
            _largest_share(max(self._sizes[factor]), math.prod(cuts))
            for factor, cuts in _cuts(choice, mesh_shape).items()
        )

    def allows(self, choice: Sequence[Signature], mesh_shape: Shape) -> bool:
        """Whether `choice`, one signature per mesh axis, gives shards that correspond."""
        for factor, cuts in _cuts(choice, mesh_shape).items():
            sizes = self._sizes[factor]
            if factor in self.rule.cut_as:
                if cuts != self.rule.cut_as[factor]:
                    return False
            elif len(sizes) > 1 and any(size % math.prod(cuts) for size in sizes):
                return False
        return True


def _largest_share(size: int, parts: int) -> float:
    """The fraction of a dimension that is in the largest of its `parts` shards."""
    return math.ceil(size / parts) / size if size else 1 / parts


def _cuts(choice: Sequence[Signature], mesh_shape: Shape) -> dict[Hashable, tuple[int, ...]]:
    """For each factor that `choice` splits, the sizes of the mesh axes that split it."""
    cuts: dict[Hashable, tuple[int, ...]] = {}
    for signature, size in zip(choice, mesh_shape, strict=True):
        if signature.factor is not None:
            cuts[signature.factor] = (*cuts.get(signature.factor, ()), size)
    return cuts


def _sized(
    terms: Sequence[Factors], shapes: Sequence[Shape | None]
) -> list[dict[Hashable, tuple[int, int]]]:
    """For each tensor, the (dimension, size) of each of its factors."""
    result: list[dict[Hashable, tuple[int, int]]] = [{} for _ in shapes]
    for dims, term, shape in zip(result, terms, shapes, strict=False):
        if shape is not None:
            for dim, (factor, size) in enumerate(zip(term, shape, strict=True)):
                if factor is not None:
                    dims[factor] = (dim, size)
    return result
