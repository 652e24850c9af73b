"""The primitives of batch norm.

Where each rank holds all the values of its channels, `BatchNorm` and `BatchNormBackward` do the
work in one step each. Where the batch is split, each is two steps with a small transfer between
them: `split_moments` and `BatchNormElemt`, then `BatchNormBackwardReduce` and
`BatchNormBackwardElemt`, as in PyTorch's SyncBatchNorm. Backward needs only the input, the weight
and the two statistics.
"""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import Factors, Rule
from distrt._layout.spec import Spec
from distrt._ops.spatial.batch_statistics import (
    batch_count,
    batch_dims,
    channel_sums,
    moments,
    over_all_ranks,
    per_channel,
)

_CHANNELS = (1,)


def _only_channels(x: Spec) -> Factors:
    return [dim if dim == 1 else None for dim in range(x.ndim)]


def _statistic(x: Spec) -> Result:
    return Result(x.shape[1:2], dtypes.widened(x.dtype))


class _PerChannel(Op):
    """Base class of the batch norm ops, with the formulas that they share."""

    eps: float

    def _scale(self, ctx: KernelContext, variance: Array, weight: Array | None = None) -> Array:
        return (1 if weight is None else weight) / ctx.xp.sqrt(variance + self.eps)

    def _normalized(
        self, ctx: KernelContext, x: Array, weight: Array, bias: Array, mean: Array, variance: Array
    ) -> Array:
        out = x - per_channel(mean, x.ndim)
        out *= per_channel(self._scale(ctx, variance, weight), x.ndim)
        if bias is not None:
            out += per_channel(bias, x.ndim)
        return out

    def _sums(
        self, ctx: KernelContext, grad: Array, x: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array]:
        """The gradients of the weight and the bias."""
        products = x - per_channel(mean, x.ndim)
        products *= grad
        return channel_sums(ctx, products) * self._scale(ctx, variance), channel_sums(ctx, grad)

    def _input_gradient(
        self,
        ctx: KernelContext,
        grad: Array,
        x: Array,
        weight: Array,
        mean: Array,
        variance: Array,
        sums: Sequence[Array],
    ) -> Array:
        spec = ctx.outputs[0]
        count = max(batch_count(spec.shape), 1)
        out = x - per_channel(mean, x.ndim)
        out *= per_channel(sums[0] * self._scale(ctx, variance) / -count, x.ndim)
        out -= per_channel(sums[1] / count, x.ndim)
        out += grad
        out *= per_channel(self._scale(ctx, variance, weight), x.ndim)
        return out

    def _composed_gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, fixed: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, the weight and the bias, from differentiable ops.

        `fixed` has the mean and the variance, unless they are those of `x`.
        """
        dims, wide = batch_dims(x.ndim), dtypes.widened(x.dtype)

        def average(tensor: Tensor) -> Tensor:
            return over_all_ranks(tensor.mean(dims, keepdim=True))

        x, grad = (convert("batch_norm", each, wide) for each in (x, grad))
        if fixed:
            mean, variance = (per_channel(each.to(wide), x.ndim) for each in fixed)
            centred = x - mean
        else:
            centred = x - average(x)
            variance = average(centred * centred)
        scale = (variance + self.eps).rsqrt()
        normal = centred * scale
        products = grad * normal
        result = grad if fixed else grad - average(grad) - normal * average(products)
        if weight is not None:
            scale = scale * per_channel(weight, x.ndim)
        return result * scale, products.sum(dims), grad.sum(dims)


class BatchNorm(_PerChannel):
    """Gives the result, and the batch's mean and biased variance."""

    def infer(self, x: Spec, weight: Spec | None, bias: Spec | None) -> Sequence[Result]:
        return Result(x.shape, x.dtype), _statistic(x), _statistic(x)

    def rule(self, x: Spec, weight: Spec | None, bias: Spec | None) -> Rule:
        full = _only_channels(x)
        return Rule([full, _CHANNELS, _CHANNELS], [full, _CHANNELS, _CHANNELS])

    def kernel(self, ctx: KernelContext, x: Array, weight: Array, bias: Array) -> Sequence[Array]:
        mean, variance = (each.astype(ctx.dtype) for each in moments(ctx, x))
        return self._normalized(ctx, x, weight, bias, mean, variance), mean, variance

    def grads(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, rest: Sequence[Tensor]
    ) -> Gradients:
        if state.grad_enabled:
            return self._composed_gradients(grad, x, weight)
        return apply(BatchNormBackward, grad, x, weight, *rest, eps=self.eps)


class BatchNormBackward(_PerChannel):
    """The gradients of the input, the weight and the bias."""

    def infer(self, grad: Spec, x: Spec, *_: Spec | None) -> Sequence[Result]:
        return Result(x.shape, x.dtype), _statistic(x), _statistic(x)

    def rule(self, grad: Spec, x: Spec, *_: Spec | None) -> Rule:
        full = _only_channels(x)
        return Rule([full, full, *[_CHANNELS] * 3], [full, _CHANNELS, _CHANNELS])

    def kernel(
        self, ctx: KernelContext, grad: Array, x: Array, weight: Array, mean: Array, variance: Array
    ) -> Sequence[Array]:
        sums = self._sums(ctx, grad, x, mean, variance)
        return self._input_gradient(ctx, grad, x, weight, mean, variance, sums), *sums


class BatchNormElemt(_PerChannel):
    """Batch norm with given statistics."""

    name = "batch_norm"
    #: Whether the statistics are those of `x`, so that its gradient also passes through them.
    from_batch: bool

    def infer(self, x: Spec, *_: Spec | None) -> Result:
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec, *_: Spec | None) -> Rule:
        return Rule([range(x.ndim), *[_CHANNELS] * 4], [range(x.ndim)])

    def kernel(
        self, ctx: KernelContext, x: Array, weight: Array, bias: Array, mean: Array, variance: Array
    ) -> Array:
        return self._normalized(ctx, x, weight, bias, mean, variance)

    def grads(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        if state.grad_enabled:
            fixed = () if self.from_batch else (mean, variance)
            return *self._composed_gradients(grad, x, weight, fixed), None, None
        sums = of_input = of_weight = of_bias = None
        if self.from_batch or needs[1] or needs[2]:
            sums = apply(BatchNormBackwardReduce, grad, x, mean, variance, eps=self.eps)
        if needs[0] and self.from_batch:
            assert sums is not None
            sums = over_all_ranks(sums)
            of_input = apply(
                BatchNormBackwardElemt, grad, x, weight, mean, variance, sums, eps=self.eps
            )
        elif needs[0]:
            zeros = mean.new_zeros(mean.shape)
            operands = (grad, weight, None, zeros, variance)
            of_input = apply(BatchNormElemt, *operands, eps=self.eps, from_batch=False)
        if sums is not None:
            of_weight, of_bias = sums.unbind(0)
        return of_input, of_weight, of_bias, None, None


class BatchNormBackwardReduce(_PerChannel):
    """The gradients of the weight and the bias, as two rows so that one transfer adds them up."""

    def infer(self, grad: Spec, x: Spec, mean: Spec, variance: Spec) -> Result:
        return Result((2, x.shape[1]), dtypes.widened(x.dtype))

    def rule(self, grad: Spec, x: Spec, mean: Spec, variance: Spec) -> Rule:
        return Rule([range(x.ndim), range(x.ndim), _CHANNELS, _CHANNELS], [(None, 1)])

    def kernel(
        self, ctx: KernelContext, grad: Array, x: Array, mean: Array, variance: Array
    ) -> Array:
        return ctx.xp.stack(self._sums(ctx, grad, x, mean, variance))


class BatchNormBackwardElemt(_PerChannel):
    """The gradient of the input, from the `BatchNormBackwardReduce` of the whole batch."""

    def infer(self, grad: Spec, x: Spec, *_: Spec | None) -> Result:
        return Result(x.shape, x.dtype)

    def rule(self, grad: Spec, x: Spec, *_: Spec | None) -> Rule:
        full = range(x.ndim)
        return Rule([full, full, *[_CHANNELS] * 3, (None, 1)], [full])

    def kernel(
        self,
        ctx: KernelContext,
        grad: Array,
        x: Array,
        weight: Array,
        mean: Array,
        variance: Array,
        sums: Array,
    ) -> Array:
        return self._input_gradient(ctx, grad, x, weight, mean, variance, sums)
