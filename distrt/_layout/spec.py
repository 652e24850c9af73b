"""Specs, which hold a tensor's metadata: its global shape, dtype, layout and strides.

A tensor is a spec and this rank's shard. Ops infer their outputs from specs alone, and the
dispatcher caches its plans by the operands' specs.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, overload
from weakref import WeakValueDictionary

from distrt._layout import dtypes, strides
from distrt._layout.boxes import Box, box_shape
from distrt._layout.dtypes import DType
from distrt._layout.layout import HOST, Layout
from distrt._layout.strides import Strides
from distrt._layout.world import world


class Size(tuple[int, ...]):
    """A tensor's shape.

    >>> flow.ones(2, 3).shape.numel()
    6
    """

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload  # type: ignore[override]
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: int | slice) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if isinstance(item, tuple) else item

    def __repr__(self) -> str:
        return f"distrt.Size({list(self)})"


class Spec:
    """A tensor's global shape, dtype, layout and strides, like PyTorch's `DTensorSpec`.

    Specs are interned, so they are hashed and compared by identity. Get one from `make_spec`, and
    not from the constructor.

    >>> make_spec((2, 3), dtypes.float32, HOST)
    float32 (2, 3) local on cpu
    """

    __slots__ = (
        "__weakref__",
        "box",
        "dtype",
        "gather_axis",
        "is_contiguous",
        "is_number",
        "layout",
        "local_shape",
        "nbytes",
        "ndim",
        "numel",
        "shape",
        "size",
        "strides",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        layout: Layout,
        steps: Strides,
        gather_axis: int | None = None,
    ) -> None:
        self.shape = shape
        #: `shape`, as users see it.
        self.size = Size(shape)
        self.ndim = len(shape)
        self.numel = math.prod(shape)
        self.nbytes = self.numel * dtype.itemsize
        self.dtype = dtype
        self.layout = layout
        #: For ZeRO: the mesh axis along which the tensor is stored split, but is all-gathered for
        #: each use. Ops see it as broadcast there. The methods below return specs without a gather
        #: axis, unless they say otherwise.
        self.gather_axis = gather_axis
        self.strides = steps
        self.is_contiguous = strides.is_contiguous(shape, steps)
        #: Whether this stands for a Python number among an op's operands.
        self.is_number = False
        #: This rank's index box and shard shape, or None outside the placement. Only these two
        #: differ between ranks, so a plan's decisions must not depend on them.
        self.box = layout.box(shape, world.rank)
        self.local_shape = None if self.box is None else box_shape(self.box)

    @property
    def computed(self) -> Spec:
        """The spec that ops see: broadcast along `gather_axis`, if there is one."""
        axis = self.gather_axis
        return self if axis is None else self.with_layout(self.layout.whole_along(axis))

    @property
    def stored(self) -> Spec:
        """The spec without `gather_axis`: that of an ordinary tensor with the same shards."""
        return self if self.gather_axis is None else self.with_layout(self.layout)

    def gathered_along(self, axis: int | None) -> Spec:
        """This spec with the `gather_axis` given."""
        if axis is None:
            return self.stored
        key = (self.shape, self.dtype, self.layout, self.strides, axis)
        return _interned.get(key) or _interned.setdefault(key, Spec(*key))

    def with_dtype(self, dtype: DType) -> Spec:
        return make_spec(self.shape, dtype, self.layout, self.strides)

    def with_layout(self, layout: Layout) -> Spec:
        return make_spec(self.shape, self.dtype, layout, self.strides)

    def contiguous(self) -> Spec:
        return self.stored if self.is_contiguous else make_spec(self.shape, self.dtype, self.layout)

    def dense(self) -> Spec:
        """The spec of a copy: the same order of dimensions, without gaps or repeated elements."""
        if self.is_contiguous:
            return self.stored
        steps = strides.following(self.shape, [self.strides])
        return make_spec(self.shape, self.dtype, self.layout, steps)

    def holding(self, box: Box) -> Spec:
        """This spec for a kernel that gets `box` in place of the shard. It is not interned."""
        spec = copy.copy(self)
        spec.box, spec.local_shape = box, box_shape(box)
        return spec

    def __repr__(self) -> str:
        if self.is_number:
            return f"{self.dtype._kind.name.lower()} number"
        return f"{self.dtype._name} {self.shape} {self.layout}"


_interned: WeakValueDictionary[object, Spec] = WeakValueDictionary()


def make_spec(
    shape: Sequence[int], dtype: DType, layout: Layout, steps: Strides | None = None
) -> Spec:
    shape = tuple(shape)
    if steps is not None and strides.is_contiguous(shape, steps):
        steps = None
    key = (shape, dtype, layout, steps)
    return _interned.get(key) or _interned.setdefault(
        key, Spec(shape, dtype, layout, strides.dense(shape) if steps is None else steps)
    )


def live_specs() -> list[Spec]:
    """The interned specs that are still referenced."""
    return list(_interned.values())


def forget_global_specs() -> None:
    """Make new specs from now on, since the old ones have the boxes of another rank."""
    for key, spec in list(_interned.items()):
        if spec.layout.placement is not None:
            del _interned[key]


def _number_spec(dtype: DType) -> Spec:
    spec = Spec((), dtype, HOST, ())
    spec.is_number = True
    return spec


#: The specs that stand for Python numbers among an op's operands. Only their dtype's category
#: counts in promotion, so they stay the same when the default dtype changes.
NUMBER_SPECS = {kind: _number_spec(dtype) for kind, dtype in dtypes.DEFAULTS.items()}


def common_dtype(specs: Sequence[Spec]) -> DType:
    """The dtype to which operands are promoted, by PyTorch's rules.

    Tensors with dimensions decide. A 0-d tensor, and after it a number, counts only if it is of a
    higher category (bool < integer < float).
    """
    result: DType | None = None
    for tier in (
        [spec.dtype for spec in specs if spec.ndim],
        [spec.dtype for spec in specs if not spec.ndim and not spec.is_number],
        [dtypes.DEFAULTS[spec.dtype._kind] for spec in specs if spec.is_number],
    ):
        if not tier:
            continue
        candidate = tier[0]
        for dtype in tier[1:]:
            candidate = dtypes.promote_types(candidate, dtype)
        if result is None or candidate._kind > result._kind:
            result = candidate
    assert result is not None
    return result
