"""The base class of all layers."""

from __future__ import annotations

import builtins
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, overload

from distrt._core.autograd.hooks import RemovableHandle
from distrt._core.distributed.local_global import SbpLike
from distrt._core.hook_tables import Function, Hook, Hooks
from distrt._core.optimizers import clear_gradients
from distrt._core.tensor import Tensor
from distrt._core.trace.origins import module_call
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.formatting import printable
from distrt._layout.placement import Placement
from distrt._ops.conversion import parse_to
from distrt._ops.creation.options import DeviceLike
from distrt.nn import _conversion, _state_dict
from distrt.nn._hooks import call_with_hooks, call_without_module
from distrt.nn._members import Members, Names, join
from distrt.nn._parameter import Buffer, Parameter

if TYPE_CHECKING:
    from distrt.nn._graph_modules import GraphModule

__all__ = ["Module"]


class Module:
    """A layer or a model. A subclass assigns parameters and other modules, and defines `forward`.

    >>> class Scale(flow.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.factor = flow.nn.Parameter(flow.tensor([2.0]))
    ...
    ...     def forward(self, x):
    ...         return x * self.factor
    >>> Scale()(flow.ones(2)).tolist()
    [2.0, 2.0]
    """

    training: bool
    _member_names: Names
    _unsaved_buffers: set[str]
    _module_hooks: Hooks | None = None
    #: Saved in a state dict's `_metadata`, from which `_load_from_state_dict` gets it back.
    _version = 1

    def __init__(self) -> None:
        vars(self).update(training=True, _member_names=Names({}, {}, {}), _unsaved_buffers=set())

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'{type(self).__name__} does not define "forward".')

    #: The computation. Call the module itself rather than this, so that its hooks run.
    forward: Callable[..., Any] = _forward

    @module_call
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._module_hooks is None:
            return self.forward(*args, **kwargs)
        return call_with_hooks(self, self._module_hooks, args, kwargs)

    # Members

    @property
    def _parameters(self) -> Members:
        return Members(vars(self), self._names().parameters)

    @property
    def _buffers(self) -> Members:
        return Members(vars(self), self._names().buffers)

    @property
    def _modules(self) -> Members:
        return Members(vars(self), self._names().modules)

    @property
    def _non_persistent_buffers_set(self) -> set[str]:
        return self._unsaved_buffers

    def _names(self) -> Names:
        try:
            return self._member_names
        except AttributeError:
            raise AttributeError(
                f"{type(self).__name__}.__init__ must call super().__init__() first."
            ) from None

    def _register(self, members: Members, name: str, value: object, kind: builtins.type) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A member's name must be a string, not {type(name).__name__}.")
        if not name or "." in name:
            raise KeyError(f"A member's name cannot be empty or contain a dot, as {name!r} does.")
        if name not in members and hasattr(self, name):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}.")
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"cannot assign {type(value).__name__} to {name!r}, which must be a "
                f"{kind.__name__} or None."
            )
        members[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(self._parameters, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module, and is in its state dict if `persistent`."""
        self._register(self._buffers, name, tensor, Tensor)
        (self._unsaved_buffers.discard if persistent else self._unsaved_buffers.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(self._modules, name, module, Module)

    register_module = add_module

    def __setattr__(self, name: str, value: Any) -> None:
        names = vars(self).get("_member_names") or Names({}, {}, {})
        if isinstance(value, Parameter) or name in names.parameters:
            self._assign(self._parameters, name, value, Parameter)
        elif isinstance(value, Module) or name in names.modules:
            self._assign(self._modules, name, value, Module)
        elif isinstance(value, Buffer):
            self._assign(self._buffers, name, value, Tensor)
            self.register_buffer(name, value, value.persistent)
        elif name in names.buffers:
            self._assign(self._buffers, name, value, Tensor)
        else:
            object.__setattr__(self, name, value)

    def _assign(self, members: Members, name: str, value: object, kind: builtins.type) -> None:
        """Register `value`, in place of whatever else has its name."""
        if name not in members:
            if name in vars(self):
                delattr(self, name)
            # A member may shadow a class attribute, but not a property, which would hide it.
            if hasattr(type(self), name) and not isinstance(getattr(type(self), name), property):
                members[name] = None
        self._register(members, name, value, kind)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._names().forget(name)
        self._unsaved_buffers.discard(name)

    if TYPE_CHECKING:
        # Members are registered by name at run time.
        def __getattr__(self, name: str) -> Any: ...

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        names = Names(*self._names())
        vars(result).update(
            vars(self), _member_names=names, _unsaved_buffers=set(self._unsaved_buffers)
        )
        return result

    # Walking the tree

    def _unwrapped(self) -> Module:
        """The module that loads this one's state: itself, unless it only wraps another."""
        return self

    def _loadable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of a state dict, in the form in which this module loads it."""
        return dict(values)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        attributes = vars(self)
        for name in self._names().modules:
            if (child := attributes[name]) is not None:
                yield from child.named_modules(memo, join(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named_tensors(
        self, kind: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        for path, owner in owners:
            attributes = vars(owner)
            for name in getattr(owner._names(), kind):
                tensor = attributes[name]
                if tensor is not None and not (remove_duplicate and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names. A tied one comes once, under its first name."""
        return self._named_tensors("parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_tensors("buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _member(self, target: str, kind: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if name not in getattr(owner._names(), f"{kind}s"):
            raise AttributeError(f"{type(owner).__name__} has no {kind} {name!r}, for {target!r}.")
        return vars(owner)[name]

    def get_submodule(self, target: str) -> Module:
        module: Module = self._member(target, "module") if target else self
        return module

    def set_submodule(self, target: str, module: Module) -> None:
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        parameter: Parameter = self._member(target, "parameter")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        buffer: Tensor = self._member(target, "buffer")
        return buffer

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module in the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Training

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    # Hooks

    def _add_hook(self, event: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        if self._module_hooks is None:
            self._module_hooks = Hooks()
        return self._module_hooks.add(event, hook, prepend)

    def _hooks_of(self, event: str) -> list[Hook]:
        return [] if self._module_hooks is None else self._module_hooks.of(event)

    def register_forward_pre_hook(
        self, hook: Function, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. What it returns replaces the arguments."""
        return self._add_hook("forward_pre", Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Function,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. What it returns is the new output."""
        return self._add_hook("forward", Hook(hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` in backward. It may return a new `grad_output`."""
        return self._add_hook("backward_pre", Hook(hook), prepend)

    def register_full_backward_hook(self, hook: Function, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return a new `grad_input`."""
        return self._add_hook("backward", Hook(hook), prepend)

    def register_state_dict_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before the module's entries are made."""
        return self._add_hook("state_dict_pre", Hook(hook))

    def register_state_dict_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, metadata)`, which may edit the dict."""
        return self._add_hook("state_dict_post", Hook(hook))

    def register_load_state_dict_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, values, prefix, metadata, strict, missing, unexpected, errors)`."""
        return self._add_hook("load_pre", Hook(hook))

    def register_load_state_dict_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once the values are in. It may edit the keys."""
        return self._add_hook("load_post", Hook(hook))

    def _register_state_dict_hook(self, hook: Function) -> RemovableHandle:
        """PyTorch's older form of a post-hook, which may also return a new dict."""
        return self._add_hook("state_dict_post", Hook(hook, may_replace=True))

    def _register_load_state_dict_pre_hook(
        self, hook: Function, with_module: bool = False
    ) -> RemovableHandle:
        """PyTorch's older form of a pre-hook, which by default does not get the module."""
        return self.register_load_state_dict_pre_hook(
            hook if with_module else functools.partial(call_without_module, hook)
        )

    # Values

    _save_to_state_dict = _state_dict.save_own
    _load_from_state_dict = _state_dict.load_own

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by name, in their own memory and layouts.

        A subclass adds other state by defining `get_extra_state` and `set_extra_state`, or by
        overriding `_save_to_state_dict` and `_load_from_state_dict`.
        """
        return _state_dict.save(self, destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _state_dict.IncompatibleKeys:
        """Copy in whole local tensors, or global ones in any layout. A bad dict changes nothing.

        Each parameter keeps its layout. A global one takes a local value from the first rank of its
        placement. With `assign`, the dict's own tensors replace the module's instead.
        """
        return _state_dict.load(self, state_dict, strict, assign)

    # Conversions. Parameters keep their identity, and gradients and optimizer state follow them.

    @overload
    def to(self, kind: builtins.type[GraphModule], /) -> GraphModule: ...
    @overload
    def to(self, *args: Any, **kwargs: Any) -> Self: ...
    def to(self, *args: Any, **kwargs: Any) -> Self | GraphModule:
        """Move the tensors to a device, or cast the floating point ones, or both.

        `to(nn.graph.GraphModule)` returns the module's settings in a graph, and `to(nn.Module)`
        returns the module itself.
        """
        if len(args) == 1 and not kwargs and isinstance(args[0], builtins.type):
            # Imported here because it imports this module.
            from distrt.nn import _graph_modules

            if args[0] is _graph_modules.GraphModule:
                return _graph_modules.handle_of(self)
            if args[0] is Module:
                return self
        device, dtype = parse_to("to", *args, **kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"to: a module takes only floating point dtypes, not {dtype}.")
        _conversion.cast(self, device, dtype, everything=False)
        return self

    def to_global(self, placement: Placement | None = None, sbp: SbpLike | None = None) -> Self:
        """Apply `Tensor.to_global` to every parameter and buffer, in place. All ranks call it.

        Under `split`, each rank's local tensors are pieces, so the shapes grow. To shard a whole
        module, use `flow.distribute`. Gradients and optimizer state are converted too.

        Args:
            placement: The ranks that will hold the tensors. A global tensor's own by default.
            sbp: How they hold them. A global tensor's own by default.

        Returns:
            The module.

        Raises:
            RuntimeError: The ranks have different tensors, gradients or optimizer state. After
                this or an error of `Tensor.to_global`, the module is unchanged.

        Example:
            >>> layer = flow.nn.Linear(2, 4)
            >>> layer.to_global(flow.placement.all("cpu"), flow.sbp.broadcast).weight.is_global
            True
        """
        _conversion.make_global(self, placement, sbp)
        return self

    def to_local(self) -> Self:
        """Replace every global parameter and buffer with this rank's piece or addend, in place.

        Gradients and optimizer state are converted too.

        Returns:
            The module.

        Example:
            >>> layer = flow.distribute(flow.nn.Linear(2, 4), flow.placement.all("cpu"))
            >>> layer.to_local().weight.is_local
            True
        """
        _conversion.make_local(self)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        target = Device("cuda" if device is None else device)
        if target.type != "cuda":
            raise RuntimeError(f"cuda: {device!r} is not a GPU.")
        return self.to(target)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def type(self, dst_type: DType) -> Self:
        """Cast every parameter and buffer, floating point or not."""
        _conversion.cast(self, None, dtypes.checked("type", dst_type), everything=True)
        return self

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        lines += [f"({printable(name)}): {child!r}" for name, child in self._modules.items()]
        body = "\n".join(lines)
        if len(lines) > 1 or self._modules:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"
