"""A linear layer and the cross-entropy of its logits, without holding all the logits."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from typing import Any

from distrt._backends.plans import plan_cache
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.plan import Plan
from distrt._core.state import Scope, state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.losses.chunks import (
    LinearCrossEntropy,
    LinearCrossEntropyBlocks,
    LinearCrossEntropyWithGradients,
    can_compute_gradients_early,
)
from distrt._ops.losses.classes import (
    check_scores,
    check_smoothing,
    checked_labels,
    cross_entropy,
    sample_weights,
)
from distrt._ops.losses.labels import per_sample_layout
from distrt._ops.losses.logits import combine_blocks, record_as, whole
from distrt._ops.losses.reduction import chosen_reduction, reduce_losses, reduce_total
from distrt._ops.losses.split_classes import has_even_samples, total_with_gradients
from distrt._ops.normalization.softmaxes import is_split
from distrt._ops.products.linear import Linear, linear

_NAME = "linear_cross_entropy"
_ASPECT_RATIO = re.compile(r"aspect_ratio(?::(0*[1-9][0-9]*))?")


@dataclass(frozen=True, slots=True)
class LinearCrossEntropyOptions:
    """How many samples `linear_cross_entropy` takes at a time. Without options it chooses itself.

    Args:
        allow_retain_graph: Accepted as in PyTorch. Backward can always be repeated.
        batch_chunk_size: The samples in a chunk, on each rank.
        chunking_method: "auto" leaves the size to `batch_chunk_size`, or else to distrt. With
            "aspect_ratio" a chunk's logits are about as large as the input, and with
            "aspect_ratio:N" they are N times smaller. None without a size makes one chunk.
        acc_policy: Accepted as in PyTorch. Sums of half precision are always kept in float32.
        acc_dtype: Likewise.

    >>> flow.nn.LinearCrossEntropyOptions(batch_chunk_size=256).batch_chunk_size
    256
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DType | None = None

    def __post_init__(self) -> None:
        size, method = self.batch_chunk_size, self.chunking_method
        floats = [dtype for dtype in dtypes.ALL if dtype.is_floating_point]
        if size is not None and not (isinstance(size, int) and size > 0):
            problem = f"batch_chunk_size must be a positive integer or None, not {size!r}"
        elif method not in (None, "auto") and not _ASPECT_RATIO.fullmatch(str(method)):
            problem = (
                "chunking_method must be 'auto', 'aspect_ratio', 'aspect_ratio:N' or None, not "
                f"{method!r}"
            )
        elif self.acc_policy not in ("auto", "accurate", "balanced", "compact"):
            problem = (
                "acc_policy must be 'auto', 'accurate', 'balanced' or 'compact', not "
                f"{self.acc_policy!r}"
            )
        elif self.acc_dtype not in (None, *floats):
            problem = f"acc_dtype must be a floating point dtype or None, not {self.acc_dtype!r}"
        else:
            return
        raise ValueError(f"LinearCrossEntropyOptions: {problem}.")

    def _chunk_rows(self, samples: int, features: int, classes: int) -> int | None:
        size, samples = self.batch_chunk_size, max(samples, 1)
        if self.chunking_method == "auto":
            return size
        if self.chunking_method is None:
            return size or samples
        ratio = _ASPECT_RATIO.fullmatch(self.chunking_method)
        assert ratio is not None
        balanced = -(-samples // max(-(-classes // max(features, 1)), 1))
        rows = min(max((1 << (balanced - 1).bit_length()) // int(ratio[1] or 1), 1), samples)
        if size is not None and min(size, samples) != rows:
            raise ValueError(
                f"{_NAME}: batch_chunk_size is {size}, but {self.chunking_method!r} gives chunks "
                f"of {rows} samples. Set only one of them."
            )
        return rows


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, in far less memory.

    The logits are made and used up a chunk of samples at a time. For a mean or a sum the gradients
    are computed in the same pass. Backward computes the logits again with `reduction="none"`, in
    float16, and where the classes are split and ranks hold unequal numbers of samples. Targets that
    are probabilities, a weight of more than two dimensions and second derivatives need all the
    logits at once.

    Args:
        input: (samples, features), or (features,) for one sample. The samples may be split.
        linear_weight: (classes, features), or (classes, d1, ..., features) for a loss at each
            position. If the classes are split, only values per sample move between ranks.
        target: Class indices, or probabilities with the shape of the logits.
        linear_bias: The shape of `linear_weight` without the features.
        weight: A factor for each class.
        reduction: "mean", "sum" or "none".
        ignore_index: A class index whose samples do not count. By default it is -100.
        label_smoothing: The part of each target that is spread evenly over all classes.
        options: Sets the size of a chunk.

    >>> x, table, labels = flow.ones(3, 4), flow.zeros(2, 4), flow.tensor([0, 1, -100])
    >>> round(flow.nn.functional.linear_cross_entropy(x, table, labels).item(), 4)
    0.6931
    """
    reduction = chosen_reduction(_NAME, None, None, reduction)
    check_smoothing(_NAME, label_smoothing)
    shape = _logits_shape(input, linear_weight, linear_bias)
    if options is not None and not isinstance(options, LinearCrossEntropyOptions):
        raise TypeError(
            f"{_NAME}: options must be a LinearCrossEntropyOptions, not {type(options).__name__}."
        )
    has_probabilities = tensor_argument(_NAME, target, "target")._spec.shape == shape
    if has_probabilities and ignore_index is not None:
        raise RuntimeError(f"{_NAME}: ignore_index is given, but the target holds probabilities.")
    ignored = -100 if ignore_index is None else operator.index(ignore_index)

    # Chunks would save nothing for a single sample, or for targets as large as the logits.
    if has_probabilities or len(shape) != 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), bias).reshape(shape)
        return cross_entropy(
            logits, target, weight, None, ignored, None, reduction, label_smoothing
        )

    bias_spec = type(None) if linear_bias is None else linear_bias._spec
    spec = _logits_spec(state.autocast, input._spec, linear_weight._spec, bias_spec)
    _, dtype = check_scores(_NAME, spec, target, weight)
    # Split the samples as the logits' rows would be split.
    by_sample = per_sample_layout(spec, 1)
    labels = convert(_NAME, checked_labels(_NAME, spec, target, weight, 1), layout=by_sample)
    x, weight = convert(_NAME, input, layout=by_sample), whole(_NAME, weight)
    operands = x, linear_weight, linear_bias, labels, weight
    attributes: dict[str, Any] = {
        "dtype": spec.dtype,
        "ignore_index": ignored,
        "smoothing": float(label_smoothing),
        "chunk_rows": options and options._chunk_rows(shape[0], input.shape[1], shape[1]),
    }
    count = sample_weights(labels, weight, ignored) if reduction == "mean" else None
    needs = tuple(state.grad_enabled and t is not None and t.requires_grad for t in operands[:3])

    if reduction != "none" and any(needs) and can_compute_gradients_early(spec.dtype):
        early: dict[str, Any] = attributes | {"needs": needs}
        if not is_split(spec, 1):
            total = apply(LinearCrossEntropyWithGradients, *operands, **early)[0]
            return reduce_total(_NAME, total, dtype, count)
        if has_even_samples(spec):
            total = total_with_gradients(LinearCrossEntropyWithGradients(**early), spec, operands)
            return reduce_total(_NAME, total, dtype, count)

    if is_split(spec, 1):
        parts = spec.layout.parts(1)
        blocks = apply(LinearCrossEntropyBlocks, *operands, parts=parts, **attributes)
        outputs = combine_blocks(_NAME, blocks, 1)
        record_as(LinearCrossEntropy(**attributes), operands, outputs)
    else:
        outputs = apply(LinearCrossEntropy, *operands, **attributes)
    return reduce_losses(_NAME, outputs[0], reduction, dtype, count)


@plan_cache(256)
def _logits_spec(scope: Scope, *operands: Spec | type) -> Spec:
    """The dtype and the layout that `linear` would give the logits."""
    return Plan(Linear(), scope, operands).outputs[0]


def _logits_shape(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    x = tensor_argument(_NAME, input)._spec.shape
    table = tensor_argument(_NAME, weight, "linear_weight")._spec.shape
    if len(x) not in (1, 2):
        raise RuntimeError(
            f"{_NAME}: the input must be (samples, features) or (features,), not {x}. Flatten the "
            "leading dimensions of the input and of the target."
        )
    if len(table) < 2 or table[-1] != x[-1]:
        raise RuntimeError(
            f"{_NAME}: an input of shape {x} needs a linear_weight of shape (classes, {x[-1]}), "
            f"not {table}."
        )
    if len(table) > 2 and len(x) == 1:
        raise RuntimeError(
            f"{_NAME}: a linear_weight of shape {table} gives a loss at each position, which needs "
            f"an input of shape (samples, {x[-1]}), not {x}."
        )
    if bias is not None and tensor_argument(_NAME, bias, "linear_bias").shape != table[:-1]:
        raise RuntimeError(
            f"{_NAME}: linear_bias must have the shape {table[:-1]}, not {bias._spec.shape}."
        )
    return (*x[:-1], *table[:-1])
