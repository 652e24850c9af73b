"""Linear maps that work on one spatial dimension after another: averages and interpolations."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec

#: The (input position, weight) pairs whose sum is one output.
Terms = list[tuple[int, float]]


class Filter(Hashable, Protocol):
    """A linear map of one dimension."""

    def count(self, size: int) -> int:
        """The output's size."""

    def terms(self, size: int) -> list[Terms]:
        """The terms of each output position."""


class _Table(NamedTuple):
    """Terms as arrays of shape (most terms, outputs)."""

    positions: Array
    #: None if each output is a copy of one input.
    weights: Array | None
    #: Whether some outputs have fewer terms. Their other positions are one past the end.
    is_ragged: bool


def _terms(filter: Filter, size: int, transposed: bool) -> list[Terms]:
    if not transposed:
        return filter.terms(size)
    inputs: list[Terms] = [[] for _ in range(size)]
    for output, terms in enumerate(filter.terms(size)):
        for position, weight in terms:
            inputs[position].append((output, weight))
    return inputs


# A CUDA graph keeps the addresses of these small tables, so none may be evicted.
@functools.cache
def _table(backend: Backend, dtype: DType, filter: Filter, size: int, transposed: bool) -> _Table:
    outputs, end = _terms(filter, size, transposed), filter.count(size) if transposed else size
    positions = np.full((max(map(len, outputs), default=0), len(outputs)), end)
    weights = np.ones(positions.shape)
    for output, terms in enumerate(outputs):
        for index, term in enumerate(terms):
            positions[index, output], weights[index, output] = term
    copies = len(weights) == 1 and (weights == 1).all()
    return _Table(
        backend.from_host(positions),
        None if copies else backend.from_host(weights.astype(dtype._numpy)),
        bool((positions == end).any()),
    )


def _filtered(ctx: KernelContext, x: Array, axis: int, table: _Table) -> Array:
    if table.is_ragged:
        # Missing terms read an appended zero. A weight of zero would give NaN for an infinite
        # input.
        zeros = ctx.xp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
        x = ctx.xp.concatenate([x, zeros], axis=axis)
    if table.weights is None:
        return x.take(table.positions[0], axis=axis)
    terms = x.take(table.positions, axis=axis)
    terms *= table.weights.reshape(*table.weights.shape, *[1] * (x.ndim - axis - 1))
    return terms.sum(axis=axis)


def planes(ndim: int, spatial: int) -> list[int | None]:
    """The factors of a tensor whose last `spatial` dimensions are needed whole."""
    return [*range(ndim - spatial), *[None] * spatial]


class Resample(Op):
    """Applies a filter to each of the last dimensions, or else the filters' transposes."""

    filters: tuple[Filter, ...]
    #: The sizes that the filters take.
    sizes: tuple[int, ...]
    transposed: bool = False

    def infer(self, x: Spec) -> Result:
        made: Sequence[int] = self.sizes
        if not self.transposed:
            made = [f.count(size) for f, size in zip(self.filters, self.sizes, strict=True)]
        return Result((*x.shape[: -len(made)], *made), x.dtype)

    def rule(self, x: Spec) -> Rule:
        factors = planes(x.ndim, len(self.filters))
        return Rule([factors], [factors], linear=FIRST)

    def terms(self) -> list[list[Terms]]:
        """The terms of each output position, for each filtered dimension."""
        pairs = zip(self.filters, self.sizes, strict=True)
        return [_terms(filter, size, self.transposed) for filter, size in pairs]

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        dtype, first = dtypes.widened(ctx.outputs[0].dtype), x.ndim - len(self.filters)
        for axis, (filter, size) in enumerate(zip(self.filters, self.sizes, strict=True), first):
            x = _filtered(ctx, x, axis, _table(ctx.backend, dtype, filter, size, self.transposed))
        return x

    def grad_x(self, grad: Tensor) -> Tensor:
        flipped = not self.transposed
        return apply(type(self), grad, filters=self.filters, sizes=self.sizes, transposed=flipped)
