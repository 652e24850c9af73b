"""The outputs of `LinearCrossEntropyWithGradients` for classes that are split.

A chunk's gradient needs the logsumexp over all classes, so the ranks exchange a few values per
sample in the middle of each chunk. An op never communicates, so this loop is made of tensor ops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distrt._core.dispatch.dispatcher import apply
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec
from distrt._ops.losses.chunks import LinearCrossEntropyWithGradients, rows_per_chunk
from distrt._ops.losses.logits import CrossEntropyBackward, outputs_for_split_classes, record_as
from distrt._ops.products.linear import linear
from distrt._ops.shaping.joining import cat

_NAME = "linear_cross_entropy"


def has_even_samples(logits: Spec) -> bool:
    """Whether all ranks hold equally many samples, so that they can cut them alike."""
    return logits.shape[0] % math.prod(logits.layout.parts(0)) == 0


def total_with_gradients(
    op: LinearCrossEntropyWithGradients, logits: Spec, operands: Sequence[Any]
) -> Tensor:
    """The sum of the losses, recorded as the result of `op`. `logits` gives the layout to use."""
    with override(grad_enabled=False, autocast=()):
        outputs = _outputs(op, logits, operands)
    record_as(op, operands, outputs)
    return outputs[0]


def _outputs(
    op: LinearCrossEntropyWithGradients, logits: Spec, operands: Sequence[Any]
) -> list[Tensor]:
    x, weight, bias, labels, class_weights = operands
    layout, wide = logits.layout, dtypes.widened(op.dtype)
    by_class = layout.with_sbp([split(0) if entry == split(1) else B for entry in layout.sbp])
    weight = convert(_NAME, weight, op.dtype, by_class)
    bias = None if bias is None else convert(_NAME, bias, op.dtype, by_class)
    options: dict[str, Any] = {"dim": 1, "ignore_index": op.ignore_index, "smoothing": op.smoothing}

    # A chunk takes the same range of every shard's samples, so no sample moves.
    shards = math.prod(layout.parts(0))
    samples, classes = logits.shape[0] // shards, logits.shape[1] // math.prod(layout.parts(1))
    size = op.chunk_rows or rows_per_chunk(layout.device.type, samples, classes)
    x, labels = (t.unflatten(0, (shards, samples)) for t in (convert(_NAME, x, op.dtype), labels))

    losses, of_x, of_weight, of_bias = [], [], None, None
    for start in range(0, max(samples, 1), size):
        rows, targets = (t[:, start : start + size] for t in (x, labels))
        shape, rows, targets = targets.shape, rows.flatten(0, 1), targets.flatten()
        inputs = linear(rows, weight, bias), targets, class_weights
        loss, peak, total = outputs_for_split_classes(_NAME, *inputs, **options)
        one = loss.new_ones(()).expand(loss.shape)
        of_logits = apply(CrossEntropyBackward, one, *inputs, peak, total, **options)
        del inputs
        losses.append(loss.unflatten(0, shape))
        if op.needs[0]:
            of_x.append(convert(_NAME, of_logits @ weight, wide).unflatten(0, shape))
        if op.needs[1]:
            of_weight = _added(of_weight, convert(_NAME, of_logits.T @ rows, wide))
        if op.needs[2]:
            of_bias = _added(of_bias, of_logits.sum(0, dtype=wide))
        del of_logits

    all_losses = cat(losses, 1).flatten()
    gradients = cat(of_x, 1).flatten(0, 1) if of_x else None, of_weight, of_bias
    return [all_losses.sum(), all_losses, *(each for each in gradients if each is not None)]


def _added(total: Tensor | None, addend: Tensor) -> Tensor:
    return addend if total is None else total.add_(addend)
