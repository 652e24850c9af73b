"""What a graph needs from the modules that `flow.from_torch` makes, without importing PyTorch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any


def is_pytorch_tensor(kind: type) -> bool:
    """Whether a class is PyTorch's tensor, or the one that wraps distrt's tensors for PyTorch."""
    return hasattr(kind, "__torch_function__")


class Bridged:
    """The base class of a distrt module that runs the code of a PyTorch module."""

    #: It keeps the attributes that are not members, so a graph watches it like a module.
    _torch_module: Any

    def _import_tensors(self, value: Any, *, are_wrapped: bool = False) -> Any:
        """Return `value` with distrt's tensors for PyTorch's, as a call of the module takes them.

        If they `are_wrapped`, PyTorch code can use them.
        """
        raise NotImplementedError

    def _pytorch_modes(self) -> Hashable:
        """Return the state of PyTorch that a call of the module obeys, such as `no_grad`."""
        raise NotImplementedError
