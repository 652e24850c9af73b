"""Checks the arguments of `custom_op`, and works out a call's outputs and sharding rule."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from distrt._core.dispatch.op import Result
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.formula import ELLIPSIS, UNNAMED, Formula, Label, Term
from distrt._layout.rule import Factors, Rule
from distrt._layout.spec import Spec, common_dtype

_OP = "custom_op"


class Schema(NamedTuple):
    """The sharding rule and the outputs of one call, in a form that can be an op's attribute.

    A dimension of size 1 that is broadcast has no factor here.
    """

    operands: tuple[Factors, ...]
    outputs: tuple[Factors, ...]
    linear: tuple[tuple[int, ...], ...]
    results: tuple[Result, ...]

    def of_backward(
        self, operands: Sequence[Spec], used: Sequence[int], needed: Sequence[int]
    ) -> Schema:
        """The schema of (operands, gradients of the `used` outputs) -> the `needed` gradients.

        It is not taken to be linear in the outputs' gradients, since a Function may clip them.
        """
        return Schema(
            (*self.operands, *(self.outputs[index] for index in used)),
            tuple(self.operands[index] for index in needed),
            tuple(group for group in self.linear if set(group).isdisjoint(needed)),
            tuple(Result(operands[index].shape, operands[index].dtype) for index in needed),
        )


class Declaration:
    """The arguments of `custom_op`. The constructor raises if they do not fit together."""

    def __init__(self, rule: str, linear: Any, whole: Any, dtype: Any) -> None:
        if not isinstance(rule, str):
            raise TypeError(
                f'{_OP}: the rule must be a string, as in @flow.custom_op("bn,n->b"), not '
                f"{type(rule).__name__}."
            )
        self.formula = Formula(rule, _OP)
        #: The letters that are never split, and perhaps "...".
        self.whole = _whole_names(self.formula, whole)
        _check_labels(self.formula, self.whole)
        self.linear = _linear_groups(self.formula, linear)
        #: Each output's dtype, or None for the operands' promoted one.
        self.dtypes = _output_dtypes(self.formula, dtype)


def _whole_names(formula: Formula, whole: Any) -> list[str]:
    if isinstance(whole, Collection) and all(isinstance(name, str) for name in whole):
        whole = "".join(whole)
    if not isinstance(whole, str):
        raise TypeError(f'{_OP}: whole must be a string of factors, as in "nk", not {whole!r}.')
    names = [name for name in whole.replace(ELLIPSIS, "") if name not in ", "]
    names += [ELLIPSIS] * (ELLIPSIS in whole)
    known = [label for term in formula.operands for label in term.labels]
    for name in names:
        if all(name != label.name for label in known):
            raise formula.error(
                f"whole={whole!r} names {name!r}, which is none of the operands' factors.",
                *[label.at for label in known] or [0],
            )
    return names


def _check_labels(formula: Formula, whole: Sequence[str]) -> None:
    for term in (*formula.operands, *formula.outputs):
        for name, at in term.labels:
            if term.names.count(name) > 1 and name not in (UNNAMED, *whole):
                raise formula.error(
                    f"the factor {name!r} is repeated, but only one dimension of a tensor can be "
                    f"split for it. Add it to whole=, or use another letter.",
                    at,
                    *(label.at for label in term.labels if label.name == name),
                )
    known = {name for term in formula.operands for name in term.names} - {UNNAMED}
    for name, at in (label for term in formula.outputs for label in term.labels):
        if name not in known:
            raise formula.error(
                f"the size of the output's {name!r} is unknown, since no operand has that factor.",
                at,
            )


def _linear_groups(formula: Formula, linear: Any) -> tuple[tuple[int, ...], ...]:
    def listed(value: Any) -> tuple[Any, ...]:
        return tuple(value) if isinstance(value, Collection) else (value,)

    groups, count = tuple(map(listed, listed(linear))), len(formula.operands)
    for group in groups:
        are_positions = all(type(each) is int and 0 <= each < count for each in group)
        if not (group and are_positions and len(set(group)) == len(group)):
            raise formula.error(
                f"linear={linear!r} must hold positions of operands, from 0 to {count - 1}, or "
                "tuples of distinct ones. A product has (0, 1), and a sum has [(0, 1)].",
                *(term.at for term in formula.operands),
            )
    return groups


def _output_dtypes(formula: Formula, dtype: Any) -> list[DType | None]:
    count = len(formula.outputs)
    given = dtype if isinstance(dtype, tuple | list) else [dtype] * count
    if len(given) != count:
        raise formula.error(
            f"dtype must be one dtype, or one dtype for each output, not {len(given)} for {count}.",
            *(term.at for term in formula.outputs),
        )
    return [None if each is None else dtypes.checked(_OP, each) for each in given]


@functools.lru_cache(maxsize=4096)
def schema_of(name: str, declaration: Declaration, *operands: Spec) -> Schema:
    """The schema of a call to the op `name`. Raises if the operands do not fit its rule."""
    formula = Formula(declaration.formula.text, name)
    _check_ndims(formula, operands)
    ndims = [spec.ndim for spec in operands]
    spans, longest = formula.spans(ndims)
    dims = [term.expanded(span) for term, span in zip(formula.operands, spans, strict=True)]
    sizes = _sizes(formula, dims, operands)
    rule = Rule.parse(formula.text, *ndims, whole=declaration.whole)
    promoted = common_dtype(operands)

    def unless_broadcast(factors: Factors, spec: Spec) -> Factors:
        pairs = zip(factors, spec.shape, strict=True)
        return tuple(factor if sizes.get(factor) == size else None for factor, size in pairs)

    def result(term: Term, dtype: DType | None) -> Result:
        shape = tuple(sizes[factor] for factor, _ in term.expanded(longest))
        return Result(shape, dtype or promoted)

    return Schema(
        tuple(map(unless_broadcast, rule.operands, operands)),
        tuple(rule.outputs),
        declaration.linear,
        tuple(map(result, formula.outputs, declaration.dtypes)),
    )


def _check_ndims(formula: Formula, operands: Sequence[Spec]) -> None:
    terms = formula.operands
    if len(operands) != len(terms):
        raise formula.error(
            f"the rule has {_counted(len(terms), 'operand')}, but the call has "
            f"{_counted(len(operands), 'tensor')}. Only tensors count as operands.",
            terms[min(len(operands), len(terms) - 1)].at,
            kind=TypeError,
        )
    for index, (term, spec) in enumerate(zip(terms, operands, strict=True)):
        is_open = ELLIPSIS in term.names
        if spec.ndim < term.min_ndim or (spec.ndim > term.min_ndim and not is_open):
            raise formula.error(
                f"operand {index} has the shape {spec.shape}, but the rule gives it "
                f"{'at least ' * is_open}{_counted(term.min_ndim, 'dimension')}.",
                *[label.at for label in term.labels] or [term.at],
                kind=RuntimeError,
            )


def _sizes(
    formula: Formula, dims: Sequence[Sequence[tuple[Hashable, Label]]], operands: Sequence[Spec]
) -> dict[Hashable, int]:
    """The size of each factor. As in einsum, a size of 1 is broadcast against any other."""
    found: dict[Hashable, tuple[int, int, Label]] = {}
    for index, spec in enumerate(operands):
        for (factor, label), size in zip(dims[index], spec.shape, strict=True):
            known, other, other_label = found.get(factor, (1, index, label))
            if known == 1:
                found[factor] = size, index, label
            elif size not in (1, known) and label.name != UNNAMED:
                raise formula.error(
                    f"{label.name!r} has the size {known} in operand {other}, of shape "
                    f"{operands[other].shape}, but {size} in operand {index}, of shape "
                    f"{spec.shape}.",
                    other_label.at,
                    label.at,
                    kind=RuntimeError,
                )
    return {factor: entry[0] for factor, entry in found.items()}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
