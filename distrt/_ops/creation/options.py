"""The keyword arguments of the creation functions, which decide a new tensor's spec."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from distrt._backends import named_device
from distrt._core.distributed.local_global import SbpLike
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import on_device
from distrt._layout import dtypes, strides
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.layout import HOST, Layout, local_layout, parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B
from distrt._layout.spec import Spec, make_spec
from distrt._ops.arguments import Function, integers, tensor_argument
from distrt._ops.memory_formats import MemoryFormat, wants_contiguous

DeviceLike = Device | str | int


class Options(TypedDict, total=False):
    """The keywords of every creation function. `_OPTIONS_DOC` describes them."""

    dtype: DType | None
    device: DeviceLike | None
    placement: Placement | None
    sbp: SbpLike | None
    requires_grad: bool
    memory_format: MemoryFormat | None


_OPTIONS_DOC = """\
Keyword Args:
    placement: The ranks that hold the result, which is then a global tensor. All ranks make the
        call, with the global shape, and each keeps only its shard.
    sbp: How those ranks hold it: `flow.sbp.split(dim)`, `broadcast` or `partial_sum`. A mesh of
        several axes takes a sequence with one per axis, or a single `broadcast` for all.
    device: The device of a local result.
    dtype: The type of the elements.
    requires_grad: Whether autograd records the ops on the result.

Returns:
    A global tensor if `placement` and `sbp` are given, and otherwise a local one. The `*_like` and
    `new_*` functions take what is left out from `input`. The others take it from `global_mode`,
    if that is on.

Raises:
    ValueError: Only one of `placement` and `sbp` is known, `device` is given with `placement`, or
        the sbp does not fit the mesh or the shape.
    TypeError: `placement`, `sbp` or `dtype` has the wrong type.

Example:
"""


def document_options(function: Function) -> Function:
    """Insert the description of `Options` into a creation function's docstring."""
    if function.__doc__:
        summary, prompt, example = inspect.cleandoc(function.__doc__).partition(">>>")
        function.__doc__ = summary + _OPTIONS_DOC + textwrap.indent(prompt + example, "    ")
    return function


def new_spec(
    op: str,
    shape: Sequence[int],
    default_dtype: DType,
    like: Tensor | None = None,
    /,
    **options: Unpack[Options],
) -> Spec:
    """The spec of a new tensor. Options that are not given come from `like`, or `global_mode`."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{op}: the argument {min(unknown)!r} is not supported.")
    wants_contiguous(op, options.get("memory_format"))
    if min(shape, default=0) < 0:
        raise RuntimeError(f"{op}: the shape {tuple(shape)} has a negative size.")
    dtype = options.get("dtype")
    dtype = default_dtype if dtype is None else dtypes.checked(op, dtype)
    if options.get("requires_grad") and not dtype.is_floating_point:
        raise RuntimeError(f"{op}: only floating point tensors can require grad, not {dtype}.")
    return make_spec(shape, dtype, _layout(op, shape, like, options))


def spec_like(op: str, like: Tensor, options: Options) -> Spec:
    """The spec of a new tensor with the shape of `like`, and its dimensions' order in memory."""
    model = tensor_argument(op, like)._spec
    if not options and model.is_contiguous:
        return model.stored
    if model.gather_axis is not None and _follows_sbp(options):
        options = options | {"sbp": model.layout.sbp}
    spec = new_spec(op, model.shape, model.dtype, like, **options)
    if wants_contiguous(op, options.get("memory_format")):
        return spec
    steps = strides.following(model.shape, [model.strides])
    return make_spec(spec.shape, spec.dtype, spec.layout, steps)


def shape_argument(op: str, sizes: Sequence[Any], size: Sequence[int] | None) -> tuple[int, ...]:
    """The shape of a call that is written `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if bool(sizes) == (size is not None):
        raise TypeError(f"{op}: give the size once, as in {op}(2, 3). For no dimensions pass ().")
    return integers(op, sizes or (size,))


def _layout(op: str, shape: Sequence[int], like: Tensor | None, options: Options) -> Layout:
    device, placement, sbp = options.get("device"), options.get("placement"), options.get("sbp")
    default = state.default_layout if like is None else like._spec.computed.layout
    if device is not None and placement is not None:
        raise ValueError(f"{op}: pass device= for a local tensor or placement=, not both.")
    if default is not None and default.placement is not None:
        if like is not None and device is not None:
            default = on_device(default, Device(device))
        if sbp is None:
            # A split of a dimension that the new tensor lacks cannot be kept.
            sbp = [
                B if (entry._dim or 0) >= len(shape) and entry._dim is not None else entry
                for entry in default.sbp
            ]
        return parse_layout(op, placement or default.placement, sbp, shape)
    if placement is not None or sbp is not None:
        return parse_layout(op, placement, sbp, shape)
    if device is None:
        return default or HOST
    return local_layout(named_device(Device(device)))


def _follows_sbp(options: Options) -> bool:
    return options.get("sbp") is None and options.get("placement") is None


def finish(tensor: Tensor, options: Options, like: Tensor | None = None) -> Tensor:
    """Apply the options that are not part of a spec. `like` is what `spec_like` was given."""
    if like is not None and like._spec.gather_axis is not None and _follows_sbp(options):
        tensor._spec = tensor._spec.gathered_along(like._spec.gather_axis)
    if options.get("requires_grad"):
        tensor.requires_grad = True
    return tensor
