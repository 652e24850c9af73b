"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any, Self

from distrt._core.tensor import Tensor, alias, become
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation import zeros

__all__ = ["Buffer", "Parameter"]


class _Member(Tensor):
    """A tensor that shares the memory of `data`, but not its autograd history."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, data: Tensor | None) -> None:
        data = zeros(0) if data is None else tensor_argument(type(self).__name__, data, "data")
        become(self, alias(data))


class Parameter(_Member):
    """A tensor that a module trains. It shares the memory and the layout of `data`.

    >>> flow.nn.Parameter(flow.ones(2)).requires_grad
    True
    """

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        super().__init__(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(_Member):
    """A tensor that a module moves, and saves if it is `persistent`, but does not train.

    >>> module = flow.nn.Module()
    >>> module.count = flow.nn.Buffer(flow.zeros(1))
    >>> list(module.state_dict())
    ['count']
    """

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        super().__init__(data)
        self.persistent = persistent
