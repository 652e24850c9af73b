"""Recognises two idioms of PyTorch models, by noting where a few of their tensors came from.

- Models repeat the keys and values of grouped heads before attention. Attention gets the originals
  instead, so backward stores no copies, and a graph never makes them.
- LayerDrop tests `torch.rand([]) < p` even if `p` is 0. That is false without reading the draw, so
  a graph can record it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distrt._core.autograd.tape import version_of
from distrt._core.tensor import Tensor, storage_of
from distrt._ops import creation
from distrt.nn import functional as F


class _Repeat(NamedTuple):
    #: Its shape is (batch, heads, 1, length, width).
    original: Tensor
    #: The `_changes` of the original and of the repeated tensor, when that was made.
    changes: tuple[int, int]


_repeats: Any = WeakIdKeyDictionary()
#: The uniform draws of one number, and the comparisons of them that are certainly false.
_draws, _falsehoods = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def _changes(tensor: Tensor) -> int:
    """A count that every write increases, also one through `.data`."""
    return version_of(tensor) + storage_of(tensor).memory.writes


def _reshape(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, shape = input.reshape(*args, **kwargs), input._spec.shape
    if len(shape) == 5 and input._view is not None and not input._spec.strides[2]:
        batch, heads, times, *rest = shape
        original = input._view.parent
        if (
            result._spec.shape == (batch, heads * times, *rest)
            and original._spec.shape == (batch, heads, 1, *rest)
            and _strides_of_heads(original) == _strides_of_heads(input)
        ):
            _repeats[result] = _Repeat(original, (_changes(original), _changes(result)))
    return result


def _strides_of_heads(tensor: Tensor) -> list[int]:
    """The strides of all dimensions but that of the repeats, and those of size 1."""
    pairs = enumerate(zip(tensor._spec.shape, tensor._spec.strides, strict=True))
    return [stride for dim, (size, stride) in pairs if dim != 2 and size > 1]


def _unrepeated(tensor: Tensor) -> Tensor | None:
    original, changes = _repeats.get(tensor, (None, None))
    if original is None or changes != (_changes(original), _changes(tensor)):
        return None
    # The gradient must be the same, and nothing may be waiting for that of the repeated tensor.
    node = tensor._node
    if tensor.requires_grad != original.requires_grad or (node is not None and node.hooks):
        return None
    return original.squeeze(2)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    keys, values = _unrepeated(key), _unrepeated(value)
    have_same_heads = query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if keys is not None and values is not None and have_same_heads:
        key, value, kwargs = keys, values, {**kwargs, "enable_gqa": True}
    return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _rand(*args: Any, **kwargs: Any) -> Tensor:
    draw = creation.rand(*args, **kwargs)
    if draw.numel() == 1:
        _draws[draw] = True
    return draw


def _less(input: Tensor, other: Any) -> Tensor:
    result = input.lt(other)
    if type(other) in (int, float) and other <= 0 and input in _draws and not _changes(input):
        _falsehoods[result] = True
    return result


def _truth(input: Tensor) -> bool:
    return False if input in _falsehoods and not _changes(input) else bool(input)


IDIOMS = {
    torch.Tensor.reshape: _reshape,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.rand: _rand,
    torch.Tensor.lt: _less,
    torch.Tensor.__lt__: _less,
    torch.Tensor.__bool__: _truth,
}
