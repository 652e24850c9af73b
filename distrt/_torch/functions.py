"""The table from PyTorch's functions, methods and properties to distrt's of the same name.

Each entry is called with distrt's tensors and dtypes, but otherwise with PyTorch's arguments.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

import distrt as flow
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType

Function = Callable[..., Any]

_NAMESPACES: list[tuple[Any, Any]] = [
    (torch.special, flow),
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


def _to(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to` without the device, which is distrt's to choose."""
    for each in args:
        if isinstance(each, Tensor | DType):
            kwargs["dtype"] = each if isinstance(each, DType) else each.dtype
    flags = [each for each in args if isinstance(each, bool)]
    return input.to(copy=kwargs.pop("copy", flags[1:] == [True]), **kwargs)


def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    """`Tensor.type`, which also takes and returns the names of classes such as `FloatTensor`."""
    classes = {name: each._dtype for name, each in vars(flow).items() if hasattr(each, "_dtype")}
    if dtype is None:
        return next(f"torch.{name}" for name in classes if classes[name] is input.dtype)
    if not isinstance(dtype, DType):
        dtype = classes[getattr(dtype, "__name__", dtype).rpartition(".")[2]]
    return input.to(dtype)


def _stay(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _as_tensor(data: Any, dtype: DType | None = None, device: object = None) -> Tensor:
    return flow.as_tensor(data, dtype)


def _assert(condition: Tensor, message: str = "") -> None:
    """PyTorch's assertion on the device. A graph cannot read the condition, and leaves it out."""
    if not torch.compiler.is_compiling() and not condition:
        raise RuntimeError(message or "An assertion on a tensor has failed.")


#: The functions that distrt's namesakes do not fit, and those that have another name in distrt.
_EXCEPTIONS: dict[Any, Function] = {
    torch.Tensor.to: _to,
    torch.Tensor.type: _type,
    torch.Tensor.cpu: _stay,
    torch.Tensor.cuda: _stay,
    torch.Tensor.pin_memory: _stay,
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    torch.special.expit: flow.sigmoid,
    torch.scalar_tensor: functools.partial(flow.full, ()),
    torch._assert_async: _assert,
}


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


_TABLE = dict(_namesakes()) | _EXCEPTIONS


@functools.cache
def counterpart(function: Any) -> Function | None:
    """distrt's function for one of PyTorch's, if it has one."""
    target = _TABLE.get(function)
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
