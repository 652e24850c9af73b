"""The table from PyTorch's functions, methods and properties to distrt's of the same name.

Each entry is called with distrt's tensors and dtypes, but otherwise with PyTorch's arguments.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

import distrt as flow
from distrt._core.tensor import Tensor
from distrt._torch.adapters import ADAPTERS, LIBRARY_OPERATORS, Function
from distrt._torch.idioms import IDIOMS

_NAMESPACES: list[tuple[Any, Any]] = [
    (torch.special, flow.special),
    (torch, flow),
    (torch.Tensor, Tensor),
    (torch.nn.functional, flow.nn.functional),
    (torch.nn.init, flow.nn.init),
    (torch.linalg, flow.linalg),
    (torch.autograd, flow.autograd),
]
#: What a wrapper answers for itself, since it is always on the "cpu".
_ABOUT_DEVICES = {"device", "is_cpu", "is_cuda", "is_pinned"}
#: Keywords that only say where PyTorch would keep a result, or how it would get there.
_HINTS = ("device", "pin_memory", "non_blocking", "_stacklevel")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_PLAIN = (type(None), bool, int, float, str)


def _namesakes() -> Iterator[tuple[Any, Function]]:
    for theirs, ours in _NAMESPACES:
        for name in set(dir(ours)).intersection(dir(theirs)) - _ABOUT_DEVICES:
            source, target = getattr(theirs, name), getattr(ours, name)
            if isinstance(target, property):
                yield source.__get__, target.__get__
                if hasattr(source, "__set__"):
                    yield source.__set__, target.__set__
            elif callable(source) and isinstance(target, FunctionType | functools.partial):
                yield source, target


_TABLE = dict(_namesakes()) | ADAPTERS | IDIOMS


@functools.cache
def counterpart(function: Any) -> Function | None:
    """distrt's function for one of PyTorch's, if it has one."""
    target: Any = _TABLE.get(function) or LIBRARY_OPERATORS.get(str(function))
    if target is None:
        return None
    # PyTorch's Python functions pass on all their defaults, also those that distrt has no use for.
    defaults: dict[str, Any] = {"out": None, "layout": torch.strided}
    if isinstance(function, FunctionType):
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults |= {each.name: each.default for each in parameters if type(each.default) in _PLAIN}

    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return target(*args)
        keywords = _keywords(kwargs, defaults)
        if "out" in keywords:
            return _write_out(keywords.pop("out"), target(*args, **keywords))
        return target(*args, **keywords)

    return call


def _keywords(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    keywords = {}
    for name, value in given.items():
        default = defaults.get(name, inspect.Parameter.empty)
        if name in _HINTS or (type(value) is type(default) and value == default):
            continue
        if name == "memory_format":
            # A memory format changes no value, and distrt's kernels choose their own.
            value = flow.contiguous_format if value is torch.contiguous_format else None
            if value is None:
                continue
        keywords[_NUMPY_KEYWORDS.get(name, name)] = value
    return keywords


def _write_out(out: Any, result: Any) -> Any:
    if isinstance(out, tuple | list):
        return tuple(_write_out(*pair) for pair in zip(out, result, strict=True))
    if out.shape != result.shape:
        raise RuntimeError(f"out has the shape {out.shape}, and the result {result.shape}.")
    return out.copy_(result)
