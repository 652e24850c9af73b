"""Checks of the settings in a parameter group. Keys that are not named here are the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrt.optim._optimizer import Optimizer

_NON_NEGATIVE = (
    "lr",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "lr_decay",
    "initial_accumulator_value",
)


def refuse_clipping(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """Refuse OneFlow's key for clipping, unless the optimizer has a setting of that name."""
    key = "clip_grad_max_norm"
    if group.get(key) is not None and key not in optimizer.defaults:
        raise NotImplementedError(
            f"{type(optimizer).__name__}: a parameter group does not clip. Remove its {key}, and "
            "call flow.nn.utils.clip_grad_norm_ after backward(), in a graph's build too."
        )


def refuse_unsupported(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """Refuse the settings of PyTorch and OneFlow that a built-in optimizer would ignore."""
    refuse_clipping(optimizer, group)
    if group.get("differentiable"):
        raise NotImplementedError(
            f"{type(optimizer).__name__}: differentiable=True is not supported."
        )


def check_built_in_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    for key in _NON_NEGATIVE:
        if key in optimizer.defaults and not float(group[key]) >= 0:
            raise ValueError(
                f"{type(optimizer).__name__}: {key} must be at least 0, not {group[key]}."
            )
    refuse_unsupported(optimizer, group)
