"""Softmax and its logarithm."""

from __future__ import annotations

import warnings

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import normalize_dim, numpy_keywords, tensor_argument
from distrt._ops.reductions.sums import accurate_sum


class _AlongDim(Op):
    """An op on tensors of one shape that needs the dimension `dim` whole."""

    dim: int

    def infer(self, *operands: Spec) -> Result:
        return Result(operands[0].shape, operands[0].dtype)

    def rule(self, *operands: Spec) -> Rule:
        return Rule.elementwise(*(spec.ndim for spec in operands), whole=[self.dim])

    def _sum(self, ctx: KernelContext, x: Array) -> Array:
        return accurate_sum(ctx, x, (self.dim,), keepdim=True)

    def _shifted(self, x: Array) -> Array:
        """A new array, whose greatest value along the dimension is zero."""
        return x - x.max(axis=self.dim, keepdims=True) if x.size else x.copy()


class Softmax(_AlongDim):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        result = self._shifted(x)
        ctx.xp.exp(result, out=result)
        result /= self._sum(ctx, result)
        return result

    def grad_x(self, grad: Tensor, out: Tensor) -> Tensor:
        if state.grad_enabled:
            return out * (grad - (grad * out).sum(self.dim, keepdim=True))
        return apply(SoftmaxBackward, grad, out, dim=self.dim)


class SoftmaxBackward(_AlongDim):
    def kernel(self, ctx: KernelContext, grad: Array, y: Array) -> Array:
        result = grad * y
        ctx.xp.subtract(grad, self._sum(ctx, result), out=result)
        result *= y
        return result


class LogSoftmax(_AlongDim):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        result = self._shifted(x)
        result -= ctx.xp.log(self._sum(ctx, ctx.xp.exp(result)))
        return result

    def grad_x(self, grad: Tensor, out: Tensor) -> Tensor:
        if state.grad_enabled:
            return grad - out.exp() * grad.sum(self.dim, keepdim=True)
        return apply(LogSoftmaxBackward, grad, out, dim=self.dim)


class LogSoftmaxBackward(_AlongDim):
    def kernel(self, ctx: KernelContext, grad: Array, y: Array) -> Array:
        result = ctx.xp.exp(y)
        result *= self._sum(ctx, grad)
        return ctx.xp.subtract(grad, result, out=result)


def is_split(spec: Spec, dim: int) -> bool:
    return spec.numel > 0 and bool(spec.layout.parts(dim))


def reduce_partial_and_grad(op: str, total: Tensor) -> Tensor:
    """All-reduce a partial sum, and in backward its gradient, while they are still small."""
    layout = total._spec.layout.reduced()
    return convert(
        op, total, layout=layout, gradient=lambda grad: (convert(op, grad, layout=layout),)
    )


def _over_split_dim(op: type[_AlongDim], x: Tensor, dim: int) -> Tensor:
    """Softmax or log-softmax along a split dimension. Only the maxima and the sums move."""
    wide = convert(op.name, x, dtypes.widened(x.dtype), x._spec.layout.reduced())
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    powers = shifted.exp()
    total = reduce_partial_and_grad(op.name, powers.sum(dim, keepdim=True))
    return convert(op.name, powers / total if op is Softmax else shifted - total.log(), x.dtype)


def _normalize(op: type[_AlongDim], x: Tensor, dim: int | None, dtype: DType | None) -> Tensor:
    tensor_argument(op.name, x)
    if dtype is not None:
        x = convert(op.name, x, dtype)
    spec = x._spec
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(
            f"{op.name}: the input must be floating point, not {spec.dtype}. Pass dtype=."
        )
    if dim is None:
        dim = 0 if spec.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op.name}: no dim was given, so it is {dim}. Pass dim=.", stacklevel=4)
    dim = normalize_dim(op.name, dim, spec.ndim)
    if spec.ndim == 0:
        return apply(op, x.reshape(1), dim=0).reshape(())
    if is_split(spec, dim):
        return _over_split_dim(op, x, dim)
    return apply(op, x, dim=dim)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along `dim`. The input is first cast to `dtype`.

    >>> flow.softmax(flow.zeros(4), 0).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    return _normalize(Softmax, input, dim, dtype)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def log_softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays accurate where that rounds to zero.

    >>> flow.log_softmax(flow.tensor([0.0, -200.0]), 0).tolist()
    [0.0, -200.0]
    """
    return _normalize(LogSoftmax, input, dim, dtype)


class SoftmaxMethods:
    softmax = softmax
    log_softmax = log_softmax
