"""Copies a module that `from_torch` made back into an ordinary PyTorch module."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from distrt._core.tensor import Tensor, host
from distrt._layout.layout import HOST
from distrt._torch import private_api
from distrt._torch.modules import TorchModule
from distrt._torch.wrapper import COPY_WITH, share_with_pytorch
from distrt.nn._parameter import Parameter


def export_module(module: TorchModule) -> torch.nn.Module:
    """A deep copy with whole values on the CPU, which refers to nothing of distrt's."""
    originals = []
    for name, each in module.named_modules():
        if not isinstance(each, TorchModule):
            raise TypeError(
                f"to_torch: {name} is distrt's own {type(each).__name__}, which PyTorch cannot "
                "run. Put a PyTorch module in its place."
            )
        originals.append(each._torch_module)

    # The memo tells `deepcopy` what to put in the place of the views and the wrappers.
    memo: dict[Any, Any] = {COPY_WITH: functools.cache(_whole_copy)}
    views = [
        private_api.members_of(each, kind) for each in originals for kind in private_api.MEMBERS
    ]
    memo |= {id(view): {} for view in views}
    memo |= {id(vars(each)[private_api.CALL_OVERRIDE]): None for each in originals}
    for view in views:
        memo[id(view)].update(copy.deepcopy(dict(view), memo))
    return copy.deepcopy(module._torch_module, memo)


def _whole_copy(tensor: Tensor) -> torch.Tensor:
    values = share_with_pytorch(host.from_whole(host.whole_value("to_torch", tensor), HOST))
    return (
        torch.nn.Parameter(values, tensor.requires_grad)
        if isinstance(tensor, Parameter)
        else values
    )
