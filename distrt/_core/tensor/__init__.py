"""Tensor, its storage and views, and writes into it."""

from distrt._core.tensor.tensor import (
    Tensor,
    alias,
    bare_alias,
    become,
    leaf_of,
    rebind,
    storage_of,
    wrap,
)

__all__ = [
    "Tensor",
    "alias",
    "bare_alias",
    "become",
    "leaf_of",
    "rebind",
    "storage_of",
    "wrap",
]
