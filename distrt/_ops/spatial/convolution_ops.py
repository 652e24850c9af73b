"""The three ops of convolution, which are each other's derivatives.

A convolution relates an image (batch, channels, height, width), a weight (features, channels per
group, height, width) and a feature map (batch, features, height, width). Each op makes one of them
from the other two, and is linear in both. A *tap* is one position in the weight's window.
In a 3-d convolution, all three have a depth before the height.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.rule import EITHER, Rule
from distrt._layout.spec import Spec
from distrt._ops.reductions.sums import total
from distrt._ops.spatial.batch_statistics import batch_dims
from distrt._ops.spatial.windows import Sliding, col2im, taps


class _ConvolutionOp(Op):
    """Base class of the three ops, with their geometry and their sharding rule."""

    autocast = Autocast.LOW
    #: One for each of the two or three spatial dimensions.
    windows: tuple[Sliding, ...]
    groups: int

    def _result(self, shape: Sequence[int], first: Spec, *others: Spec | None) -> Result:
        for other in others:
            if other is not None and other.dtype is not first.dtype:
                raise RuntimeError(
                    f"{self.name}: the input, the weight and the bias must have one dtype, but "
                    f"have {first.dtype} and {other.dtype}. Convert one with .to(dtype), or use "
                    "flow.autocast."
                )
        if first.dtype is dtypes.bool_:
            raise NotImplementedError(f"{self.name}: convert bool tensors with .float() first.")
        return Result(shape, first.dtype)

    def _rule(self, formula: str, *operands: Spec | None, one_to_one: bool) -> Rule:
        """`formula` is for one group, with n for the batch, c for channels and f for features.

        A "*" stands for the spatial dimensions. With more groups, channels and features are split
        together, and only between groups. `one_to_one` says that there are as many of each as
        there are groups.
        """
        formula = formula.replace("*", "_" * len(self.windows))
        if self.groups > 1:
            formula = formula.replace("fc", "f_").replace("c", "f")
        rule = Rule.parse(formula, linear=EITHER, addends=(2,))
        if self.groups == 1 or one_to_one:
            return rule
        cuts = [
            spec.layout.parts(factors.index("f"))
            for spec, factors in zip(operands, rule.operands, strict=True)
            if spec is not None
        ]
        parts = next((cut for cut in cuts if cut and self.groups % math.prod(cut) == 0), ())
        return Rule(rule.operands, rule.outputs, rule.linear, rule.addends, cut_as={"f": parts})

    def _is_one_to_one(self, weight_shape: Sequence[int]) -> bool:
        return weight_shape[0] == self.groups and weight_shape[1] == 1

    def _matrices(self, ctx: KernelContext, weight_shape: Sequence[int]) -> tuple[int, int, int]:
        """The shape of this rank's weight as one matrix per group that it holds."""
        features, *inner = weight_shape
        if self.groups == 1:
            return 1, features, math.prod(inner)
        per_group = self._weight_spec(ctx).shape[0] // self.groups
        return features // per_group, per_group, math.prod(inner)

    def _weight_spec(self, ctx: KernelContext) -> Spec:
        spec = ctx.operands[1]
        assert spec is not None
        return spec

    @property
    def _is_pointwise(self) -> bool:
        return all(window == Sliding() for window in self.windows)

    def _map_size(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(Sliding.count, self.windows, image_shape[2:]))

    def _patches(self, ctx: KernelContext, image: Array, axis: int) -> Array:
        """im2col: what each tap reads for each output position, with the taps at `axis`."""
        if self._is_pointwise:
            return image
        shape = [*image.shape[:2], *self._map_size(image.shape)]
        shape.insert(axis, math.prod(window.kernel for window in self.windows))
        patches = ctx.xp.zeros(shape, image.dtype)
        by_tap = ctx.xp.moveaxis(patches, axis, 0)
        for tap, (target, source) in enumerate(taps(self.windows, image.shape)):
            by_tap[tap][target] = image[source]
        return patches

    def _feature_map(self, image: Tensor, weight: Tensor) -> Tensor:
        return apply(Convolution, image, weight, None, windows=self.windows, groups=self.groups)

    def _image(self, features: Tensor, weight: Tensor, like: Spec) -> Tensor:
        geometry = {"windows": self.windows, "groups": self.groups, "size": like.shape[2:]}
        return apply(TransposedConvolution, features, weight, None, **geometry)

    def _weight(self, image: Tensor, features: Tensor) -> Tensor:
        return apply(
            ConvolutionBackwardWeight, image, features, windows=self.windows, groups=self.groups
        )


class Convolution(_ConvolutionOp):
    """The feature map, plus `bias` unless it is None."""

    def infer(self, image: Spec, weight: Spec, bias: Spec | None) -> Result:
        shape = (image.shape[0], weight.shape[0], *self._map_size(image.shape))
        return self._result(shape, image, weight, bias)

    def rule(self, image: Spec, weight: Spec, bias: Spec | None) -> Rule:
        one_to_one = self._is_one_to_one(weight.shape)
        return self._rule("nc*,fc*,f->nf*", image, weight, bias, one_to_one=one_to_one)

    def kernel(self, ctx: KernelContext, image: Array, weight: Array, bias: Array | None) -> Array:
        groups, rows, inner = self._matrices(ctx, weight.shape)
        batch, _, *size = ctx.shape
        patches = self._patches(ctx, image, 2).reshape(batch, groups, inner, math.prod(size))
        out = ctx.backend.matmul(weight.reshape(groups, rows, inner), patches).reshape(ctx.shape)
        return _with_bias(out, bias)

    def grad_image(self, grad: Tensor, weight: Tensor, specs: Sequence[Spec]) -> Tensor:
        return self._image(grad, weight, specs[0])

    def grad_weight(self, grad: Tensor, image: Tensor) -> Tensor:
        return self._weight(image, grad)

    def grad_bias(self, grad: Tensor) -> Tensor:
        return total(grad, batch_dims(grad.ndim), keepdim=False)


class TransposedConvolution(_ConvolutionOp):
    """The image, plus `bias` unless it is None: the gradient of a convolution's input."""

    #: The image's spatial sizes. With a stride, the feature map does not determine them.
    size: tuple[int, ...]

    def infer(self, features: Spec, weight: Spec, bias: Spec | None) -> Result:
        shape = (features.shape[0], weight.shape[1] * self.groups, *self.size)
        return self._result(shape, features, weight, bias)

    def rule(self, features: Spec, weight: Spec, bias: Spec | None) -> Rule:
        one_to_one = self._is_one_to_one(weight.shape)
        return self._rule("nf*,fc*,c->nc*", features, weight, bias, one_to_one=one_to_one)

    def kernel(
        self, ctx: KernelContext, features: Array, weight: Array, bias: Array | None
    ) -> Array:
        groups, rows, inner = self._matrices(ctx, weight.shape)
        batch, _, *size = features.shape
        patches = ctx.backend.matmul(
            weight.reshape(groups, rows, inner).swapaxes(1, 2),
            features.reshape(batch, groups, rows, math.prod(size)),
        )
        if self._is_pointwise:
            return _with_bias(patches.reshape(ctx.shape), bias)
        patches = patches.reshape(*ctx.shape[:2], math.prod(weight.shape[2:]), *size)
        return _with_bias(col2im(ctx.xp, patches, self.windows, ctx.shape), bias)

    def grad_features(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self._feature_map(grad, weight)

    def grad_weight(self, grad: Tensor, features: Tensor) -> Tensor:
        return self._weight(grad, features)

    def grad_bias(self, grad: Tensor) -> Tensor:
        return total(grad, batch_dims(grad.ndim), keepdim=False)


class ConvolutionBackwardWeight(_ConvolutionOp):
    """The gradient of a convolution's weight."""

    def infer(self, image: Spec, features: Spec) -> Result:
        kernel = [window.kernel for window in self.windows]
        shape = (features.shape[1], image.shape[1] // self.groups, *kernel)
        return self._result(shape, image, features)

    def rule(self, image: Spec, features: Spec) -> Rule:
        one_to_one = self._is_one_to_one(self.infer(image, features).shape)
        return self._rule("nc*,nf*->fc*", image, features, one_to_one=one_to_one)

    def _weight_spec(self, ctx: KernelContext) -> Spec:
        return ctx.outputs[0]

    def kernel(self, ctx: KernelContext, image: Array, features: Array) -> Array:
        # With the channels outermost, one product sums over the batch and the positions.
        groups, rows, inner = self._matrices(ctx, ctx.shape)
        positions = features.shape[0] * math.prod(features.shape[2:])
        patches = self._patches(ctx, image.swapaxes(0, 1), 1).reshape(groups, inner, positions)
        features = features.swapaxes(0, 1).reshape(groups, rows, positions)
        return ctx.backend.matmul(features, patches.swapaxes(1, 2)).reshape(ctx.shape)

    def grad_image(self, grad: Tensor, features: Tensor, specs: Sequence[Spec]) -> Tensor:
        return self._image(features, grad, specs[0])

    def grad_features(self, grad: Tensor, image: Tensor) -> Tensor:
        return self._feature_map(image, grad)


def _with_bias(out: Array, bias: Array | None) -> Array:
    if bias is not None:
        out += bias.reshape(len(bias), *[1] * (out.ndim - 2))
    return out
