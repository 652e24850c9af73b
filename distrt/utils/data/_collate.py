"""The default collate functions, which turn a list of samples into a batch."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from distrt._core.state import state
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.host import HostArray
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.layout import HOST
from distrt._layout.spec import Spec, make_spec
from distrt._ops.creation.sequences import dtype_of
from distrt._ops.interop import can_share, from_numpy
from distrt._ops.shaping import stack
from distrt.utils.data._protocol import Allocate

_OP = "default_collate"

#: Allocates the arrays that batches are stacked into: shared memory in a worker. It is a context
#: variable so that it also reaches a `default_collate` that a user's collate function calls.
allocator: contextvars.ContextVar[Allocate] = contextvars.ContextVar("allocator", default=np.empty)


@functools.lru_cache(maxsize=32)
def _host_spec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Spec:
    """The cache keeps the spec interned, since a batch is often freed before the next is made."""
    return make_spec(shape, dtypes.from_numpy(dtype), HOST)


def host_tensor(array: HostArray) -> Tensor:
    """A tensor that owns `array`, which is C-contiguous."""
    return wrap(array, _host_spec(array.shape, array.dtype))


def like_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Return `items` in a mapping of the same type as `model` if possible, or else as a dict."""
    if type(model) is dict:
        return items
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)  # type: ignore[call-arg]
        # A user's mapping may keep its items in a dict that a shallow copy would share.
        result = copy.copy(model)
        for name, part in list(getattr(result, "__dict__", {}).items()):
            if isinstance(part, dict):
                vars(result)[name] = copy.copy(part)
        for key, item in items.items():
            result[key] = item
        return result
    except TypeError:
        return items


def _like_sequence(model: Sequence[Any], items: list[Any]) -> Any:
    """Return `items` in the type of `model`. A plain tuple becomes a list, as in PyTorch."""
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    try:
        return type(model)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def default_convert(data: Any) -> Any:
    """`data` with tensors for its NumPy arrays and scalars. This is what `batch_size=None` uses.

    >>> flow.utils.data.default_convert({"x": np.zeros(2), "n": 3})["x"].dtype
    distrt.float64
    """
    if isinstance(data, str | bytes):
        return data
    if isinstance(data, np.ndarray | np.generic):
        if data.dtype.kind in "OSU":
            return data
        array = np.asarray(data)
        if not can_share(array):
            array = array.astype(dtype_of("default_convert", array)._numpy, order="C")
        return from_numpy(array)
    if isinstance(data, Mapping):
        return like_mapping(data, {key: default_convert(item) for key, item in data.items()})
    if isinstance(data, Sequence):
        return _like_sequence(data, [default_convert(item) for item in data])
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples' tensors, arrays and numbers along a new dimension 0, field by field.

    Python's floats become float64, and strings stay as they are.

    >>> batch = flow.utils.data.default_collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
    >>> batch["x"].tolist(), batch["name"]
    ([1, 2], ['a', 'b'])
    """
    if len(batch) == 0:
        raise ValueError(f"{_OP}: the batch has no samples.")
    return _collate(batch, "sample")


def _collate(values: Sequence[Any], path: str) -> Any:
    first = values[0]
    if isinstance(first, str | bytes):
        return values
    if isinstance(first, Tensor):
        _require_kind(values, Tensor, path)
        return _stack_tensors(values, path)
    if isinstance(first, np.ndarray):
        _require_kind(values, np.ndarray, path)
        return _stack_arrays(values, path)
    if dtypes.kind_of_number(type(first)) is not None:
        return _stack_numbers(values, path)
    if isinstance(first, Mapping):
        _require_kind(values, Mapping, path)
        for value in values:
            if value.keys() != first.keys():
                raise _unequal(path, "has the keys", list(first), list(value))
        fields = {key: _collate([v[key] for v in values], f"{path}[{key!r}]") for key in first}
        return like_mapping(first, fields)
    if isinstance(first, Sequence):
        _require_kind(values, Sequence, path)
        for value in values:
            if len(value) != len(first):
                raise _unequal(path, "has the length", len(first), len(value))
        columns = enumerate(zip(*values, strict=True))
        return _like_sequence(first, [_collate(column, f"{path}[{i}]") for i, column in columns])
    raise TypeError(
        f"{_OP}: {path} is of type {type(first).__name__}. Samples must be made of distrt's "
        "tensors, NumPy arrays, numbers, strings, dicts and sequences. Convert it in the dataset, "
        "or pass a collate_fn."
    )


def _require_kind(values: Sequence[Any], kind: type, path: str) -> None:
    for found in set(map(type, values)):
        if not issubclass(found, kind):
            raise _mixed(path, type(values[0]), found)


def _mixed(path: str, first: type, other: type) -> TypeError:
    return TypeError(
        f"{_OP}: {path} is of type {first.__name__} in one sample and {other.__name__} in another."
    )


def _unequal(path: str, what: str, first: object, other: object) -> RuntimeError:
    return RuntimeError(
        f"{_OP}: {path} {what} {first} in one sample and {other} in another. Make them equal in "
        "the dataset, or pass a collate_fn."
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is a local CPU tensor that needs no gradient, so its array can be copied."""
    is_array = isinstance(tensor._data, np.ndarray)
    return is_array and tensor._spec.layout is HOST and not tensor.requires_grad


def _stack_tensors(tensors: Sequence[Tensor], path: str) -> Tensor:
    if state.executor.allows_shortcuts and all(map(is_plain, tensors)):
        return _stack_arrays([refresh(tensor)._data for tensor in tensors], path)
    return stack(list(tensors))


def _promoted(found: Iterable[dtypes.DType]) -> np.dtype[Any]:
    result, *others = sorted(found, key=dtypes.ALL.index)
    for other in others:
        result = dtypes.promote_types(result, other)
    return result._numpy


def _stack_arrays(arrays: Sequence[HostArray], path: str) -> Tensor:
    shape = arrays[0].shape
    for array in arrays:
        if array.shape != shape:
            raise _unequal(path, "has the shape", shape, array.shape)
    examples = {array.dtype: array for array in arrays}.values()
    dtype = _promoted(dtype_of(f"{_OP}: {path}", array) for array in examples)
    out = allocator.get()((len(arrays), *shape), dtype)
    for row, array in enumerate(arrays):
        out[row] = array
    return host_tensor(out)


def _stack_numbers(numbers: Sequence[Any], path: str) -> Tensor:
    found = []
    for kind in set(map(type, numbers)):
        category = dtypes.kind_of_number(kind)
        if category is None:
            raise _mixed(path, type(numbers[0]), kind)
        if issubclass(kind, np.generic):
            found.append(dtype_of(f"{_OP}: {path}", np.empty(0, kind)))
        else:
            is_float = category is dtypes.Kind.FLOAT
            found.append(dtypes.float64 if is_float else dtypes.DEFAULTS[category])
    out = allocator.get()((len(numbers),), _promoted(found))
    out[:] = numbers
    return host_tensor(out)
