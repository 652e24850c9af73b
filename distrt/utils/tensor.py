"""`from_torch` and `to_torch`, which bring PyTorch's modules and tensors into distrt and back.

They import PyTorch when they are first called.
"""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import Any

from distrt._core.tensor import Tensor
from distrt.nn._module import Module
from distrt.nn.parallel import DistributedDataParallel

__all__ = ["from_torch", "to_torch"]


def _bridge(op: str) -> ModuleType:
    if importlib.util.find_spec("torch") is None:
        raise ImportError(f"{op} needs PyTorch. Install it with: pip install 'distrt[torch]'")
    from distrt import _torch

    return _torch


def from_torch(source: Any, /) -> Any:
    """Run a PyTorch module on distrt, unchanged, or share the memory of a PyTorch tensor.

    The result takes the module over, and runs its code. Parameters and buffers become local distrt
    tensors with the same names, ties and `requires_grad`, and children become modules of the same
    kind. Other attributes, such as `config` and `generate`, are still the PyTorch module's.

    Tensors on the meta device give tensors without values, which take no memory. Distribute the
    module, and then fill them with its `load_pretrained(hub_name_or_folder)`.

    Args:
        source: A `torch.nn.Module` or a `torch.Tensor`.

    Returns:
        A `flow.nn.Module`, or a local tensor in the same memory and without history.

    Raises:
        TypeError: `source` is neither.
        NotImplementedError: A tensor has a dtype that distrt lacks. The module is unchanged.

    Example:
        >>> import torch
        >>> model = flow.from_torch(torch.nn.Linear(2, 3))
        >>> model = flow.distribute(model, flow.placement.all("cpu"))
        >>> model(torch.ones(4, 2)).sum().backward()
        >>> model.bias.grad.tolist()
        [4.0, 4.0, 4.0]
    """
    return _bridge("from_torch").from_torch(source)


def to_torch(source: Module | Tensor, /) -> Any:
    """Copy a module that `from_torch` made back to PyTorch, or share a local tensor's memory.

    All ranks call it for a global module, and each gets the whole values. The module stays usable.

    Args:
        source: A module from `from_torch`, or a local tensor.

    Returns:
        An ordinary PyTorch module of the original class on the CPU, or a PyTorch tensor in the same
        memory and without history.

    Raises:
        TypeError: The module, or a part of it, did not come from `from_torch`.
        BufferError: The tensor is global.

    Example:
        >>> import torch
        >>> flow.to_torch(flow.from_torch(torch.nn.Linear(2, 3)))
        Linear(in_features=2, out_features=3, bias=True)
    """
    if isinstance(source, DistributedDataParallel):
        source = source.module
    return _bridge("to_torch").to_torch(source)
