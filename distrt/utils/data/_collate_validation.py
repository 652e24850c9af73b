"""Checks that the batches from a user's `collate_fn` can be concatenated along dimension 0.

With `split(0)` each rank collates only its own samples. The concatenation equals the batch of a
single process only if each row belongs to one sample and does not depend on the other samples. A
time-first batch, or one with offsets into itself, would otherwise be silently wrong.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.views import refresh
from distrt.utils.data._collate import is_plain
from distrt.utils.data._pytree_spec import Path, name_of, tensors_in
from distrt.utils.data._rng import ForkedRngs, fingerprint

_Fields = dict[Path, Tensor]
_PER_SAMPLE = "a tensor of a single sample"


class CollateValidator:
    """Validates each batch by its shapes, and probes `collate` once if the shapes are ambiguous."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._has_probed = False

    def require(self, samples: list[Any], batch: Any) -> None:
        fields = dict(tensors_in(batch))
        of_samples = {id(tensor) for _, tensor in tensors_in(samples)}
        for path, tensor in fields.items():
            if id(tensor) in of_samples:
                raise _error(path, f"is {_PER_SAMPLE}")
        if not self._has_probed and (ambiguous := _ambiguous_fields(fields, len(samples))):
            self._probe(samples, fields, ambiguous)
            self._has_probed = True

    def _probe(self, samples: list[Any], fields: _Fields, ambiguous: list[Path]) -> None:
        """Collate the samples twice over, and raise unless each row then appears twice.

        Values are compared only if `collate` is deterministic.
        """
        rngs = ForkedRngs()
        try:
            with rngs:
                again, twice = self._fields_of(samples), self._fields_of(samples * 2)
                is_random = rngs.have_advanced()
        except Exception:
            # `collate` may require one batch size, or have consumed the samples. Both are allowed.
            return
        if again.keys() == fields.keys() < twice.keys():
            raise _error(ambiguous[0], f"is {_PER_SAMPLE}")
        for path in ambiguous:
            if path not in again or path not in twice:
                continue
            once, doubled = fields[path], twice[path]
            repeats = not is_random and _are_equal(once, again[path])
            if doubled.shape[:1] == once.shape[:1] and (repeats or doubled.shape != once.shape):
                raise _error(
                    path,
                    f"has the shape {tuple(once.shape)} for {len(samples)} samples and "
                    f"{tuple(doubled.shape)} for {2 * len(samples)}",
                )
            if repeats and not _has_each_row_twice(doubled, once):
                raise _error(path, "has values that depend on the other samples in the batch")

    def _fields_of(self, samples: list[Any]) -> _Fields:
        return dict(tensors_in(self._collate([copy.deepcopy(sample) for sample in samples])))


def _ambiguous_fields(fields: _Fields, rows: int) -> list[Path]:
    """The fields whose shapes do not show that dimension 0 is the batch dimension."""
    shapes = {path: tensor._spec.shape for path, tensor in fields.items()}
    alike = collections.Counter((path[:-1], shape) for path, shape in shapes.items())
    return [
        path
        for path, shape in shapes.items()
        if shape[:1] not in ((), (0,))
        and (shape[0] != rows or rows in shape[1:] or alike[path[:-1], shape] == rows > 2)
    ]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if not (is_plain(first) and is_plain(second)):
        return False
    return first.shape == second.shape and fingerprint(first) == fingerprint(second)


def _has_each_row_twice(doubled: Tensor, once: Tensor) -> bool:
    """Compare sums with a tolerance: `collate` may sort the rows, or round differently by size."""
    rows, more = (refresh(tensor)._data.astype(np.complex128) for tensor in (once, doubled))
    if more.shape != (2 * len(rows), *rows.shape[1:]):
        return False
    with np.errstate(all="ignore"):
        error = abs(more.sum(0) - 2 * rows.sum(0))
        return not (error > 0.01 * abs(rows).sum(0) + 1e-4 * abs(rows).max(initial=0)).any()


def _error(path: Path, problem: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader: from collate_fn, {name_of(path)} {problem}. With split(0) each rank collates "
        "its own samples, and the results are joined along dimension 0. Stack or concatenate the "
        "samples along that dimension, or pass sbp=flow.sbp.broadcast or split(1), with which "
        "every rank collates the whole batch."
    )
