"""Checking and normalising the arguments that many ops share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from distrt._core.tensor import Tensor
from distrt._layout.formatting import type_name
from distrt._layout.world import world

Dims = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


class OutOfBoundsError(IndexError, RuntimeError):
    """An index or a label is out of range. PyTorch raises either type, depending on the op."""


def keyword_aliases(**names: str) -> Callable[[Function], Function]:
    """A decorator that gives keyword arguments aliases, as in `keyword_aliases(axis="dim")`."""

    others = frozenset(names)

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if others.isdisjoint(kwargs):
                return function(*args, **kwargs)
            for other in sorted(others.intersection(kwargs)):
                if names[other] in kwargs:
                    raise TypeError(
                        f"{function.__name__}: {names[other]} is given twice, under two names. "
                        "Pass one."
                    )
                kwargs[names[other]] = kwargs.pop(other)
            return function(*args, **kwargs)

        return cast(Function, run)

    return decorate


#: PyTorch also takes NumPy's keywords.
numpy_keywords = keyword_aliases(axis="dim", keepdims="keepdim")


def tensor_argument(op: str, value: object, name: str = "input") -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type_name(type(value))}")
    return value


def normalize_dim(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    span = max(ndim, 1)
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"{op}: a dimension must be an integer, not {dim!r}.") from None
    if not -span <= dim < span:
        raise IndexError(
            f"{op}: dimension {dim} is out of range. It must be from {-span} to {span - 1}."
        )
    return dim % span


def existing_dim(op: str, x: Tensor, dim: int, error: type[Exception] = IndexError) -> int:
    """`dim` counted from the front, for an op that cannot take a 0-d tensor."""
    ndim = tensor_argument(op, x)._spec.ndim
    if ndim == 0:
        raise error(f"{op}: the tensor has no dimensions, and needs at least one dimension.")
    return normalize_dim(op, dim, ndim)


def normalize_dims(op: str, dims: Dims, ndim: int) -> tuple[int, ...]:
    """The sorted dimensions that `dims` names. None or an empty sequence names them all."""
    if dims is None:
        return tuple(range(ndim))
    given = dims if isinstance(dims, list | tuple) else [dims]
    found = sorted(normalize_dim(op, dim, ndim) for dim in given)  # type: ignore[arg-type]
    if len(set(found)) < len(found):
        raise RuntimeError(f"{op}: a dimension appears more than once in {dims}.")
    return tuple(found) if found and ndim else tuple(range(ndim))


def integer(op: str, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}.") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{op}: {name} must fit into 64 bits, but it is {number}.")
    return number


def checked_count(op: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, not {value}.")
    return operator.index(value)


def checked_rank(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be a rank, not {value!r}.")
    if not 0 <= operator.index(value) < world.size:
        raise ValueError(f"{op}: {name} is {value}, but the ranks are 0 to {world.size - 1}.")
    return operator.index(value)


def flag(op: str, name: str, value: Any) -> bool:
    """Validate a bool here, because in the kernel a bad one would fail on only some ranks."""
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{op}: {name} must be True or False, not a {type(value).__name__}.")
    return bool(value)


def integers(op: str, values: Sequence[Any]) -> tuple[int, ...]:
    """The integers of a call that may be written `f(2, 3)` or `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], list | tuple):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected integers, but got {tuple(values)!r}.") from None


def broadcast_shape(op: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise RuntimeError(
                    f"{op}: the shapes {listed} do not broadcast: {result[dim]} and {shape[dim]} "
                    f"differ at dimension {dim}."
                )
    return tuple(result)
