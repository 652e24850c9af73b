"""Tensor, its storage and views, and writes into it."""

from distrt._core.tensor.tensor import (
    Tensor,
    alias,
    bare_alias,
    become,
    is_under_zero,
    leaf_of,
    rebind,
    set_share,
    share_of,
    state_spec,
    stays_under_zero,
    storage_of,
    wrap,
)

__all__ = [
    "Tensor",
    "alias",
    "bare_alias",
    "become",
    "is_under_zero",
    "leaf_of",
    "rebind",
    "set_share",
    "share_of",
    "state_spec",
    "stays_under_zero",
    "storage_of",
    "wrap",
]
