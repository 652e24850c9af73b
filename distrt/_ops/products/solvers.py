"""Linear systems and Cholesky factors. Only the batch and the right-hand sides are ever split."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Bounds, Op, Result
from distrt._core.dispatch.value_checks import BoundsCheck
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import broadcast_shape, flag, tensor_argument


class LinAlgError(RuntimeError):
    """A matrix is singular, or is not positive definite."""


class Solver(Op):
    """Base class of the ops that find the `x` for which `a @ x == b`."""

    def infer(self, a: Spec, b: Spec, *_: Spec) -> Result:
        batch = broadcast_shape(self.name, a.shape[:-2], b.shape[:-2])
        return Result((*batch, *b.shape[-2:]), b.dtype)

    def rule(self, a: Spec, b: Spec, *_: Spec) -> Rule:
        return Rule.parse("...__,..._n->..._n", a.ndim, b.ndim, linear=[(1,)])


class SolveTriangular(Solver):
    upper: bool
    unitriangular: bool

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        x = ctx.xp.broadcast_to(b, ctx.shape).copy()
        if x.size:
            self._substitute(ctx, a, x)
        return x

    def _substitute(self, ctx: KernelContext, a: Array, x: Array) -> None:
        """Solve in place, half by half, so that most of the work is in matrix products."""
        if half := a.shape[-1] // 2:
            halves = slice(half), slice(half, None)
            first, second = reversed(halves) if self.upper else halves
            self._substitute(ctx, a[..., first, first], x[..., first, :])
            rest = x[..., second, :]
            rest -= ctx.backend.matmul(a[..., second, first], x[..., first, :])
            self._substitute(ctx, a[..., second, second], rest)
        elif not self.unitriangular:
            x /= a

    def grads(self, grad: Tensor, a: Tensor, out: Tensor, needs: Sequence[bool]) -> Gradients:
        unit = self.unitriangular
        grad_b = apply(SolveTriangular, a.mT, grad, upper=not self.upper, unitriangular=unit)
        if not needs[0]:
            return None, grad_b
        grad_a = -(grad_b @ out.mT)
        return grad_a.triu(int(unit)) if self.upper else grad_a.tril(-unit), grad_b


class IsSingular(Op):
    """1 for each matrix whose LU factorisation has a zero pivot, and 0 for the others."""

    waits_for_device = True

    def infer(self, a: Spec) -> Result:
        return Result(a.shape[:-2], dtypes.int64)

    def rule(self, a: Spec) -> Rule:
        return Rule.parse("...__->...", a.ndim)

    def kernel(self, ctx: KernelContext, a: Array) -> Array:
        signs = np.linalg.slogdet(ctx.backend.to_host(a)).sign
        return ctx.backend.from_host(np.asarray(signs == 0, np.int64))


class Solve(Solver):
    """A general system, which LAPACK solves on the host."""

    waits_for_device = True

    def bounds(self, a: Spec, b: Spec, is_singular: Spec) -> Sequence[Bounds]:
        return [Bounds(2, range(1), "the matrix is singular.", error=LinAlgError)]

    def kernel(self, ctx: KernelContext, a: Array, b: Array, is_singular: Array) -> Array:
        backend = ctx.backend
        try:
            return backend.from_host(np.linalg.solve(backend.to_host(a), backend.to_host(b)))
        except np.linalg.LinAlgError:
            # The check of `is_singular` was deferred, and raises later on every rank.
            return ctx.xp.full(ctx.shape, np.nan, ctx.dtype)

    def grads(
        self, grad: Tensor, a: Tensor, is_singular: Tensor, out: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        grad_b = apply(Solve, a.mT, grad, is_singular)
        return -(grad_b @ out.mT) if needs[0] else None, grad_b, None


class Cholesky(Op):
    """The lower factor, from LAPACK on the host, and `cholesky_ex`'s `info`."""

    autocast = Autocast.FLOAT32
    waits_for_device = True

    def infer(self, a: Spec) -> Sequence[Result]:
        return Result(a.shape, a.dtype), Result(a.shape[:-2], dtypes.int32)

    def rule(self, a: Spec) -> Rule:
        return Rule.parse("...__->...__,...", a.ndim)

    def kernel(self, ctx: KernelContext, a: Array) -> Array:
        matrices = ctx.backend.to_host(a)
        factors, info = _lower_factor(matrices), np.zeros(a.shape[:-2], np.int32)
        if factors is None:
            # NumPy does not say which matrices have failed.
            factors = np.full_like(matrices, np.nan)
            for index in np.ndindex(info.shape):
                if (factor := _lower_factor(matrices[index])) is None:
                    info[index] = _first_bad_minor(matrices[index])
                else:
                    factors[index] = factor
        return ctx.backend.from_host(factors), ctx.backend.from_host(info)

    def grad_a(self, grad: Tensor, out: Sequence[Tensor]) -> Tensor:
        factor = out[0]
        lower = (factor.mT @ grad).tril()
        symmetric = (lower + lower.tril(-1).mT) / 2
        half_solved = solve_triangular(factor.mT, symmetric, upper=True)
        return solve_triangular(factor, half_solved, upper=False, left=False)


def _lower_factor(matrices: Array) -> Array:
    """The Cholesky factors of matrices on the host, or None if any of them has none."""
    try:
        factor = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return None
    return None if np.isnan(factor).any() else factor


def _first_bad_minor(matrix: Array) -> int:
    """The order of the smallest leading minor that is not positive definite."""
    orders = range(len(matrix) + 1)
    return bisect.bisect_left(orders, True, key=lambda n: _lower_factor(matrix[:n, :n]) is None)


def _check_square(op: str, a: Tensor) -> None:
    if tensor_argument(op, a, "A").ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise RuntimeError(f"{op}: A must hold square matrices, but has the shape {a._spec.shape}.")
    if not a.is_floating_point():
        raise RuntimeError(f"{op}: A must be floating point, not {a.dtype}.")


def _check_system(op: str, a: Tensor, b: Tensor, left: bool) -> None:
    _check_square(op, a)
    if tensor_argument(op, b, "B").ndim < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise RuntimeError(
            f"{op}: A {a._spec.shape} and B {b._spec.shape} do not fit the equation "
            f"{'AX' if left else 'XA'} = B."
        )
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{op}: A and B must have one dtype, not {a.dtype} and {b.dtype}.")


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The X for which `A @ X == B`, or `X @ A == B` if not `left`. One triangle of A is read.

    With `unitriangular`, its diagonal is taken to be ones.

    >>> A = flow.tensor([[2.0, 0.0], [1.0, 1.0]])
    >>> flow.linalg.solve_triangular(A, flow.tensor([[2.0], [4.0]]), upper=False).tolist()
    [[1.0], [3.0]]
    """
    op = "linalg.solve_triangular"
    _check_system(op, A, B, left)
    upper, unit = flag(op, "upper", upper), flag(op, "unitriangular", unitriangular)
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unit).mT
    return apply(SolveTriangular, A, B, upper=upper, unitriangular=unit)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X for which `A @ X == B`, or `X @ A == B` if not `left`. B may also hold vectors.

    >>> flow.linalg.solve(flow.tensor([[0.0, 2.0], [1.0, 0.0]]), flow.tensor([4.0, 3.0])).tolist()
    [3.0, 2.0]
    """
    op = "linalg.solve"
    _check_square(op, A)
    are_vectors = left and (tensor_argument(op, B, "B").ndim == 1 or B.shape == A.shape[:-1])
    columns = B.unsqueeze(-1) if are_vectors else B
    _check_system(op, A, columns, left)
    a, b = (A, columns) if left else (A.mT, columns.mT)
    x: Tensor = apply(Solve, a, b, apply(IsSingular, a))
    return x.squeeze(-1) if are_vectors else x if left else x.mT


def inv(A: Tensor) -> Tensor:
    """The inverse of each square matrix.

    >>> flow.linalg.inv(flow.tensor([[1.0, 2.0], [0.0, 4.0]])).tolist()
    [[1.0, -0.5], [0.0, 0.25]]
    """
    _check_square("linalg.inv", A)
    identity = A.new_ones(A.shape[-2:]).triu().tril()
    return apply(Solve, A, identity, apply(IsSingular, A))


def inverse(input: Tensor) -> Tensor:
    """`flow.linalg.inv(input)`."""
    return inv(input)


class CholeskyResult(NamedTuple):
    L: Tensor
    info: Tensor


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyResult:
    """`cholesky(A)`, and for each matrix 0 or the order of its first minor that has no factor.

    Such a matrix gives NaN, and raises only with `check_errors`.

    >>> flow.linalg.cholesky_ex(flow.tensor([[1.0, 2.0], [2.0, 1.0]])).info.item()
    2
    """
    op = "linalg.cholesky"
    _check_square(op, A)
    factor, info = apply(Cholesky, A.mT if flag(op, "upper", upper) else A)
    if flag(op, "check_errors", check_errors):
        message = "the leading minor of order {} is not positive-definite."
        BoundsCheck(op, Bounds(0, range(1), message, error=LinAlgError), info._spec)(info)
    return CholeskyResult(factor.mT if upper else factor, info)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which `L @ L.mT == A`, or with `upper` its transpose.

    Only that triangle of A is read.

    >>> flow.linalg.cholesky(flow.tensor([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return cholesky_ex(A, upper=upper, check_errors=True).L


class SolverMethods:
    inverse = inverse
