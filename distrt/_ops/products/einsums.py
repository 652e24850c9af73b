"""`einsum` and `tensordot`, as a series of products of two tensors."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._ops.arguments import integers, normalize_dim, tensor_argument
from distrt._ops.products.contraction import LABELS, UNIT, Contract, Terms, mismatched_dtypes
from distrt._ops.reductions.sums import total

Shape = tuple[int, ...]

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
#: For the dimensions that an ellipsis stands for. None of them is a letter that users may write.
_ELLIPSIS_LABELS = LABELS[64:]


class Operand(NamedTuple):
    """What is done to one operand before the products, and its labels after that."""

    #: Pairs of dimensions, each of which is replaced by its diagonal, as the last dimension.
    diagonals: tuple[tuple[int, int], ...]
    summed: tuple[int, ...]
    term: str


class Step(NamedTuple):
    """Takes two tensors out of the list, and appends their product."""

    first: int
    second: int
    terms: Terms


class Program(NamedTuple):
    """A compiled einsum: how to prepare each operand, the products, and the result's labels."""

    operands: list[Operand]
    steps: list[Step]
    out: str


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """One label for each dimension of each operand, and of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    for term in (*terms, output):
        if not _TERM.fullmatch(term):
            raise RuntimeError(
                f"einsum: {term!r} in {equation!r} must be letters, with at most one '...'."
            )
    if len(terms) != len(shapes):
        raise RuntimeError(
            f"einsum: {equation!r} has {len(terms)} operands, but {len(shapes)} were given."
        )
    spans = []
    for term, shape in zip(terms, shapes, strict=True):
        spans.append(len(shape) - len(term.replace("...", "")))
        if spans[-1] < 0 or (spans[-1] and "..." not in term):
            raise RuntimeError(
                f"einsum: {term!r} in {equation!r} does not fit an operand of shape {shape}."
            )
    dots = _ELLIPSIS_LABELS[: max(spans)]
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    for letter in output.replace("...", ""):
        if letter not in inputs or output.count(letter) > 1:
            raise RuntimeError(
                f"einsum: the output subscript {letter} of {equation!r} must appear in an operand, "
                "and only once in the output."
            )
    spelled = [
        term.replace("...", dots[len(dots) - span :])
        for term, span in zip(terms, spans, strict=True)
    ]
    return spelled, output.replace("...", dots)


def _sizes(op: str, terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    """Each label's size. A size of 1 broadcasts between operands, but not within one."""
    sizes = {UNIT: 1}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != shape[term.index(label)]:
                what = f"the subscript {label}" if label in _LETTERS else "'...'"
                raise RuntimeError(
                    f"{op}: the sizes of {what} differ in the shapes {', '.join(map(str, shapes))}."
                )
    return sizes


def _simplified(term: str, needed: str) -> Operand:
    """Takes the diagonals of repeated labels, and sums over the labels that are not `needed`."""
    diagonals = []
    while repeated := [label for label in term if label != UNIT and term.count(label) > 1]:
        label = repeated[0]
        first = term.index(label)
        diagonals.append((first, term.index(label, first + 1)))
        term = term.replace(label, "", 2) + label
    summed = tuple(dim for dim, label in enumerate(term) if label != UNIT and label not in needed)
    kept = "".join(label for dim, label in enumerate(term) if dim not in summed)
    return Operand(tuple(diagonals), summed, kept)


def _steps(terms: list[str], out: str, sizes: dict[str, int]) -> list[Step]:
    """Order the products greedily: each step takes the pair that adds the least memory."""

    def step(first: int, second: int) -> Step:
        a, b = terms[first], terms[second]
        if len(terms) == 2:
            return Step(first, second, Terms(a, b, out))
        needed = out + "".join(t for at, t in enumerate(terms) if at not in (first, second))
        shared = [label for label in a if label in b]
        labels = dict.fromkeys([*shared, *a, *b])
        kept = "".join(label for label in labels if label != UNIT and label in needed)
        return Step(first, second, Terms(a, b, kept))

    def growth(candidate: Step) -> int:
        a, b, product = (math.prod(map(sizes.__getitem__, term)) for term in candidate.terms)
        return product - a - b

    steps = []
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        best = min(itertools.starmap(step, pairs), key=growth)
        del terms[best.second], terms[best.first]
        terms.append(best.terms.out)
        steps.append(best)
    return steps


def _compile(op: str, terms: list[str], out: str, shapes: Sequence[Shape]) -> Program:
    sizes = _sizes(op, terms, shapes)
    terms = [
        "".join(label if size == sizes[label] else UNIT for label, size in zip(*pair, strict=True))
        for pair in zip(terms, shapes, strict=True)
    ]
    operands = [
        _simplified(term, out + "".join(terms[:at] + terms[at + 1 :]))
        for at, term in enumerate(terms)
    ]
    return Program(operands, _steps([operand.term for operand in operands], out, sizes), out)


@functools.lru_cache(maxsize=1024)
def _einsum_program(equation: str, shapes: tuple[Shape, ...]) -> Program:
    return _compile("einsum", *_parse(equation, shapes), shapes)


def _run(op: str, program: Program, operands: Sequence[Tensor]) -> Tensor:
    tensors = []
    for tensor, (diagonals, summed, _) in zip(operands, program.operands, strict=True):
        dtype = tensor.dtype
        for first, second in diagonals:
            tensor = tensor.diagonal(0, first, second)
        if summed:
            tensor = total(tensor, summed, keepdim=False)
            # As in `sum`, a lone integer operand gives int64.
            tensor = convert(op, tensor, dtype if program.steps or dtype._is_half else None)
        tensors.append(tensor)
    if not program.steps:
        return tensors[0].permute([program.operands[0].term.index(each) for each in program.out])
    for first, second, terms in program.steps:
        b, a = tensors.pop(second), tensors.pop(first)
        if a.dtype is not b.dtype and not terms.summed():
            dtype = dtypes.promote_types(a.dtype, b.dtype)
            a, b = convert(op, a, dtype), convert(op, b, dtype)
        tensors.append(apply(Contract, a, b, None, labels=terms))
    return tensors[0]


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The equation and operands for `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def term(sublist: Sequence[Any]) -> str:
        if not isinstance(sublist, list | tuple) or not all(
            each is ... or (isinstance(each, int) and 0 <= each < len(_LETTERS)) for each in sublist
        ):
            raise ValueError(
                "einsum: pass an equation first, or after each operand a list of subscripts from "
                f"0 to {len(_LETTERS) - 1}."
            )
        return "".join("..." if each is ... else _LETTERS[each] for each in sublist)

    paired = len(arguments) // 2 * 2
    output = "".join(f"->{term(sublist)}" for sublist in arguments[paired:])
    return ",".join(map(term, arguments[1:paired:2])) + output, arguments[:paired:2]


@autocast_as(Autocast.LOW)
def _einsum(equation: str, *operands: Tensor) -> Tensor:
    shapes = tuple([tensor_argument("einsum", x, "each operand")._spec.shape for x in operands])
    return _run("einsum", _einsum_program(equation, shapes), operands)


def einsum(*args: Any) -> Tensor:
    """`einsum(equation, *operands)`: products, summed over the subscripts that the output lacks.

    Operands that are split along the same subscript, such as a batch or a head, do not move.

    >>> flow.einsum("bij,bjk->bik", flow.ones(5, 2, 3), flow.ones(5, 3, 4)).shape
    distrt.Size([5, 2, 4])
    """
    if len(args) < 2:
        raise ValueError("einsum: pass an equation and at least one operand.")
    equation, operands = (args[0], args[1:]) if isinstance(args[0], str) else _from_sublists(args)
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = operands[0]
    return _einsum(equation, *operands)


@functools.lru_cache(maxsize=1024)
def _tensordot_program(a: Shape, b: Shape, a_dims: Shape, b_dims: Shape) -> Program:
    left, right = list(LABELS[: len(a)]), list(LABELS[len(a) : len(a) + len(b)])
    free = left + right
    pairs = [
        (normalize_dim("tensordot", first, len(a)), normalize_dim("tensordot", second, len(b)))
        for first, second in zip(a_dims, b_dims, strict=False)
    ]
    distinct = {len(set(side)) for side in zip(*pairs, strict=True)}
    if (
        {len(a_dims), len(b_dims), *distinct} != {len(pairs)}
        or (pairs and not (a and b))
        or any(a[i] != b[j] and 1 not in (a[i], b[j]) for i, j in pairs)
    ):
        raise RuntimeError(
            f"tensordot: the dimensions {a_dims} of the shape {a} do not match the dimensions "
            f"{b_dims} of the shape {b}. They must be distinct, and pairwise of the same size."
        )
    for first, second in pairs:
        free.remove(left[first])
        free.remove(right[second])
        right[second] = left[first]
    return _compile("tensordot", ["".join(left), "".join(right)], "".join(free), (a, b))


@autocast_as(Autocast.WIDEST)
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """The product summed over `a`'s last and `b`'s first `dims` dimensions, or over two lists.

    >>> flow.tensordot(flow.ones(2, 3), flow.ones(4, 3), ([1], [1])).shape
    distrt.Size([2, 4])
    """
    op = "tensordot"
    shapes = tensor_argument(op, a, "a")._spec.shape, tensor_argument(op, b, "b")._spec.shape
    if isinstance(dims, int) and 0 <= dims <= min(a.ndim, b.ndim):
        dims = [tuple(range(-dims, 0)), tuple(range(dims))]
    if not isinstance(dims, list | tuple) or len(dims) != 2:
        raise RuntimeError(
            f"{op}: dims must be two lists of dimensions, or a count from 0 to "
            f"{min(a.ndim, b.ndim)}, not {dims!r}."
        )
    if a.dtype is not b.dtype:
        raise mismatched_dtypes(op, a.dtype, b.dtype)
    program = _tensordot_program(*shapes, integers(op, [dims[0]]), integers(op, [dims[1]]))
    return _run(op, program, (a, b))
