"""`WrapperTensor`, the PyTorch tensor that stands for a distrt tensor, and the dtypes' pairing."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from distrt._core.tensor import Tensor, alias
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Size
from distrt._ops.interop import from_dlpack
from distrt._torch import private_api
from distrt.nn._parameter import Parameter

TORCH_DTYPES: dict[DType, torch.dtype] = {each: getattr(torch, each._name) for each in dtypes.ALL}
_DISTRT_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
#: A key for `copy.deepcopy`'s memo. Its value makes the copy of a wrapper from the tensor inside.
COPY_WITH = object()


class WrapperTensor(torch.Tensor):
    """A PyTorch tensor without memory, whose values and history are those of `wrapped`.

    It reports the global shape. It is always on the "cpu", so that models take their portable
    paths and PyTorch's CPU build is enough for a GPU.
    """

    wrapped: Tensor
    #: The shape, strides and dtype that PyTorch's C++ code sees.
    made_for: tuple[tuple[int, ...], tuple[int, ...], DType]

    # Models read these most, and here they skip `__torch_function__`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.wrapped._spec.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return TORCH_DTYPES[self.wrapped._spec.dtype]

    device = torch.device("cpu")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Handles a wrapper that is used after its module has returned, such as one in a cache."""
        # Imported here because it imports this module.
        from distrt._torch.dispatch import call_outside_module

        return call_outside_module(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """PyTorch comes here when it is about to run a kernel of its own."""
        from distrt._torch.operators import call_operator

        return call_operator(operator, args, kwargs or {})

    @staticmethod
    def _call_distrt(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a custom op that has been given wrappers. Its body may use PyTorch's own kernels."""
        from distrt._torch.dispatch import call_distrt

        with private_api.no_torch_function():
            return call_distrt(function, args, kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        if COPY_WITH in memo:
            return memo[COPY_WITH](self.wrapped)
        return wrap(copy.deepcopy(self.wrapped, memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Tensor]]:
        return wrap, (self.wrapped,)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.wrapped)


#: By the id of the tensor inside. A tensor has one wrapper, since models compare tensors with `is`.
_wrappers: weakref.WeakValueDictionary[int, WrapperTensor] = weakref.WeakValueDictionary()


def wrap(tensor: Tensor) -> WrapperTensor:
    spec = tensor._spec
    wrapper = _wrappers.get(id(tensor))
    made_for = spec.shape, spec.strides, spec.dtype
    if wrapper is None or wrapper.made_for != made_for:
        new = private_api.make_wrapper(
            WrapperTensor, spec.shape, spec.strides, dtype=TORCH_DTYPES[spec.dtype]
        )
        if wrapper is None:
            point_at(wrapper := new, tensor)
        else:
            # C++ code goes on using the tensor that it has changed, as with `squeeze_`.
            private_api.copy_metadata(wrapper, new)
        wrapper.made_for = made_for
    return wrapper


def point_at(wrapper: WrapperTensor, tensor: Tensor) -> None:
    """Make `wrapper` the wrapper of `tensor`."""
    if "wrapped" in vars(wrapper):
        _wrappers.pop(id(wrapper.wrapped), None)
    wrapper.wrapped, _wrappers[id(tensor)] = tensor, wrapper
    if isinstance(tensor, Parameter):
        private_api.mark_as_parameter(wrapper)


def wrap_result(value: Any) -> Any:
    """What a function of distrt has returned, as PyTorch's function would return it."""
    if isinstance(value, Tensor):
        return wrap(value)
    if isinstance(value, Size):
        return torch.Size(value)
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(wrap_result, value))
    return TORCH_DTYPES[value] if isinstance(value, DType) else value


def distrt_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DISTRT_DTYPES:
        kind = "complex numbers" if dtype.is_complex else "such dtype"
        raise NotImplementedError(f"distrt has no {kind}, so it cannot hold {dtype}.")
    return _DISTRT_DTYPES[dtype]


def share_with_distrt(tensor: torch.Tensor) -> Tensor:
    """A local distrt tensor in the memory of a PyTorch tensor, without its history."""
    if isinstance(tensor, WrapperTensor):
        return tensor.wrapped
    with private_api.no_torch_function():
        distrt_dtype(tensor.dtype)
        return from_dlpack(tensor.detach())


def share_with_pytorch(tensor: Tensor) -> torch.Tensor:
    """An ordinary PyTorch tensor in the memory of a local distrt tensor, without its history."""
    with private_api.no_torch_function():
        return torch.from_dlpack(alias(tensor))
