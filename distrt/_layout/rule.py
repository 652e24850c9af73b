"""Sharding rules: the ways in which an op's work may be divided along one mesh axis."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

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
    """One sbp for each operand and each output, on one mesh axis."""

    operands: tuple[Sbp, ...]
    outputs: tuple[Sbp, ...]
    #: The factor that is split, if any.
    factor: Hashable | None = None


@dataclass(frozen=True)
class Rule:
    """Names the factors of each operand's and each output's dimensions, as einsum does.

    Splitting a factor splits every dimension that has it. An operand that lacks the factor is
    broadcast, and an output that lacks it is a partial sum. A dimension of size 1 that is
    broadcast against a longer one counts as lacking its factor. Operands that are not listed at
    the end, or that are numbers or None, are needed whole.

    One factor may name dimensions of different sizes (heads and channels, say). It is then split
    only into counts that divide all of them, so that their pieces correspond.
    """

    operands: Sequence[Factors]
    outputs: Sequence[Factors]
    #: Groups of operands. If all of a group are partial sums and the rest are broadcast, the
    #: outputs are partial sums.
    linear: Sequence[Sequence[int]] = ()
    #: Operands that are added to the result, such as a bias. Where the output is a partial sum they
    #: are made one too, so that they count once.
    addends: Sequence[int] = ()
    #: Factors that may be split only by mesh axes of exactly these sizes.
    cut_as: Mapping[Hashable, tuple[int, ...]] = field(default_factory=dict)
    #: The sbp that the first output should have if it costs no transfer. A gradient uses this to
    #: come out split like its tensor, when no operand says so.
    prefer: Sequence[Sbp] = ()

    @classmethod
    def parse(
        cls,
        formula: str,
        *ndims: int,
        linear: Sequence[Sequence[int]] = (),
        addends: Sequence[int] = (),
        prefer: Sequence[Sbp] = (),
    ) -> Rule:
        """A rule such as "...mk,...kn->...mn", for operands with `ndims` dimensions.

        "_" is a dimension that is needed whole. "..." stands for the remaining dimensions, aligned
        at the right, and in an output for the longest such stretch.
        """
        operands, outputs = (side.split(",") for side in formula.split("->"))
        spans = [ndim - len(term.replace("...", "")) for term, ndim in zip(operands, ndims)]  # noqa: B905
        spans += [0] * (len(operands) - len(spans))
        longest = max(
            (n for term, n in zip(operands, spans, strict=True) if "..." in term), default=0
        )

        def factors(term: str, span: int) -> Factors:
            before, dots, after = term.partition("...")
            middle = range(-span, 0) if dots else ()
            return tuple(None if name == "_" else name for name in (*before, *middle, *after))

        return cls(
            [factors(term, span) for term, span in zip(operands, spans, strict=True)],
            [factors(term, longest) for term in outputs],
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
        """Operands broadcast against each other, and the dimensions `whole` are not split."""
        ndim = max(ndims)
        unsplit = set(whole)
        factors = tuple(None if dim in unsplit else dim for dim in range(ndim))
        operands = [factors[ndim - count :] for count in ndims]
        return cls(operands, [factors] * outputs, linear=linear, prefer=prefer)


#: The rule of an op that needs all its operands whole.
WHOLE = Rule((), ())


class BoundRule:
    """A rule for particular shapes. The shape of an operand that is not a tensor is None."""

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

    def allows(self, choice: Sequence[Signature], mesh_shape: Shape) -> bool:
        """Whether one signature per mesh axis cuts every factor into corresponding pieces."""
        parts: dict[Hashable, tuple[int, ...]] = {}
        for signature, size in zip(choice, mesh_shape, strict=True):
            if signature.factor is not None:
                parts[signature.factor] = (*parts.get(signature.factor, ()), size)
        for factor, cuts in parts.items():
            sizes = self._sizes[factor]
            if factor in self.rule.cut_as:
                if cuts != self.rule.cut_as[factor]:
                    return False
            elif len(sizes) > 1 and any(size % math.prod(cuts) for size in sizes):
                return False
        return True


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
