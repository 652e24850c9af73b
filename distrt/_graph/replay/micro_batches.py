"""Splits a call's inputs into micro-batches, and joins their outputs."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

from distrt._core.tensor import Tensor, pytree
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.boxes import nested_pieces
from distrt._ops.shaping import cat, stack

_explicit = explicit_transfers("a batch is cut into micro-batches, or joined", "nn.Graph")


class Weighting(enum.Enum):
    """How the gradients of a call's micro-batches are weighted."""

    #: The call has a single batch.
    NONE = enum.auto()
    ROWS = enum.auto()
    #: By the labels that count, if the loss is a mean times a constant, and otherwise by rows.
    COUNTS = enum.auto()


@_explicit
def split_batch(arguments: Any, count: int) -> list[tuple[Any, float]]:
    """Return each micro-batch's arguments, in the original layouts, and its fraction of rows."""
    if count == 1:
        return [(arguments, 1.0)]
    inputs, _ = pytree.flatten(arguments)
    lengths = {tensor.shape[0] for tensor in inputs if tensor.ndim}
    if len(lengths) != 1 or min(lengths) < count:
        raise RuntimeError(
            f"nn.Graph: {count} accumulation steps need inputs that all have the same number of "
            f"rows, at least {count}, but the shapes are {[tuple(x.shape) for x in inputs]}."
        )
    (length,) = lengths

    def micro_batch(rows: range, tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor
        return convert("nn.Graph", tensor[rows.start : rows.stop], layout=tensor._spec.layout)

    return [
        (pytree.map_tensors(arguments, functools.partial(micro_batch, rows)), len(rows) / length)
        for rows in nested_pieces(length, [count])
    ]


@_explicit
def join_outputs(returned: Sequence[Any]) -> Any:
    """Concatenate the micro-batches' tensors along dimension 0, and stack the 0-d ones."""
    if len(returned) == 1:
        return returned[0]
    tensors, skeletons = zip(*map(pytree.flatten, returned), strict=True)
    joined = [cat(parts) if parts[0].ndim else stack(parts) for parts in zip(*tensors, strict=True)]
    return pytree.unflatten(skeletons[0], joined)
