"""`x[...]` and `x[...] = value`.

As in PyTorch, integers, slices and None act first and give a view. Index tensors and masks then
act on that view.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from distrt._core.dispatch.op import Number
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.formatting import type_name
from distrt._layout.layout import HOST
from distrt._ops.arguments import tensor_argument
from distrt._ops.indexing.arrays import (
    Index,
    IndexAccumulate,
    IndexPut,
    UnsafeIndex,
    UnsafeIndexPut,
    indexed,
    indexed_shape,
    same_dtype,
)
from distrt._ops.indexing.masks import MaskPut, true_indices
from distrt._ops.shaping.parts import fitted, put_, replicated_constant
from distrt._ops.shaping.slices import ALL, NEW, PICK, Window, assign, position, sliced

_PLAIN = (int, slice, type(None), EllipsisType)


class Subscript(NamedTuple):
    """A parsed subscript: the basic slice, and the advanced indices that apply to it."""

    window: Window
    starts: list[int]
    #: Index tensors and masks, by the first dimension of the window that each applies to.
    arrays: dict[int, Tensor]


def _is_mask(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return True
    return isinstance(item, Tensor) and item.dtype in (dtypes.bool_, dtypes.uint8)


def _host_index(item: Any) -> np.ndarray[Any, Any]:
    if isinstance(item, list | tuple):
        item = [each.tolist() if isinstance(each, Tensor) else each for each in item]
    array = np.asarray(item)
    if isinstance(item, np.ndarray) and array.dtype == np.uint8:
        return array.astype(np.bool_)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind != "b":
        raise (TypeError if isinstance(item, str) else IndexError)(
            f"index: {item!r} is not an index. Use integers, slices, None, ..., or tensors, arrays "
            "and lists of integers or bools."
        )
    return array


def _normalized(x: Tensor, item: Any) -> Any:
    """`item` as one of the plain kinds, a bool, a NumPy mask, or a tensor that has dimensions."""
    if not isinstance(item, Tensor):
        array = _host_index(item)
        if array.ndim == 0:
            return array.item()
        return array if array.dtype == np.bool_ else replicated_constant(x, array)
    if item.dtype.is_floating_point or (item.ndim and item.dtype in (dtypes.int8, dtypes.int16)):
        raise IndexError(f"index: an index must be int64, int32 or bool, not {item.dtype}.")
    if item.ndim == 0:
        return bool(item) if _is_mask(item) else int(item)
    layout = x._spec.layout if x.is_local and item._spec.layout is HOST else None
    return convert("index", item, dtypes.bool_ if _is_mask(item) else None, layout)


def _items(x: Tensor, key: Any) -> list[Any]:
    # PyTorch reads a short list that holds more than numbers as a tuple.
    is_tuple = isinstance(key, tuple) or (
        isinstance(key, list)
        and len(key) < 32
        and any(isinstance(item, (*_PLAIN[1:], Tensor, Sequence, np.ndarray)) for item in key)
    )
    return [
        item if type(item) in _PLAIN else _normalized(x, item)
        for item in (key if is_tuple else (key,))
    ]


def _span(item: Any) -> int:
    """How many of the tensor's dimensions an item uses up."""
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim if _is_mask(item) else 1
    return type(item) is int or type(item) is slice


def _parse(x: Tensor, key: Any) -> Subscript:
    shape, items = x._spec.shape, _items(x, key)
    unnamed = len(shape) - sum(map(_span, items))
    if unnamed < 0:
        raise IndexError(f"index: too many indices for a tensor of shape {shape}.")
    window: list[Any] = []
    starts = []
    arrays = {}
    dim = 0
    for item in items:
        if type(item) is int:
            starts.append(position("index", item, dim, shape[dim]))
            window.append(PICK)
            dim += 1
        elif type(item) is slice:
            if item.step is not None and operator.index(item.step) <= 0:
                raise ValueError(f"index: step must be greater than zero in {item}. Use flip.")
            chosen = range(shape[dim])[item]
            if len(chosen) == shape[dim]:
                window.append(ALL)
            else:
                starts.append(chosen.start)
                window.append((len(chosen), chosen.step if len(chosen) > 1 else 1))
            dim += 1
        elif item is None:
            window.append(NEW)
        elif item is Ellipsis:
            window += [ALL] * unnamed
            dim, unnamed = dim + unnamed, 0
        elif type(item) is bool:
            arrays[len(window) - window.count(PICK)] = replicated_constant(
                x, np.zeros(+item, np.int64)
            )
            window.append(NEW)
        else:
            span = _span(item)
            if _is_mask(item) and item.shape != shape[dim : dim + span]:
                raise IndexError(
                    f"index: the shape of the mask {tuple(item.shape)} does not match the shape "
                    f"{shape} from dimension {dim} on."
                )
            first = len(window) - window.count(PICK)
            if isinstance(item, Tensor):
                arrays[first] = item
            else:
                # Counted on the host, so that no tensor's values have to be read.
                arrays.update(
                    enumerate((replicated_constant(x, at) for at in item.nonzero()), first)
                )
            window += [ALL] * span
            dim += span
    return Subscript((*window, *[ALL] * unnamed), starts, arrays)


def _windowed(x: Tensor, subscript: Subscript) -> Tensor:
    window, starts, _ = subscript
    return x if window.count(ALL) == len(window) else sliced(x, window, starts)


def _consecutive(x: Tensor, arrays: dict[int, Tensor]) -> tuple[Tensor, int, list[Tensor]]:
    """Turn masks into integer indices, and permute `x` so the indexed dimensions are adjacent.

    Returns the view of `x`, the first indexed dimension and the indices.
    """
    dims: list[int] = []
    indices: list[Tensor] = []
    for dim, array in arrays.items():
        found = true_indices("index", array) if _is_mask(array) else (array,)
        dims += range(dim, dim + len(found))
        indices += found
    if dims[-1] - dims[0] < len(dims):
        return x, dims[0], indices
    return x.movedim(dims, list(range(len(dims)))), 0, indices


def _get(x: Tensor, key: Any) -> Tensor:
    subscript = _parse(x, key)
    if not subscript.arrays:
        return sliced(x, subscript.window, subscript.starts)
    x, dim, indices = _consecutive(_windowed(x, subscript), subscript.arrays)
    op_type = UnsafeIndex if all(map(_is_mask, subscript.arrays.values())) else Index
    return indexed(op_type, x, indices, dim)


def _value(x: Tensor, value: Any) -> Tensor | Number:
    """What is assigned, as a number or as a tensor on the device of `x`."""
    if isinstance(value, Tensor):
        is_local = x.is_local and value.is_local
        return convert("setitem", value, layout=x._spec.layout) if is_local else value
    if dtypes.kind_of_number(type(value)) is None:
        found = type_name(type(value), "Convert it with flow.tensor.")
        raise TypeError(f"setitem: can assign a tensor or a number, not {found}")
    return value


def _write(op: str, x: Tensor, subscript: Subscript, value: Tensor | Number, adds: bool) -> None:
    x, arrays = _windowed(x, subscript), subscript.arrays
    is_masked = all(map(_is_mask, arrays.values()))
    if isinstance(value, Tensor) and value._spec.numel != 1:
        same_dtype(op, x, value)
    elif is_masked and len(arrays) == 1 and not adds:
        # How many elements are selected does not matter here, so nothing has to count them.
        ((dim, mask),) = arrays.items()
        put_(op, MaskPut, x, fitted(op, value, ()), mask, dim=dim)
        return
    x, dim, indices = _consecutive(x, arrays)
    value = fitted(op, value, indexed_shape(op, x._spec, dim, [index._spec for index in indices]))
    op_type = IndexAccumulate if adds else UnsafeIndexPut if is_masked else IndexPut
    put_(op, op_type, x, value, *indices, dim=dim)


def _set(x: Tensor, key: Any, value: Tensor | Number) -> None:
    subscript, value = _parse(x, key), _value(x, value)
    if subscript.arrays:
        _write("setitem", x, subscript, value, adds=False)
    else:
        assign(x, subscript.window, subscript.starts, value)


def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """The in-place form of `index_put`."""
    if not isinstance(indices, list | tuple) or not indices:
        raise TypeError(f"index_put: indices must be a tuple of tensors, not {indices!r}.")
    key = [tensor_argument("index_put", index, "each index") for index in indices]
    if accumulate:
        # A 0-d index would select a view, which leaves nothing to accumulate over.
        key = [index if index.ndim or _is_mask(index) else index.unsqueeze(0) for index in key]
    values = same_dtype("index_put", input, values)
    if accumulate:
        _write("index_put", input, _parse(input, tuple(key)), values, adds=True)
    else:
        _set(input, tuple(key), values)
    return input


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A copy of `input` after `input[indices] = values`, or with `values` added there.

    >>> flow.zeros(3).index_put((flow.tensor([1, 1]),), flow.ones(2), accumulate=True).tolist()
    [0.0, 2.0, 0.0]
    """
    return index_put_(tensor_argument("index_put", input).clone(), indices, values, accumulate)


def _contains(x: Tensor, element: Tensor | Number) -> bool:
    if not isinstance(element, Tensor) and dtypes.kind_of_number(type(element)) is None:
        raise RuntimeError(f"in: expected a tensor or a number, not {type_name(type(element))}")
    return bool((x == element).any())


def _delete(x: Tensor, key: Any) -> None:
    raise TypeError("del: a tensor's elements cannot be deleted. Index those that should stay.")


class SubscriptMethods:
    __delitem__ = _delete
    __getitem__ = _get
    __setitem__ = _set
    __contains__ = _contains
    index_put = index_put
    index_put_ = index_put_
