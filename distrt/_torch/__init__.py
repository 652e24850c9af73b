"""Runs PyTorch modules on distrt's tensors. This is the only package that imports PyTorch.

The module's own Python code runs, but each tensor that it sees is a `WrapperTensor` around a distrt
tensor. A `TorchFunctionMode` sends each call to distrt's function of the same name. So autograd,
autocast, layouts, graphs and plans are all distrt's, and PyTorch's kernels never run.

- `wrapper.py` has the tensor subclass, and `functions.py` the table of functions. `adapters.py`
  adds those that distrt has under another name or with other arguments.
- `idioms.py` recognises repeated keys and LayerDrop.
- `dispatch.py` has the mode, and the calls from either library into the other.
- `scope.py` has the state of one such call: where new tensors go, grad mode and autocast.
- `operators.py` runs the ATen operators that PyTorch's C++ code calls.
- `generators.py` makes PyTorch's seeds and generators act on distrt's draws.
- `autograd.py` runs PyTorch's custom `Function`s and its `checkpoint` as distrt's.
- `modules.py` pairs each PyTorch module with a distrt module, and `export.py` copies it back.
- `tensors.py` takes its parameters and buffers over, and `state_dicts.py` runs its state-dict code.
- `pretrained.py` fills it from a hub folder, whose tensors `stored.py` reads in parts.
- `transformers_api.py` has every use of transformers and peft.
- `private_api.py` has every use of PyTorch's private names.
"""

from __future__ import annotations

import torch

from distrt._core.tensor import Tensor
from distrt._torch import autograd, transformers_api
from distrt._torch.export import export_module
from distrt._torch.modules import TorchModule, convert_module
from distrt._torch.wrapper import share_with_distrt, share_with_pytorch
from distrt.nn._module import Module

autograd.intercept()


def from_torch(source: object) -> Module | Tensor:
    if isinstance(source, torch.nn.Module):
        transformers_api.complete(source)
        return convert_module(source)
    if isinstance(source, torch.Tensor):
        return share_with_distrt(source)
    raise TypeError(f"from_torch: expected a PyTorch module or tensor, not {_describe(source)}.")


def to_torch(source: object) -> torch.nn.Module | torch.Tensor:
    if isinstance(source, TorchModule):
        return export_module(source)
    if isinstance(source, Tensor):
        return share_with_pytorch(source)
    raise TypeError(
        f"to_torch: expected a tensor, or a module that from_torch made, not {_describe(source)}."
    )


def _describe(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
