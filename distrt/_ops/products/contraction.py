"""`Product`, the op behind every matrix product and its gradients.

A subclass only labels the dimensions, as einsum does: `Terms("mk", "kn", "mn")` is a matrix
product. The output's shape, the sharding rule, the kernel and the gradients all follow from the
labels. `x @ w` reaches this through `Matmul` in `matrices.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import EITHER, Factors, Rule
from distrt._layout.spec import Spec

Shape = tuple[int, ...]

#: The label of a dimension of size 1 that corresponds to no other.
UNIT = "1"
#: Enough labels for the most dimensions that an array can have.
LABELS = "".join(map(chr, range(ord("A"), ord("A") + 128)))
#: Up to this many elements in each operand, a product's time is mostly that of the calls.
_SMALL = 4096


class Terms(NamedTuple):
    """One label per dimension, as in einsum.

    Every label but `UNIT` has one size, and appears once each in two or all three of the terms.
    """

    a: str
    b: str
    out: str

    def summed(self) -> set[str]:
        return set(self.a) - {UNIT, *self.out}


class Arrangement(NamedTuple):
    """The transposes and reshapes that turn the product of two shards into a single `@`."""

    #: Whether the second operand goes on the left.
    is_swapped: bool
    #: Each operand's transpose and then its reshape, or None where there is nothing to do.
    left_order: Shape | None
    left_shape: Shape | None
    right_order: Shape | None
    right_shape: Shape | None
    #: The number of terms in each sum.
    inner: int
    #: The shape of the result of `@`, which is then reshaped and transposed to give the output.
    stacked_shape: Shape
    out_shape: Shape
    out_order: Shape | None

    def matrices(self, a: Array, b: Array) -> tuple[Array, Array]:
        if self.is_swapped:
            a, b = b, a
        if self.left_order:
            a = a.transpose(self.left_order)
        if self.left_shape:
            a = a.reshape(self.left_shape)
        if self.right_order:
            b = b.transpose(self.right_order)
        if self.right_shape:
            b = b.reshape(self.right_shape)
        return a, b

    def takes_as_row(self, bias: Shape) -> bool:
        """Whether a bias of this shape is a row vector, and the product a single matrix."""
        *stack, _, columns = self.stacked_shape
        is_last = self.out_order is None and self.out_shape[-1:] == bias[-1:] == (columns,)
        return is_last and math.prod(bias) == columns and math.prod(stack) == 1


class Product(Op):
    """`a` times `b`, summed over the labels that the result lacks, plus `bias` if given."""

    autocast: ClassVar[Autocast | None] = Autocast.LOW
    keeps_gathered = (0,)

    def terms(self, a: Spec, b: Spec) -> Terms:
        """The labels for these operands. Raises if their shapes do not fit."""
        raise NotImplementedError

    def infer(self, a: Spec | None, b: Spec | None, bias: Spec | None) -> Result:
        if a is None or b is None or any(spec and spec.is_number for spec in (a, b, bias)):
            raise TypeError(f"{self.name}: the operands must be tensors, not numbers or None.")
        terms = self.terms(a, b)
        sizes = dict(zip(terms.a + terms.b, a.shape + b.shape, strict=True))
        shape = tuple(sizes.get(label, 1) for label in terms.out)
        for other in (b, bias):
            if other is not None and other.dtype is not a.dtype:
                raise mismatched_dtypes(self.name, a.dtype, other.dtype)
        if a.dtype is dtypes.bool_ and terms.summed():
            raise NotImplementedError(
                f"{self.name}: bool tensors cannot be multiplied. Convert them with .float()."
            )
        if bias is not None:
            check_addend(self.name, bias.shape, shape)
        return Result(shape, a.dtype)

    def rule(self, a: Spec, b: Spec, bias: Spec | None) -> Rule:
        left, right, out = map(_factors, self.terms(a, b))
        added = () if bias is None else out[len(out) - bias.ndim :]
        pinned = (1,) if _is_sequence_parallel(a, b, left, right) else ()
        return Rule([left, right, added], [out], linear=EITHER, addends=(2,), pinned=pinned)

    def arrangement(self, ctx: KernelContext) -> Arrangement:
        return _arrangement(self, ctx)

    def sums_over_rows(self, ctx: KernelContext) -> bool:
        """Whether all but each operand's last dimension are summed, as in a weight's gradient."""
        a, b, bias = ctx.operands
        assert a is not None and b is not None
        left, right, out = self.terms(a, b)
        is_matrix = sorted(out) == sorted(left[-1:] + right[-1:])
        return bias is None and a.ndim > 1 and left[:-1] == right[:-1] and is_matrix

    def kernel(self, ctx: KernelContext, a: Array, b: Array, bias: Array | None) -> Array:
        out = _multiplier(self, ctx)(a, b)
        if bias is not None:
            out += bias
        return out

    def shortcut(self, ctx: KernelContext) -> Kernel | None:
        a, b, bias = ctx.operands
        assert a is not None and b is not None
        left, right, out = self.terms(a, b)
        if bias or not ctx.backend.on_host or max(a.numel, b.numel) > _SMALL:
            return None
        shared = set(left) & set(right)
        if UNIT in left + right or len(shared) != 1 or not len(left) == len(right) == len(out) == 2:
            return None
        (inner,) = shared
        # `dot` has the least overhead, takes any strides, and reads the absent bias as `out=None`.
        if out[0] in left:
            turn_a, turn_b = left[0] == inner, right[1] == inner
            if not (turn_a or turn_b):
                return ctx.xp.ndarray.dot
            return lambda a, b, _: (a.T if turn_a else a).dot(b.T if turn_b else b)
        turn_b, turn_a = right[0] == inner, left[1] == inner
        return lambda a, b, _: (b.T if turn_b else b).dot(a.T if turn_a else a)

    def grad_a(self, grad: Tensor, b: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(Contract, grad, b, None, labels=_gradient_terms(self, specs[0], specs[1])[0])

    def grad_b(self, grad: Tensor, a: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(Contract, grad, a, None, labels=_gradient_terms(self, specs[0], specs[1])[1])

    def grad_bias(self, grad: Tensor) -> Tensor:
        return grad


class Contract(Product):
    """A product whose caller has chosen the labels, and checked the sizes."""

    name = "einsum"
    labels: Terms

    def terms(self, a: Spec, b: Spec) -> Terms:
        return self.labels


def mismatched_dtypes(op: str, first: DType, second: DType) -> RuntimeError:
    return RuntimeError(
        f"{op}: the operands must have the same dtype, but are {first} and {second}. "
        "Convert one with .to(dtype), or use flow.autocast."
    )


def check_addend(op: str, addend: tuple[int, ...], product: tuple[int, ...]) -> None:
    pairs = zip(reversed(addend), reversed(product), strict=False)
    if len(addend) > len(product) or any(size not in (1, wanted) for size, wanted in pairs):
        raise RuntimeError(
            f"{op}: the added tensor has the shape {addend}, which does not broadcast to the "
            f"product's shape {product}."
        )


def _is_sequence_parallel(a: Spec, b: Spec, left: Factors, right: Factors) -> bool:
    """Whether one mesh axis splits sequences `a` by position, and a weight `b` by output feature.

    The sequences are then gathered whatever their size. Gathering the weight would split the next
    layer's input by position too, and so undo the tensor parallelism that the user has chosen.
    """
    if a.ndim < 3 or b.ndim != 2:
        return False
    dims = [(x._dim, w._dim) for x, w in zip(a.layout.sbp, b.layout.sbp, strict=True)]
    return any(
        x and w is not None and left[x] not in right and right[w] not in left for x, w in dims
    )


def _factors(term: str) -> Factors:
    return [None if label == UNIT else label for label in term]


@functools.lru_cache(maxsize=8192)
def _gradient_terms(op: Product, a: Spec, b: Spec) -> tuple[Terms, Terms]:
    left, right, out = op.terms(a, b)
    return Terms(out, right, left), Terms(out, left, right)


def _arrangement(op: Product, ctx: KernelContext) -> Arrangement:
    first, second = ctx.operands[:2]
    assert first and second and first.local_shape is not None and second.local_shape is not None
    terms = op.terms(first, second)
    sizes = dict(zip(terms.a + terms.b, first.local_shape + second.local_shape, strict=True))
    sizes[UNIT] = 1

    # The result is C-contiguous if the operand that gives its last dimension is on the right.
    free = [
        label for label in terms.out if label != UNIT and (label in terms.a) != (label in terms.b)
    ]
    swapped = bool(free) and free[-1] in terms.a
    left, right = (terms.b, terms.a) if swapped else (terms.a, terms.b)
    columns = _pop_run(free, right)
    rows = _pop_run(free, left)
    stack = [label for label in terms.out if label not in (UNIT, *rows, *columns)]
    # Use the larger operand's order, so that only the smaller one may need a copy to reshape.
    larger = terms.a if first.numel >= second.numel else terms.b
    summed = [label for label in larger if label in terms.summed()]

    made = [*stack, *rows, *columns, *UNIT * terms.out.count(UNIT)]
    return Arrangement(
        swapped,
        *_as_matrices(left, [*stack, rows, summed], sizes),
        *_as_matrices(right, [*stack, summed, columns], sizes),
        inner=math.prod(sizes[label] for label in summed),
        stacked_shape=tuple(math.prod(map(sizes.__getitem__, g)) for g in [*stack, rows, columns]),
        out_shape=tuple(sizes[label] for label in made),
        out_order=_permutation(made, terms.out),
    )


@functools.lru_cache(maxsize=8192)
def _multiplier(op: Product, ctx: KernelContext) -> Callable[[Array, Array], Array]:
    form = op.arrangement(ctx)
    matrices, stacked_shape, out_order = form.matrices, form.stacked_shape, form.out_order
    out_shape = None if form.out_shape == stacked_shape else form.out_shape
    # An outer product is a broadcast multiplication, which is much faster for many small matrices.
    is_outer = form.inner == 1
    compact = ctx.xp.ascontiguousarray

    def multiply(a: Array, b: Array) -> Array:
        a, b = matrices(a, b)
        if is_outer:
            out = ctx.xp.multiply(a, b, out=ctx.xp.empty(stacked_shape, ctx.dtype))
        else:
            # BLAS takes only matrices whose rows or columns are dense, and distinct.
            if min(a.strides[-2:]) != a.itemsize:
                a = compact(a)
            if min(b.strides[-2:]) != b.itemsize:
                b = compact(b)
            out = a @ b
        if out_shape is not None:
            out = out.reshape(out_shape)
        return out.transpose(out_order) if out_order else out

    return multiply


def _pop_run(labels: list[str], term: str) -> str:
    """Remove the labels at the end of `labels` that `term` has, and return them."""
    run = ""
    while labels and labels[-1] in term:
        run = labels.pop() + run
    return run


def _as_matrices(
    term: str, groups: Sequence[Sequence[str]], sizes: dict[str, int]
) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """The transpose, then the reshape, that give an operand one dimension per group of labels."""
    held = [[label for label in group if label in term] for group in groups]
    order = [*(label for group in held for label in group), *UNIT * term.count(UNIT)]
    shape = tuple(math.prod(sizes[label] for label in group) for group in held)
    is_shaped = shape == tuple(sizes[label] for label in order)
    return _permutation(term, order), None if is_shaped else shape


def _permutation(given: Sequence[str], wanted: Sequence[str]) -> tuple[int, ...] | None:
    """The transpose from one order of labels to another, or None if they are the same."""
    unused: list[str | None] = list(given)
    order = []
    for label in wanted:
        order.append(unused.index(label))
        unused[order[-1]] = None
    return None if order == sorted(order) else tuple(order)
