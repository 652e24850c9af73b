"""Every private name of PyTorch that the bridge relies on. A new release may need changes here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch.utils.checkpoint

#: `(subclass, shape, dtype=...)` gives a tensor that has metadata but no memory.
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
#: Inside this context manager, PyTorch calls neither modes nor subclasses' `__torch_function__`.
no_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction

#: The attributes in which a module keeps its members, by the kind of member.
MEMBERS = {"parameters": "_parameters", "buffers": "_buffers", "modules": "_modules"}
#: The attribute with the set of buffers that a module leaves out of its state dict.
NON_PERSISTENT = "_non_persistent_buffers_set"
#: If a module has this attribute, calling the module calls it in place of `call_with_hooks`.
CALL_OVERRIDE = "_compiled_call_impl"
#: The methods that save and load a module's own entries, and the version that they are told.
SAVE, LOAD, VERSION = "_save_to_state_dict", "_load_from_state_dict", "_version"
#: The attributes with a module's state-dict hooks, by distrt's name for the event.
_STATE_DICT_HOOKS = {
    "state_dict_pre": "_state_dict_pre_hooks",
    "state_dict_post": "_state_dict_hooks",
    "load_pre": "_load_state_dict_pre_hooks",
    "load_post": "_load_state_dict_post_hooks",
}


def members_of(module: torch.nn.Module, kind: str) -> MutableMapping[str, Any]:
    return vars(module)[MEMBERS[kind]]


def state_dict_hooks(module: torch.nn.Module, event: str) -> list[Callable[..., Any]]:
    return list(vars(module)[_STATE_DICT_HOOKS[event]].values())


def call_with_hooks(module: torch.nn.Module) -> Callable[..., Any]:
    """The method that runs the module's own hooks and its `forward`."""
    return module._call_impl


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, torch.nn.Parameter)` true for an instance of a subclass."""
    vars(tensor)["_is_param"] = True


@contextlib.contextmanager
def compiling(is_compiling: bool) -> Iterator[None]:
    """Set what `torch.compiler.is_compiling()` returns. Models then avoid reading values."""
    previous, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, is_compiling
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = previous


def intercept_function_apply(handler: Callable[..., Any]) -> None:
    """Send `Function.apply` to `handler(original, function_class, *args, **kwargs)`.

    This replaces the method in the base class, which `Function.apply` ends by calling. Libraries
    keep aliases such as `swish = Swish.apply`, and would miss a replacement in `Function` itself.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(super(base, cls).apply, cls, *args, **kwargs)

    base.apply = classmethod(apply)


def intercept_checkpoint(handler: Callable[..., Any]) -> None:
    """Send `torch.utils.checkpoint.checkpoint` to `handler(original, *args, **kwargs)`.

    Libraries have already imported that function by name, so it cannot be replaced. But it is a
    wrapper that keeps the function to call in an attribute, and that can be.
    """
    body = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    original = torch._disable_dynamo(functools.partial(body))
    setattr(body, "__dynamo_disable", functools.partial(handler, original))
