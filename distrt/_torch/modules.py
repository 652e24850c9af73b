"""Pairs each PyTorch module with a distrt module.

The distrt module holds the parameters, the buffers and the children, so all of distrt treats it
like any other. The PyTorch module keeps its code and its other attributes, and sees those members
through views. So a change on either side shows on the other at once.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch

from distrt._core.hook_tables import Hook
from distrt._core.tensor import Tensor, pytree
from distrt._core.trace.origins import module_call
from distrt._graph.record.bridged import Bridged
from distrt._layout.device import DEVICE_TYPES
from distrt._layout.layout import Layout
from distrt._torch import pretrained, private_api, state_dicts
from distrt._torch.dispatch import call_distrt, call_pytorch, layout_for, wrapped_in
from distrt._torch.scope import thread
from distrt._torch.tensors import take_tensor
from distrt._torch.wrapper import WrapperTensor, distrt_dtype, wrap
from distrt.checkpoint._files import PathLike
from distrt.nn._members import Members, join
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter
from distrt.nn._state_dict import IncompatibleKeys

#: The methods that a distrt module has only if its PyTorch module has them.
_OPTIONAL_METHODS = (
    *("__len__", "__iter__", "__contains__", "__getitem__", "__setitem__", "__delitem__"),
    *("get_extra_state", "set_extra_state"),
)


class TorchModule(Module, Bridged):
    """A distrt module that runs the code of a PyTorch module. `flow.from_torch` makes them.

    Each PyTorch class gets a subclass with its name, so that traces and errors show that name.
    """

    _torch_module: torch.nn.Module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The PyTorch class may override `__call__`. That ends in `_called_by_pytorch`.
        return self._run(self._torch_module, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(private_api.call_with_hooks(self._torch_module), *args, **kwargs)

    @module_call
    def _called_by_pytorch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Every call of the PyTorch module comes here, also those that its parent makes."""
        if thread.scope is None:
            if not self._involves_distrt(args, kwargs):
                return private_api.call_with_hooks(self._torch_module)(*args, **kwargs)
            # The program has kept the module that it gave to `from_torch`, and is calling that.
            return self._run(self._called_by_pytorch, *args, **kwargs)
        if self._module_hooks is None and "forward" not in vars(self):
            return private_api.call_with_hooks(self._torch_module)(*args, **kwargs)
        return call_distrt(super().__call__, args, kwargs)

    def _involves_distrt(self, *arguments: Any) -> bool:
        """Models that were never converted may share a module without state, such as a `GELU`."""
        given = pytree.flatten(arguments)[0] or wrapped_in(arguments)
        return bool([*self.parameters(), *self.buffers(), *given])

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call PyTorch code, which makes its tensors where this module's are."""

        def inputs() -> Iterator[Tensor]:
            yield from pytree.flatten((args, kwargs))[0]

        layout = self._default_layout(inputs())
        result = call_pytorch(function, *_to_pytorch((args, kwargs)), layout, by_user=True)
        return _to_distrt(result)

    def _default_layout(self, inputs: Iterable[Tensor] = ()) -> Layout:
        return layout_for(itertools.chain(self.parameters(), self.buffers(), inputs))

    # Values

    def to(self, *args: Any, memory_format: object = None, **kwargs: Any) -> Any:
        """Also takes PyTorch's dtypes and devices. A memory format changes nothing."""
        keywords = {name: _dtype_or_device(each) for name, each in kwargs.items()}
        return super().to(*map(_dtype_or_device, args), **keywords)

    def type(self, dst_type: Any) -> Self:
        return super().type(_dtype_or_device(dst_type))

    def load_pretrained(self, name: PathLike, *, strict: bool = True) -> IncompatibleKeys:
        """Fill the parameters and buffers from a model on the Hugging Face hub, or from its folder.

        All ranks call it. Each reads only its own parts of the safetensors files, and casts them to
        the tensors' dtypes. For a model of transformers, keys and weights are converted as in its
        `from_pretrained`. Stored tensors that the model has no place for give a warning.

        Args:
            name: A repository on the hub, or a folder that every rank can read.
            strict: If false, tensors that the files lack stay as they are, and nothing warns.

        Returns:
            The `missing_keys` and the `unexpected_keys`.

        Raises:
            FileNotFoundError: There is no such model, or it has no safetensors files.
            RuntimeError: The files are damaged or do not fit. The module is unchanged.

        Example:
            >>> import tempfile, torch
            >>> model = flow.from_torch(torch.nn.Linear(2, 1, bias=False, device="meta"))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     flow.save({"weight": flow.ones(1, 2)}, f"{folder}/model.safetensors")
            ...     model.load_pretrained(folder)
            <All keys matched successfully>
        """
        return pretrained.load_pretrained(self, name, strict)

    def _loadable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return state_dicts.with_distrt_tensors(values)

    def _hooks_of(self, event: str) -> list[Hook]:
        theirs = [] if event == "load_pre" else state_dicts.hooks_of(self, event)
        return theirs + super()._hooks_of(event)

    @property
    def _load_from_state_dict(self) -> Any:  # type: ignore[override]
        original = self._torch_module
        has_hooks = private_api.state_dict_hooks(original, "load_pre")
        if has_hooks or _overrides(type(original), private_api.LOAD):
            return functools.partial(state_dicts.load_own, self)
        return super()._load_from_state_dict

    # What a graph needs

    def _import_tensors(self, value: Any, *, are_wrapped: bool = False) -> Any:
        def imported(tensor: torch.Tensor) -> Any:
            own = self._run(lambda same: same, tensor)
            return wrap(own) if are_wrapped else own

        return pytree.map_instances(value, torch.Tensor, imported, {})

    def _pytorch_modes(self) -> Hashable:
        autocast = [
            torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None
            for each in DEVICE_TYPES
        ]
        return torch.is_grad_enabled(), *autocast, *private_api.global_module_hooks()

    # Attributes that are not members are the PyTorch module's.

    def __getattr__(self, name: str) -> Any:
        if name == "_torch_module" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._torch_module, name)
        if inspect.ismethod(value):
            return functools.wraps(value)(functools.partial(self._run, value))
        return _to_distrt(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            value = convert_module(value)
        is_member = isinstance(value, Module | Parameter) or name in vars(self)
        if is_member or name in ("forward", "_module_hooks"):
            super().__setattr__(name, value)
        else:
            setattr(self._torch_module, name, wrap(value) if isinstance(value, Tensor) else value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self._torch_module, name)

    def train(self, mode: bool = True) -> Self:
        self._torch_module.train(mode)
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since PyTorch's compiler would make PyTorch's kernels. See `nn.Graph`."""

    def __repr__(self) -> str:
        return repr(self._torch_module)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return empty_module, (type(self._torch_module),), vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        vars(self._torch_module)[private_api.CALL_OVERRIDE] = self._called_by_pytorch


@functools.cache
def _class_for(torch_class: type) -> type[TorchModule]:
    def passing_on(name: str) -> Callable[..., Any]:
        def method(self: TorchModule, *args: Any) -> Any:
            result = self._run(getattr(self._torch_module, name), *args)
            if name == "__delitem__":
                # A list of modules has numbered the rest again, in a new dict.
                children = dict(private_api.members_of(self._torch_module, "modules"))
                _link(self._torch_module, self)
                self._modules.clear()
                private_api.members_of(self._torch_module, "modules").update(children)
            return map(_to_distrt, result) if name == "__iter__" else result

        return method

    methods = {name: passing_on(name) for name in _OPTIONAL_METHODS} | {
        private_api.SAVE: state_dicts.save_own,
        "state_dict": state_dicts.state_dict,
        "load_state_dict": state_dicts.load_state_dict,
    }
    own = {name: method for name, method in methods.items() if _overrides(torch_class, name)}
    is_container = issubclass(torch_class, torch.nn.ModuleList | torch.nn.ModuleDict)
    if is_container and not _overrides(torch_class, "forward"):
        # A graph applies the settings of a module without `forward` to its children.
        own["forward"] = Module.forward
    version = getattr(torch_class, private_api.VERSION)
    return type(torch_class.__name__, (TorchModule,), {**own, "_version": version})


def _overrides(torch_class: type, name: str) -> bool:
    return getattr(torch_class, name, None) is not getattr(torch.nn.Module, name, None)


def empty_module(torch_class: type) -> TorchModule:
    """A module without attributes. Pickles name this function, so it must stay importable."""
    return object.__new__(_class_for(torch_class))


class DistrtModule(torch.nn.Module):
    """How PyTorch code sees one of distrt's own modules that has been made its child."""

    distrt_module: Module

    def __init__(self, module: Module) -> None:
        super().__init__()
        vars(self).update(distrt_module=module, training=module.training)
        _link(self, module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_distrt(self.distrt_module, args, kwargs)

    def train(self, mode: bool = True) -> Self:
        self.training = self.distrt_module.train(mode).training
        return self

    def __repr__(self) -> str:
        return repr(self.distrt_module)


class MembersView(MutableMapping[str, Any]):
    """One kind of a distrt module's members, as the dict in which a PyTorch module keeps them."""

    def __init__(self, owner: Module, kind: str) -> None:
        self.owner, self._kind = owner, kind
        #: What was last handed out for each name. PyTorch code may have set attributes on it.
        self._shown: dict[str, Any] = {}

    @property
    def _names(self) -> Any:
        # A copy's owner is still empty while its PyTorch module runs `__setstate__`.
        return getattr(vars(self.owner).get("_member_names"), self._kind, {})

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        member = vars(self.owner)[name]
        shown = wrap(member) if isinstance(member, Tensor) else _to_pytorch_module(member)
        self._shown[name] = shown
        return shown

    def __setitem__(self, name: str, value: Any) -> None:
        converter = _Converter()
        member = converter.member(self._kind, value, name)
        converter.take_over()
        Members(vars(self.owner), self._names)[name] = member
        self._shown[name] = value

    def __delitem__(self, name: str) -> None:
        del Members(vars(self.owner), self._names)[name]
        self._shown.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class and these two arguments, and hold nothing else of a view."""
        return MembersView, (self.owner, self._kind)


def _link(torch_module: torch.nn.Module, owner: Module) -> None:
    attributes = vars(torch_module)
    attributes[private_api.NON_PERSISTENT] = owner._unsaved_buffers
    for kind, name in private_api.MEMBERS.items():
        attributes[name] = MembersView(owner, kind)


def _owner_of(torch_module: torch.nn.Module) -> Module | None:
    members = private_api.members_of(torch_module, "parameters")
    return members.owner if isinstance(members, MembersView) else None


def _to_pytorch_module(module: Module | None) -> torch.nn.Module | None:
    if isinstance(module, TorchModule):
        return module._torch_module
    return None if module is None else DistrtModule(module)


def _to_pytorch(call: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """Arguments that are modules, as in `set_output_embeddings(head)`, become PyTorch's."""

    def convert(value: Any) -> Any:
        return _to_pytorch_module(value) if isinstance(value, Module) else value

    return tuple(map(convert, call[0])), {name: convert(each) for name, each in call[1].items()}


def _to_distrt(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return convert_module(value)
    return value.wrapped if isinstance(value, WrapperTensor) else value


def _dtype_or_device(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return distrt_dtype(value)
    return str(value) if isinstance(value, torch.device) else value


def convert_module(torch_module: torch.nn.Module) -> Module:
    """The distrt module of a PyTorch module. If it has none yet, one takes it over."""
    converter = _Converter()
    module: Module = converter.member("modules", torch_module, "")
    converter.take_over()
    return module


class _Converter:
    """Makes distrt's members for PyTorch's, whose modules stay unchanged until `take_over`."""

    def __init__(self) -> None:
        #: By the id of the PyTorch tensor or module, so that ties stay ties.
        self._done: dict[int, Any] = {}
        self._new: list[TorchModule] = []

    def member(self, kind: str, value: Any, path: str) -> Any:
        if value is not None and id(value) not in self._done:
            is_module = kind == "modules"
            found = self._module(value, path) if is_module else take_tensor(kind, value, path)
            self._done[id(value)] = found
        return self._done.get(id(value))

    def _module(self, torch_module: torch.nn.Module, path: str) -> Module:
        if isinstance(torch_module, torch.jit.ScriptModule):
            raise TypeError(
                f"from_torch: {path or 'the module'} is a TorchScript module, which keeps its "
                "parameters in C++. Pass the module that it was made from."
            )
        if (owner := _owner_of(torch_module)) is not None:
            return owner
        module = empty_module(type(torch_module))
        Module.__init__(module)
        del vars(module)["training"]
        vars(module)["_torch_module"] = torch_module
        module._unsaved_buffers.update(vars(torch_module)[private_api.NON_PERSISTENT])
        for kind in private_api.MEMBERS:
            members = Members(vars(module), getattr(module._member_names, kind))
            for name, value in private_api.members_of(torch_module, kind).items():
                members[name] = self.member(kind, value, join(path, name))
        self._new.append(module)
        return module

    def take_over(self) -> None:
        for module in self._new:
            attributes = vars(module._torch_module)
            # A module may refer to its parameters a second time, as `LSTM` does in a list.
            for name, value in attributes.items():
                if type(value) in (list, tuple) and any(id(each) in self._done for each in value):
                    attributes[name] = type(value)(map(self._wrapper_if_taken, value))
            _link(module._torch_module, module)
            attributes[private_api.CALL_OVERRIDE] = module._called_by_pytorch

    def _wrapper_if_taken(self, value: Any) -> Any:
        taken = self._done.get(id(value))
        return wrap(taken) if isinstance(taken, Tensor) else value
