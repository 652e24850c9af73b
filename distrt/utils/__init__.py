"""Data loading, activation checkpointing, exchange with PyTorch, and helpers for local code."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from distrt.utils import checkpoint, global_view, tensor

if TYPE_CHECKING:
    from distrt.utils import data

__all__ = ["checkpoint", "data", "global_view", "tensor"]


def __getattr__(name: str) -> ModuleType:
    # `data` is imported on first use, because it would make `import distrt` a tenth slower.
    if name == "data":
        return importlib.import_module(f"{__name__}.data")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
