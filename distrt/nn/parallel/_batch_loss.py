"""Combines the losses of a pipeline's micro-batches into the loss of the batch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.layout import broadcast_layout
from distrt._layout.placement import Placement
from distrt._layout.spec import make_spec
from distrt._ops.creation.filled import filled
from distrt._ops.creation.limits import finfo
from distrt._ops.losses.means import Correction, means_behind, warn_if_counts_differ

_FORMS = "Pipeline: loss_fn must return a mean, or a pair (sum, count)"


class _Part(NamedTuple):
    """What `loss_fn` gave for one micro-batch."""

    loss: Tensor
    rows: int
    #: For each mean loss that went into it: its value if there is no tape, and its count.
    means: list[tuple[Tensor | None, Tensor]]


class BatchLoss:
    """Adds up the micro-batches' losses, each of which is a mean or a pair (sum, count).

    With counts, the total is known only at the end, when most backward passes have run. So each sum
    is divided by an estimate of the total, which keeps the gradients near the size that the loss
    scale was chosen for. `correction` then makes up the difference.
    """

    def __init__(self, rows: int, constants: Sequence[Tensor], is_global: bool) -> None:
        """`constants` are the same for all micro-batches. `is_global` describes the stages."""
        self._rows, self._constants, self._is_global = rows, constants, is_global
        self._dtype = dtypes.float32
        self._parts: list[_Part] = []
        #: Each micro-batch's count, if they are weighted by counts and not by rows.
        self._counts: list[Tensor] = []
        self._estimate: Tensor | float = 1.0
        self._has_pairs = False

    def add(self, compute: Callable[[], object], rows: int) -> Tensor:
        """Compute the loss of a micro-batch of `rows` rows, and return what to differentiate."""
        seen: list[tuple[Tensor, Tensor]] = []
        with override(counted_means=seen):
            returned, count = compute(), None
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned, count = returned
        loss = _scalar("loss", returned)
        if not loss.dtype.is_floating_point:
            raise TypeError(f"{_FORMS}, in floating point, but the loss is {loss.dtype}.")
        if self._parts and (count is not None) != self._has_pairs:
            raise TypeError(f"{_FORMS}, but it returned each for some micro-batches.")
        self._dtype, self._has_pairs = loss.dtype, count is not None
        if loss.dtype is not dtypes.float64:
            loss = convert("Pipeline", loss, dtypes.float32)
        if count is not None:
            return self._add_pair(loss, _count_beside(loss, count), rows)
        if loss.requires_grad:
            return self._add_mean(loss, rows)
        self._parts.append(_Part(loss, rows, list(seen)))
        return loss

    def _add_pair(self, loss: Tensor, count: Tensor, rows: int) -> Tensor:
        if not self._parts:
            per_row = count / rows
            self._estimate = per_row.masked_fill(per_row == 0, 1) * self._rows
        self._parts.append(_Part(loss.detach(), rows, []))
        self._counts.append(count)
        return loss / self._estimate

    def _add_mean(self, loss: Tensor, rows: int) -> Tensor:
        assert loss._node is not None
        means, is_scaled_mean = means_behind([loss._node], self._constants)
        is_scaled_mean = is_scaled_mean and self._can_weigh(loss, means[0].count)
        # The first micro-batch decides between counts and rows.
        by_counts = bool(self._counts) if self._parts else is_scaled_mean
        self._parts.append(_Part(loss.detach(), rows, [(None, mean.count) for mean in means]))
        if not by_counts:
            return loss * (rows / self._rows)
        if not self._counts:
            self._estimate = means[0].samples * self._rows / rows
        if is_scaled_mean:
            means[0].count_every_sample()
            self._counts.append(_count_beside(loss, means[0].count))
            return loss * (means[0].samples / self._estimate)
        # A loss of another form, as for a micro-batch without labels, counts by its rows.
        self._counts.append(_count_beside(loss, self._estimate * rows / self._rows))
        return loss * (rows / self._rows)

    def _can_weigh(self, loss: Tensor, count: Tensor) -> bool:
        """Whether `count` is global if the loss or the gradients are, and only then."""
        return count.is_global == loss.is_global and (count.is_global or not self._is_global)

    def correction(self) -> Correction | None:
        """What to apply to the gradients at the end, or None if they need nothing."""
        return Correction("Pipeline", self._estimate, self._counts) if self._counts else None

    def value(self) -> Tensor:
        """The batch's loss. A global one is broadcast on all ranks."""
        losses = [part.loss for part in self._parts]
        counts = self._counts or self._counts_without_tape()
        if self._has_pairs:
            loss = _total(losses) / _total(counts)
        elif counts:
            pairs = zip(losses, counts, strict=True)
            loss = _total([x.masked_fill(n == 0, 0) * n for x, n in pairs]) / _total(counts)
        else:
            loss = _total([part.loss * (part.rows / self._rows) for part in self._parts])
            warn_if_counts_differ(
                "Pipeline",
                [[count for _, count in part.means] for part in self._parts],
                [part.rows for part in self._parts],
                "Otherwise return a pair (sum, count) from loss_fn.",
            )
        layout = loss._spec.layout
        if layout.placement is not None:
            layout = broadcast_layout(Placement.all(layout.device.type))
        return convert("Pipeline", loss, self._dtype, layout)

    def _counts_without_tape(self) -> list[Tensor]:
        """The counts, if each loss is the same multiple of its one mean. Otherwise an empty list.

        Under `no_grad` only the values can show that.
        """
        factors, counts = [], []
        for loss, _, means in self._parts:
            if len(means) != 1:
                return []
            ((mean, count),) = means
            if mean is None or not self._can_weigh(loss, count):
                return []
            counts.append(_count_beside(loss, count))
            if count.item() and (value := mean.item()):
                factors.append(loss.item() / value)
        rounding = 4 * max(finfo(self._dtype).eps, finfo(dtypes.float32).eps)
        is_constant = all(math.isclose(each, factors[0], rel_tol=rounding) for each in factors)
        return counts if is_constant else []


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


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
