"""Runs a PyTorch module's own state-dict hooks and overrides for its distrt module.

distrt walks the tree and copies the values, as for any module. Only what a PyTorch module has
customised is PyTorch code, which sees the dict with wrappers in it.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from distrt._core.hook_tables import Hook
from distrt._core.tensor import Tensor
from distrt._ops.layout_copies import placed
from distrt._torch import private_api
from distrt._torch.wrapper import share_with_distrt
from distrt.nn._state_dict import explicit_loading

if TYPE_CHECKING:
    from distrt._torch.modules import TorchModule

Entries = dict[str, Any]


def hooks_of(module: TorchModule, event: str) -> list[Hook]:
    """The PyTorch module's hooks for a state-dict event. `load_own` runs those of "load_pre"."""

    def run(hook: Callable[..., Any], _: TorchModule, *args: Any) -> Any:
        call = functools.partial(hook, module._torch_module)
        if event == "state_dict_post":
            return _edit(module, call, *args)
        # The hook must get these very arguments, since it may edit them.
        return module._run(lambda: call(*args))

    return [
        Hook(functools.partial(run, hook), may_replace=True)
        for hook in private_api.state_dict_hooks(module._torch_module, event)
    ]


def save_own(module: TorchModule, destination: Entries, prefix: str, keep_vars: bool) -> None:
    """PyTorch's `_save_to_state_dict`."""
    _edit(module, getattr(module._torch_module, private_api.SAVE), destination, prefix, keep_vars)


def load_own(module: TorchModule, values: Entries, prefix: str, *args: Any) -> None:
    """PyTorch's `_load_from_state_dict`, which also runs the PyTorch module's pre-hooks."""
    for hook in module._hooks_of("load_pre"):
        hook(module, values, prefix, *args)
    _move_to_module(module, values, prefix)
    _edit(module, getattr(module._torch_module, private_api.LOAD), values, prefix, *args)


def state_dict(module: TorchModule, destination: Entries | None = None, **options: Any) -> Entries:
    """An override of `state_dict`, which walks the tree below it by itself."""
    save = module._torch_module.state_dict
    if destination is None:
        return module._run(save, **options)
    _edit(module, lambda entries: save(destination=entries, **options), destination)
    return destination


def load_state_dict(
    module: TorchModule, state_dict: Mapping[str, Any], *args: Any, **options: Any
) -> Any:
    """An override of `load_state_dict`, which walks the tree below it by itself."""
    values = with_distrt_tensors(state_dict)
    _move_to_module(module, values, "")
    return module._run(module._torch_module.load_state_dict, values, *args, **options)


def with_distrt_tensors(values: Mapping[str, Any]) -> Entries:
    """A copy of a state dict, with local distrt tensors in the memory of its PyTorch tensors."""
    result = OrderedDict(
        (key, share_with_distrt(value) if isinstance(value, torch.Tensor) else value)
        for key, value in values.items()
    )
    vars(result).update(getattr(values, "__dict__", {}))
    return result


@explicit_loading
def _move_to_module(module: TorchModule, values: Entries, prefix: str) -> None:
    """Put the values where PyTorch code can combine them with the module's tensors."""
    members: dict[str, Tensor] = {
        **dict(module.named_buffers(prefix[:-1], remove_duplicate=False)),
        **dict(module.named_parameters(prefix[:-1], remove_duplicate=False)),
    }
    for key, value in values.items():
        if isinstance(value, Tensor):
            layout = members[key]._spec.layout if key in members else module._default_layout()
            if value._spec.layout.placement != layout.placement or value.is_local:
                fits = key in members and value.shape == members[key].shape
                values[key] = placed(
                    "load_state_dict", value, layout if fits else layout.replicated()
                )


def _edit(module: TorchModule, function: Callable[..., Any], entries: Entries, *args: Any) -> Any:
    """Call `function(entries, *args)`, which is PyTorch code that edits `entries` in place."""

    def run(wrapped: Entries) -> tuple[Any, Entries]:
        return function(wrapped, *args), wrapped

    result, edited = module._run(run, entries)
    if edited is not entries:
        entries.clear()
        entries.update(edited)
    return result
