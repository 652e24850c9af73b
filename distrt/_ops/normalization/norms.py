"""Layer norm and RMS norm, which normalise each sample over its last dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import Factors, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers
from distrt._ops.reductions.sums import accurate_sum


class _OverFeatures(Op):
    """Base class of the norms over the last dimensions, which are never split."""

    #: The last dimensions of the input, which make up one sample.
    features: tuple[int, ...]

    def _factors(self, x: Spec) -> tuple[Factors, Factors, Factors]:
        """The factors of the input, of a per-sample statistic, and of a parameter."""
        whole = [None] * len(self.features)
        samples = list(range(x.ndim - len(whole)))
        return [*samples, *whole], samples, whole

    def _samples(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[: len(shape) - len(self.features)]

    def _rows(self, array: Array) -> Array:
        """`array` as a matrix with one row per sample."""
        return array.reshape(math.prod(self._samples(array.shape)), math.prod(self.features))


class LayerNorm(_OverFeatures):
    """Gives the result, and each sample's mean and reciprocal standard deviation."""

    autocast = Autocast.FLOAT32
    eps: float

    def infer(self, x: Spec, weight: Spec | None, bias: Spec | None) -> Sequence[Result]:
        _check(self.name, self.features, x, weight=weight, bias=bias)
        statistic = Result(self._samples(x.shape), dtypes.widened(x.dtype))
        return Result(x.shape, x.dtype), statistic, statistic

    def rule(self, x: Spec, weight: Spec | None, bias: Spec | None) -> Rule:
        full, samples, _ = self._factors(x)
        return Rule([full], [full, samples, samples])

    def kernel(self, ctx: KernelContext, x: Array, weight: Array, bias: Array) -> Sequence[Array]:
        rows = self._rows(x)
        mean = rows.sum(axis=1) / rows.shape[1]
        result = rows - mean[:, None]
        rstd = _reciprocal_rms(ctx, result, self.eps)
        result *= rstd[:, None]
        if weight is not None:
            result *= weight.reshape(-1)
        if bias is not None:
            result += bias.reshape(-1)
        samples = self._samples(x.shape)
        return result.reshape(x.shape), mean.reshape(samples), rstd.reshape(samples)

    def grads(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, rest: Any, needs: Sequence[bool]
    ) -> Gradients:
        if state.grad_enabled:
            return _composed_gradients(self.features, self.eps, grad, x, weight, centered=True)
        mean, rstd = rest
        affine = needs[1] or needs[2]
        grads = apply(
            NormBackward, grad, x, weight, mean, rstd, features=self.features, affine=affine
        )
        return grads if affine else (grads, None, None)


class RmsNorm(_OverFeatures):
    """Gives the result, and each sample's reciprocal root mean square."""

    autocast = Autocast.FLOAT32
    #: None means the machine epsilon of the dtype that the kernel computes in.
    eps: float | None

    def infer(self, x: Spec, weight: Spec | None) -> Sequence[Result]:
        _check(self.name, self.features, x, weight=weight)
        return Result(x.shape, x.dtype), Result(self._samples(x.shape), dtypes.widened(x.dtype))

    def rule(self, x: Spec, weight: Spec | None) -> Rule:
        full, samples, _ = self._factors(x)
        return Rule([full], [full, samples])

    def eps_for(self, dtype: np.dtype[Any]) -> float:
        return float(np.finfo(dtype).eps) if self.eps is None else self.eps

    def kernel(self, ctx: KernelContext, x: Array, weight: Array) -> Sequence[Array]:
        rows = self._rows(x)
        rstd = _reciprocal_rms(ctx, rows, self.eps_for(ctx.dtype))
        result = rows * rstd[:, None]
        if weight is not None:
            result *= weight.reshape(-1)
        return result.reshape(x.shape), rstd.reshape(self._samples(x.shape))

    def grads(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, rest: Any, needs: Sequence[bool]
    ) -> Gradients:
        (rstd,) = rest
        if state.grad_enabled:
            eps = self.eps_for(rstd.dtype._numpy)
            return _composed_gradients(self.features, eps, grad, x, weight, centered=False)[:2]
        grads = apply(
            NormBackward, grad, x, weight, None, rstd, features=self.features, affine=needs[1]
        )
        return grads[:2] if needs[1] else (grads, None)


class NormBackward(_OverFeatures):
    """The gradient of the input of a layer norm or, without `mean`, of an RMS norm."""

    #: Whether to also output the gradients of the weight and the bias.
    affine: bool

    def infer(self, grad: Spec, x: Spec, *_: Spec | None) -> Result | Sequence[Result]:
        result = Result(x.shape, x.dtype)
        parameter = Result(self.features, dtypes.widened(x.dtype))
        return (result, parameter, parameter) if self.affine else result

    def rule(self, grad: Spec, x: Spec, *_: Spec | None) -> Rule:
        full, samples, whole = self._factors(x)
        outputs = [full, whole, whole] if self.affine else [full]
        return Rule([full, full, whole, samples, samples], outputs)

    def kernel(
        self, ctx: KernelContext, grad: Array, x: Array, weight: Array, mean: Array, rstd: Array
    ) -> Array:
        xp, grad, rstd = ctx.xp, self._rows(grad), rstd.reshape(-1, 1)
        count = grad.shape[1]
        if mean is None:
            normal = self._rows(x) * rstd
        else:
            normal = self._rows(x) - mean.reshape(-1, 1)
            normal *= rstd
        sums = []
        if self.affine:
            sums = [xp.einsum("ij,ij->j", grad, normal), accurate_sum(ctx, grad, (0,), False)]

        if weight is not None:
            grad = grad * weight.reshape(-1)
        normal *= xp.einsum("ij,ij->i", grad, normal)[:, None] / count
        if mean is not None:
            normal += grad.sum(axis=1, keepdims=True) / count
        result = xp.subtract(grad, normal, out=normal)
        result *= rstd
        result = result.reshape(x.shape)
        return (result, *(total.reshape(self.features) for total in sums)) if sums else result


def _reciprocal_rms(ctx: KernelContext, rows: Array, eps: float) -> Array:
    return 1 / ctx.xp.sqrt(ctx.xp.einsum("ij,ij->i", rows, rows) / rows.shape[1] + eps)


def _composed_gradients(
    features: Sequence[int],
    eps: float,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    *,
    centered: bool,
) -> Gradients:
    """The gradients of the input, the weight and the bias, from ops that have gradients too."""

    def mean(tensor: Tensor) -> Tensor:
        return tensor.mean(tuple(range(-len(features), 0)), keepdim=True)

    x, grad = (convert("backward", each, dtypes.widened(each.dtype)) for each in (x, grad))
    if centered:
        x = x - mean(x)
    rstd = (mean(x * x) + eps).rsqrt()
    normal = x * rstd
    scaled = grad if weight is None else grad * weight
    result = scaled - normal * mean(scaled * normal)
    if centered:
        result = result - mean(scaled)
    return result * rstd, grad * normal, grad


def _check(op: str, features: tuple[int, ...], x: Spec, **parameters: Spec | None) -> None:
    if not features or x.shape[-len(features) :] != features:
        error = ValueError if op == RmsNorm.name and len(features) > x.ndim else RuntimeError
        raise error(
            f"{op}: normalized_shape is {features}, but the input has the shape {x.shape}. It must "
            "be one or more of the input's last sizes."
        )
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"{op}: the input must be floating point, not {x.dtype}.")
    for name, spec in parameters.items():
        if spec is None:
            continue
        if spec.shape != features:
            raise RuntimeError(
                f"{op}: {name} has the shape {spec.shape}, but normalized_shape is {features}."
            )
        # As in PyTorch, the weight of an RMS norm may have any precision.
        is_free = op == RmsNorm.name and spec.dtype.is_floating_point
        if not is_free and spec.dtype not in (x.dtype, dtypes.widened(x.dtype)):
            raise RuntimeError(
                f"{op}: the input is {x.dtype}, but {name} is {spec.dtype}. Cast one with .to()."
            )


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over the last dimensions, then times `weight`, plus `bias`.

    >>> flow.layer_norm(flow.tensor([1.0, 5.0]), (2,), eps=0).tolist()
    [-1.0, 1.0]
    """
    features = integers("layer_norm", (normalized_shape,))
    return apply(LayerNorm, input, weight, bias, features=features, eps=float(eps))[0]


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """A root mean square of 1 over the last dimensions, then times `weight`.

    >>> flow.rms_norm(flow.tensor([4.0, -4.0]), (2,), eps=0).tolist()
    [1.0, -1.0]
    """
    features = integers("rms_norm", (normalized_shape,))
    eps = None if eps is None else float(eps)
    return apply(RmsNorm, input, weight, features=features, eps=eps)[0]
