"""Combines the losses of a pipeline's micro-batches into the loss of the batch."""

from __future__ import annotations

import numbers

from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.layout import global_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B
from distrt._layout.spec import make_spec
from distrt._ops.creation.filled import filled

_FORMS = "Pipeline: loss_fn must return a mean, or a pair (sum, count)"


class BatchLoss:
    """Adds up the micro-batches' losses, each of which is a mean or a pair (sum, count).

    With pairs, the total count is known only at the end, when most backward passes have run. So
    each sum is divided by an estimate of the total, which keeps the gradients near the size that
    the loss scale was chosen for. `correction` then makes up the difference.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._dtype = dtypes.float32
        self._sums: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._estimate: Tensor | None = None

    def add(self, returned: object, rows: int) -> Tensor:
        """Take what `loss_fn` gave for `rows` rows, and return its part of the batch's loss."""
        count = None
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned, count = returned
        loss = _scalar("loss", returned)
        if not loss.dtype.is_floating_point:
            raise TypeError(f"{_FORMS}, in floating point, but the loss is {loss.dtype}.")
        if self._sums and (count is None) != (self._estimate is None):
            raise TypeError(f"{_FORMS}, but it returned each for some micro-batches.")
        self._dtype = loss.dtype
        if loss.dtype is not dtypes.float64:
            loss = convert("Pipeline", loss, dtypes.float32)
        if count is None:
            part = loss * (rows / self._rows)
            self._sums.append(part.detach())
            return part
        self._sums.append(loss.detach())
        self._counts.append(_count_beside(loss, count))
        if self._estimate is None:
            self._estimate = _nonzero(self._counts[0] / rows) * self._rows
        return loss / self._estimate

    def correction(self) -> Tensor | None:
        """The factor to multiply the gradients by at the end, or None if they need none."""
        return None if self._estimate is None else self._estimate / _nonzero(_total(self._counts))

    def value(self) -> Tensor:
        """The batch's loss. A global one is broadcast on all ranks."""
        loss = _total(self._sums)
        if self._counts:
            loss = loss / _total(self._counts)
        layout = loss._spec.layout
        if layout.placement is not None:
            layout = global_layout(Placement.all(layout.device.type), (B,))
        return convert("Pipeline", loss, self._dtype, layout)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _nonzero(count: Tensor) -> Tensor:
    return count.masked_fill(count == 0, 1)


def _scalar(role: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{_FORMS}, but the {role} is a {type(value).__name__}, not a tensor.")
    if value._spec.numel != 1:
        raise ValueError(f"{_FORMS}, but the {role} has the shape {value._spec.shape}. Reduce it.")
    return value.reshape(()) if value.ndim else value


def _count_beside(loss: Tensor, count: object) -> Tensor:
    layout = loss._spec.layout.replicated()
    if isinstance(count, numbers.Real):
        return filled(make_spec((), loss.dtype, layout), float(count))
    count = _scalar("count", count)
    if count.requires_grad:
        raise RuntimeError(f"{_FORMS}, and the count must not require grad. Use count.detach().")
    if count.is_global != loss.is_global:
        raise RuntimeError(
            f"{_FORMS}, both global or both local, but they are {loss._spec} and {count._spec}."
        )
    return convert("Pipeline", count, loss.dtype, layout)
