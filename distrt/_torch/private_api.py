"""Every private name of PyTorch that the bridge relies on. A new release may need changes here."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch._decomp
import torch.utils.checkpoint
from torch.utils._pytree import tree_leaves

#: `(subclass, shape, strides, dtype=...)` gives a tensor that has metadata but no memory.
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
#: Inside this context manager, PyTorch calls neither modes nor subclasses' `__torch_function__`.
no_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction
#: Inside this one, PyTorch calls them again.
torch_function: Callable[[], Any] = torch._C._EnableTorchFunction
#: Whether the caller is inside `torch.vmap`, or another transform of `torch.func`.
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
#: Whether a tensor is one that such a transform has put around another.
is_of_transform: Callable[[Any], bool] = torch._C._functorch.is_functorch_wrapped_tensor
#: The `Function` through which a module's backward hooks get their gradients.
BackwardHookFunction = torch.nn.modules._functions.BackwardHookFunction

# Functions that PyTorch's own Python code calls, for `adapters.py`.
assert_async = torch._assert_async
grouped_mm = torch._grouped_mm
is_all_true = torch._is_all_true
is_any_true = torch._is_any_true
nested_tensor_from_mask_left_aligned = torch._nested_tensor_from_mask_left_aligned
pad_packed_sequence = torch._pad_packed_sequence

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


def copy_metadata(wrapper: torch.Tensor, source: torch.Tensor) -> None:
    """Give a wrapper the shape, strides and dtype of another."""
    with no_torch_function(), torch._C._DisableTorchDispatch():
        wrapper.data = source


def global_module_hooks() -> list[int]:
    """The ids of the handles of the hooks that run for every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [key for kind in kinds for key in vars(torch.nn.modules.module)[f"_global_{kind}_hooks"]]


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


def bindings_of(operator: Any) -> list[Any]:
    """The Python functions and methods that take the same arguments as an ATen operator."""
    namespace, name = operator._schema.name.split("::")
    C: Any = torch._C
    owners = (C._VariableFunctions, C.TensorBase, C._nn, C._linalg, C._special)
    return [getattr(each, name) for each in owners if namespace == "aten" and hasattr(each, name)]


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in Python, in terms of other functions."""
    return torch._decomp.decomposition_table.get(operator)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that an operator writes to."""
    declared = operator._schema.arguments
    given = dict(zip([each.name for each in declared], args, strict=False), **kwargs)
    return tree_leaves([given.get(each.name) for each in declared if each.is_write])


def gradient_hooks_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dicts of `register_hook` and `register_post_accumulate_grad_hook`, or None for each."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def swap_default_generator(generator: Any) -> Any:
    """Set the generator that `torch.manual_seed` acts on, and return the previous one."""
    previous = torch.default_generator
    torch.default_generator = vars(torch.random)["default_generator"] = generator
    return previous


def without_compilers() -> contextlib.AbstractContextManager[Any]:
    """Inside this, what `torch.compile` has wrapped runs as it was written."""
    # Importing the compiler takes seconds, and nothing can be wrapped until that has happened.
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def intercept_function_apply(handler: Callable[..., Any]) -> None:
    """Send `Function.apply` to `handler(original, function_class, *args, **kwargs)`.

    Libraries keep aliases such as `swish = Swish.apply`, which miss the replacement in `Function`.
    In PyTorch 2.13 they end by calling the method of its base class, so that is replaced too. From
    2.14 on they are C++ code, which only `watch_function_contexts` sees.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    public: Any = torch.autograd.Function
    public_method = vars(public)["apply"]

    def base_apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(super(base, cls).apply, cls, *args, **kwargs)

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = public_method.__get__(None, cls)
        if is_transformed():
            # PyTorch takes the transform off, and then comes here again.
            return original(*args, **kwargs)
        return handler(original, cls, *args, **kwargs)

    base.apply, public.apply = classmethod(base_apply), classmethod(apply)


def watch_function_contexts(listener: Callable[[type], None]) -> None:
    """Call `listener(function_class)` whenever PyTorch itself starts to run a `Function`."""
    context: Any = torch.autograd.function.BackwardCFunction
    context.__init__ = lambda self: listener(self._forward_cls)


def intercept_checkpoint(handler: Callable[..., Any]) -> None:
    """Send `torch.utils.checkpoint.checkpoint` to `handler(original, *args, **kwargs)`.

    Libraries have already imported that function by name, so it cannot be replaced. But it is a
    wrapper that keeps the function to call in an attribute, and that can be.
    """
    body = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    original = torch._disable_dynamo(functools.partial(body))
    setattr(body, "__dynamo_disable", functools.partial(handler, original))
