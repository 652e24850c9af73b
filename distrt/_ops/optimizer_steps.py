"""The ops behind the optimizers, gradient clipping and loss scaling.

Each is written for one tensor. `update` runs it in place, and `foreach_update` runs it on many
tensors. Every value that changes from step to step is an operand, and no formula branches on one,
so that a recorded step can be replayed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Op, Result
from distrt._layout.rule import FIRST, WHOLE, Rule
from distrt._layout.spec import Spec

#: A Python number, or the 0-d array of a tensor.
Scalar = Any


def _like(specs: Sequence[Spec]) -> Result | list[Result]:
    results = [Result(spec.shape, spec.dtype) for spec in specs]
    return results[0] if len(results) == 1 else results


def _unless(
    ctx: KernelContext, skip: Array | None, old: Sequence[Array], new: Sequence[Array]
) -> Any:
    """A kernel's outputs: `new`, or `old` if the flag is set."""
    if skip is not None:
        new = [ctx.xp.where(skip, before, after) for before, after in zip(old, new, strict=True)]
    return new[0] if len(new) == 1 else tuple(new)


def _rounded(ctx: KernelContext, *settings: Scalar) -> list[Scalar]:
    """Cast array settings to the kernel's dtype, as happens implicitly to Python numbers.

    A captured step has its settings in float64 arrays. Those would widen the arithmetic, and the
    rank's replicas would drift from those of a rank that steps eagerly.
    """
    return [each.astype(ctx.dtype) if hasattr(each, "astype") else each for each in settings]


class CountSteps(Op):
    """Adds 1 to a step count, unless `skip` is set.

    This is a separate op because a count is replicated, however its parameter is split.
    """

    writes_operands = True

    def infer(self, count: Spec, skip: Spec | None) -> Result:
        return Result(count.shape, count.dtype)

    def rule(self, count: Spec, skip: Spec | None) -> Rule:
        return WHOLE

    def kernel(self, ctx: KernelContext, count: Array, skip: Array | None) -> Array:
        count += 1 if skip is None else ~skip
        return count


class OptimizerStep(Op):
    """Base class of the optimizers' updates of one parameter.

    It maps `(param, *state, grad, count, skip, weight_decay, *settings)` to the new `(param,
    *state)`. `count` includes this step, and is None if the formula needs none. `skip` is None or a
    0-d bool.
    """

    #: How many operands follow `weight_decay`.
    settings: ClassVar[int]

    maximize: bool
    #: Whether to add `weight_decay * param` to the gradient.
    penalizes: bool

    def _target_count(self, operands: Sequence[Any]) -> int:
        return len(operands) - self.settings - 4

    def infer(self, *operands: Any) -> Result | list[Result]:
        count = self._target_count(operands)
        param = operands[0]
        if not param.dtype.is_floating_point:
            raise RuntimeError(f"{self.name}: a parameter must be floating point, not {param}.")
        for spec in operands[1 : count + 1]:
            if spec.shape != param.shape:
                raise RuntimeError(
                    f"{self.name}: a parameter of shape {param.shape} has a gradient or optimizer "
                    f"state of shape {spec.shape}. After resizing one, make a new optimizer."
                )
        return _like(operands[:count])

    def rule(self, *operands: Any) -> Rule:
        ndims = [0 if spec is None else spec.ndim for spec in operands]
        return Rule.elementwise(*ndims, outputs=self._target_count(operands))

    def kernel(self, ctx: KernelContext, *operands: Any) -> Any:
        split = self._target_count(operands)
        param, *state = targets = operands[:split]
        grad, count, skip, weight_decay, *settings = operands[split:]
        if self.maximize:
            grad = -grad
        if self.penalizes:
            grad = grad + _rounded(ctx, weight_decay)[0] * param
        # Powers of a beta near 1 need more digits than float32 has.
        count = None if count is None else count.astype("float64")
        new = self.formula(ctx, param, state, grad, count, weight_decay, *settings)
        return _unless(ctx, skip, targets, new)

    def formula(self, ctx: KernelContext, *arguments: Any) -> Sequence[Array]:
        """The new `(param, *state)` from `(param, state, grad, count, weight_decay, *settings)`.

        The results must be new arrays.
        """
        raise NotImplementedError


class SgdStep(OptimizerStep):
    """The state is the momentum buffer, if any. Dampening needs the count."""

    writes_operands = True
    settings = 3

    nesterov: bool

    def formula(self, ctx: KernelContext, *arguments: Any) -> Sequence[Array]:
        param, state, grad, count, _, lr, momentum, dampening = arguments
        lr, momentum = _rounded(ctx, lr, momentum)
        if not state:
            return [param - lr * grad]
        share = grad
        if count is not None:
            # Dampening does not apply to the first step.
            share = grad * (1 - dampening * (count > 1)).astype(ctx.dtype)
        buffer = momentum * state[0] + share
        return [param - lr * (grad + momentum * buffer if self.nesterov else buffer), buffer]


class AdamStep(OptimizerStep):
    """The state is the two moments, and for AMSGrad the greatest second moment so far."""

    writes_operands = True
    settings = 4

    #: Whether to shrink the parameter by `lr * weight_decay`, as AdamW does.
    shrinks: bool

    def formula(self, ctx: KernelContext, *arguments: Any) -> Sequence[Array]:
        param, state, grad, count, weight_decay, lr, beta1, beta2, eps = arguments
        rate1, decay2, rate2, shrink, eps = _rounded(
            ctx, 1 - beta1, beta2, 1 - beta2, 1 - lr * weight_decay, eps
        )
        mean = state[0] + rate1 * (grad - state[0])
        square = decay2 * state[1] + rate2 * grad * grad
        moments = [mean, square, *(ctx.xp.maximum(peak, square) for peak in state[2:])]
        size = (lr / (1 - beta1**count)).astype(ctx.dtype)
        correction = ctx.xp.sqrt(1 - beta2**count).astype(ctx.dtype)
        if self.shrinks:
            param = param * shrink
        return [param - size * mean / (ctx.xp.sqrt(moments[-1]) / correction + eps), *moments]


class RmspropStep(OptimizerStep):
    """The state is the mean square, then the mean if centered, then the momentum buffer if any."""

    settings = 4

    centered: bool

    def formula(self, ctx: KernelContext, *arguments: Any) -> Sequence[Array]:
        param, state, grad, _, _, lr, alpha, eps, momentum = arguments
        lr, alpha, rate, eps, momentum = _rounded(ctx, lr, alpha, 1 - alpha, eps, momentum)
        variance = alpha * state[0] + rate * grad * grad
        new_state = [variance]
        if self.centered:
            mean = state[1] + rate * (grad - state[1])
            variance = variance - mean * mean
            new_state.append(mean)
        direction = grad / (ctx.xp.sqrt(variance) + eps)
        if len(state) > len(new_state):
            direction = momentum * state[-1] + direction
            new_state.append(direction)
        return [param - lr * direction, *new_state]


class AdagradStep(OptimizerStep):
    """The state is the sum of the squared gradients."""

    settings = 3

    def formula(self, ctx: KernelContext, *arguments: Any) -> Sequence[Array]:
        param, state, grad, count, _, lr, lr_decay, eps = arguments
        total = state[0] + grad * grad
        size, eps = _rounded(ctx, lr / (1 + (count - 1) * lr_decay), eps)
        return [param - size * grad / (ctx.xp.sqrt(total) + eps), total]


class ScaleGrad(Op):
    """Multiplies a gradient by a 0-d factor, in place."""

    writes_operands = True

    def infer(self, grad: Spec, factor: Spec) -> Result:
        return Result(grad.shape, grad.dtype)

    def rule(self, grad: Spec, factor: Spec) -> Rule:
        return Rule.elementwise(grad.ndim, 0, linear=FIRST)

    def kernel(self, ctx: KernelContext, grad: Array, factor: Array) -> Array:
        grad *= factor.astype(ctx.dtype)
        return grad


class ClipGradValue(Op):
    """Clamps a gradient to the range from `-limit` to `limit`, in place."""

    writes_operands = True

    def infer(self, grad: Spec, limit: Spec) -> Result:
        if not grad.dtype.is_floating_point:
            raise RuntimeError(f"clip_grad_value_: a gradient must be floating point, not {grad}.")
        return Result(grad.shape, grad.dtype)

    def rule(self, grad: Spec, limit: Spec) -> Rule:
        return Rule.elementwise(grad.ndim, 0)

    def kernel(self, ctx: KernelContext, grad: Array, limit: Scalar) -> Array:
        ctx.xp.maximum(grad, -limit, out=grad)
        return ctx.xp.minimum(grad, limit, out=grad)


class UpdateScale(Op):
    """The next loss scale, and the number of steps since it last changed."""

    def infer(self, scale: Spec, streak: Spec, *operands: Spec) -> Result | list[Result]:
        return _like([scale, streak])

    def rule(self, *operands: Spec) -> Rule:
        return WHOLE

    def kernel(
        self,
        ctx: KernelContext,
        scale: Array,
        streak: Array,
        overflowed: Array,
        growth: Scalar,
        backoff: Scalar,
        interval: Scalar,
    ) -> tuple[Array, Array]:
        xp = ctx.xp
        is_due = streak + 1 >= interval
        grown = xp.where(is_due & xp.isfinite(scale * growth), scale * growth, scale)
        return (
            xp.where(overflowed, scale * backoff, grown),
            xp.where(overflowed | is_due, 0, streak + 1),
        )
