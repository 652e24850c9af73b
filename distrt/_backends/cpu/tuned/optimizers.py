"""The steps of Adam and SGD, each as one pass that writes into the parameter and its state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import flat, outermost_first
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, load, sqrt, store


@loop
def _adam(
    start: int,
    stop: int,
    param: Array,
    means: Array,
    squares: Array,
    grad: Array,
    sign: float,
    penalty: float,
    shrink: float,
    beta1: float,
    beta2: float,
    size: float,
    correction: float,
    eps: float,
) -> None:
    for i in range(start, stop, LANES):
        count = stop - i
        value, slope = load(param, i, count), load(grad, i, count) * sign
        if penalty:
            slope += value * penalty
        mean = load(means, i, count)
        mean += (slope - mean) * (1 - beta1)
        square = load(squares, i, count) * beta2 + slope * (1 - beta2) * slope
        store(means, i, count, mean)
        store(squares, i, count, square)
        store(param, i, count, value * shrink - mean * size / (sqrt(square) * correction + eps))


@loop
def _sgd(
    start: int,
    stop: int,
    param: Array,
    buffers: Array | None,
    grad: Array,
    sign: float,
    penalty: float,
    lr: float,
    momentum: float,
    grad_weight: float,
    nesterov: bool,
) -> None:
    for i in range(start, stop, LANES):
        count = stop - i
        value, slope = load(param, i, count), load(grad, i, count) * sign
        if penalty:
            slope += value * penalty
        if buffers is not None:
            buffer = load(buffers, i, count) * momentum + slope * grad_weight
            store(buffers, i, count, buffer)
            slope = slope + buffer * momentum if nesterov else buffer
        store(param, i, count, value - slope * lr)


def _step(compiled: Any, targets: Sequence[Array | None], grad: Array, *settings: Any) -> Any:
    """Run a step, and return the updated arrays. One in another memory order is copied first."""
    param: Array = targets[0]
    order = None if param.flags.c_contiguous else outermost_first(param.strides)
    results: list[Array] = []
    arrays: list[Array | None] = []
    for target in targets:
        if target is None:
            arrays.append(None)
            continue
        ordered = target if order is None else target.transpose(order)
        if not (ordered.flags.c_contiguous and ordered.flags.writeable):
            ordered = ordered.copy()
            target = ordered if order is None else ordered.transpose(np.argsort(order))
        results.append(target)
        arrays.append(flat(ordered))
    arrays.append(flat(grad if order is None else grad.transpose(order)))
    parallel.run(compiled, grad.size, len(arrays) * grad.size, *arrays, *settings)
    return results if len(results) > 1 else results[0]


def _gradient_settings(op: Any, weight_decay: float) -> tuple[float, float]:
    return -1.0 if op.maximize else 1.0, weight_decay if op.penalizes else 0.0


def adam(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(*operands: Any) -> Any:
        *targets, grad, count, skip = operands[:6]
        if skip:
            return targets
        weight_decay, lr, beta1, beta2, eps = map(float, operands[6:])
        shrink = 1 - lr * weight_decay if op.shrinks else 1.0
        size = lr / (1 - beta1 ** float(count))
        correction = 1 / math.sqrt(1 - beta2 ** float(count))
        settings = shrink, beta1, beta2, size, correction, eps
        return _step(_adam, targets, grad, *_gradient_settings(op, weight_decay), *settings)

    is_amsgrad = len(ctx.outputs) > 3
    return None if is_amsgrad else kernel


def sgd(op: Any, ctx: KernelContext) -> Kernel:
    def kernel(*operands: Any) -> Any:
        param, *state, grad, count, skip = operands[:-4]
        if skip:
            return (param, *state) if state else param
        weight_decay, lr, momentum, dampening = map(float, operands[-4:])
        # The first gradient starts the buffer in full.
        grad_weight = 1 - dampening if count is not None and count > 1 else 1.0
        settings = *_gradient_settings(op, weight_decay), lr, momentum, grad_weight, op.nesterov
        return _step(_sgd, [param, state[0] if state else None], grad, *settings)

    return kernel
