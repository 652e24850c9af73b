"""`to`, `clone`, `copy_` and the other conversions of dtype and device, and to Python numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.primitives import Primitive
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.distributed import local_global
from distrt._core.tensor import Tensor, alias, copying, host, printing
from distrt._core.tensor.conversion import convert, on_device
from distrt._core.tensor.mutation import write
from distrt._layout import dtypes
from distrt._layout.device import CPU, Device
from distrt._layout.dtypes import DType
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation.data import TypedConstructor
from distrt._ops.creation.options import DeviceLike
from distrt._ops.memory_formats import MemoryFormat, contiguous_format, wants_contiguous
from distrt._ops.pinned_memory import is_pinned, pin_memory, upload_mode

__all__ = ["clone", "detach"]


class Contiguous(Op):
    """A copy in row-major order."""

    computes = False

    def infer(self, x: Spec) -> Result:
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec) -> Rule:
        return Rule.elementwise(x.ndim, linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x.copy(order="C")

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        return primitives.copy(primitives.identity(len(ctx.shape)))

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad


def parse_to(op: str, *args: Any, **kwargs: Any) -> tuple[Device | None, DType | None]:
    """The device and the dtype that the arguments of a `.to(...)` name."""
    device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
    kwargs.pop("non_blocking", None)
    if kwargs:
        raise TypeError(f"{op}: the argument {min(kwargs)!r} is not supported.")
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = argument._spec.layout.device, argument.dtype
        elif isinstance(argument, DType | type):
            dtype = argument
        elif argument is not None and not isinstance(argument, bool):
            device = argument
    return (
        None if device is None else Device(device),
        None if dtype is None else dtypes.checked(op, dtype),
    )


def to(
    input: Tensor,
    *args: Any,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
    **kwargs: Any,
) -> Tensor:
    """On another device, with another dtype, or like another tensor in both.

    A global tensor keeps its ranks and its sbp, except that a partial sum is added up before a cast
    that would change its value.

    >>> flow.ones(2).to(flow.int64).dtype
    distrt.int64
    """
    device, dtype = parse_to("to", *args, **kwargs)
    # After the device and the dtype, PyTorch's positional arguments are `non_blocking` and `copy`.
    flags = [argument for argument in args if isinstance(argument, bool)]
    copy = copy or flags[1:] == [True]
    if memory_format is not None and wants_contiguous("to", memory_format):
        input = contiguous(input)
    layout = input._spec.layout
    if dtype is not None and not dtypes.keeps_sums(input.dtype, dtype):
        layout = layout.reduced()
    if device is None:
        return convert("to", input, dtype, layout, copy=copy)
    with upload_mode(flags[0] if flags else kwargs.get("non_blocking", False)):
        return convert("to", input, dtype, on_device(layout, device), copy=copy)


def cpu(input: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """`input.to("cpu")`.

    >>> flow.ones(2).cpu().device
    device(type='cpu')
    """
    return to(input, CPU, memory_format=memory_format)


def cuda(
    input: Tensor,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """On the GPU `device`, or on this rank's own."""
    target = Device("cuda" if device is None else device)
    if target.type != "cuda":
        raise RuntimeError(f"cuda: {device!r} is not a GPU.")
    return to(input, target, non_blocking=non_blocking, memory_format=memory_format)


def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy in the same layout, through which gradients flow.

    >>> flow.ones(2).clone().tolist()
    [1.0, 1.0]
    """
    if wants_contiguous("clone", memory_format):
        return apply(Contiguous, tensor_argument("clone", input))
    return convert("clone", tensor_argument("clone", input), copy=True)


def contiguous(input: Tensor, *, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    """`input` if it is contiguous, and otherwise a copy that is.

    >>> flow.ones(2, 3).permute(1, 0).contiguous().is_contiguous()
    True
    """
    if input._spec.is_contiguous and memory_format is contiguous_format:
        return input
    if not wants_contiguous("contiguous", memory_format):
        raise RuntimeError(f"contiguous: memory_format cannot be {memory_format!r}.")
    return apply(Contiguous, input)


def detach(input: Tensor) -> Tensor:
    """The same memory, without history.

    >>> flow.ones(2, requires_grad=True).detach().requires_grad
    False
    """
    return alias(tensor_argument("detach", input))


def copy_(input: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """Write `src`, broadcast and cast as needed, into `input`, which keeps its layout.

    >>> flow.zeros(2).copy_(flow.ones(1)).tolist()
    [1.0, 1.0]
    """
    if tensor_argument("copy_", src, "src")._spec.shape != input._spec.shape:
        src = src.expand(input._spec.shape)
    if non_blocking:
        with upload_mode(True):
            return write("copy_", input, src)
    return write("copy_", input, src)


def _cast_to(dtype: DType) -> Callable[..., Tensor]:
    def cast(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        if memory_format is not None and wants_contiguous("to", memory_format):
            input = contiguous(input)
        return convert("to", input, dtype)

    cast.__doc__ = f"`input.to({dtype})`."
    return cast


def _type_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.to(other)`."""
    return to(input, tensor_argument("type_as", other, "other"))


def _type(
    input: Tensor,
    dtype: DType | TypedConstructor,
    non_blocking: bool = False,
    *,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`input.to(dtype)`. A class such as `flow.LongTensor` stands for its dtype, on the CPU."""
    if isinstance(dtype, TypedConstructor):
        return to(input, CPU, dtype._dtype, memory_format=memory_format)
    if wants_contiguous("type", memory_format):
        input = contiguous(input)
    return convert("type", input, dtypes.checked("type", dtype))


def _as_bool(input: Tensor) -> bool:
    if input._spec.numel != 1:
        raise RuntimeError(
            f"bool: the truth of a tensor of shape {input._spec.shape} is ambiguous. "
            "Use .any() or .all()."
        )
    return bool(host.item(input))


def _only_element(op: str, input: Tensor) -> Any:
    if input._spec.numel != 1:
        raise ValueError(f"{op}: a tensor of shape {input._spec.shape} is not one number.")
    return host.item(input)


def _as_float(input: Tensor) -> float:
    return float(_only_element("float", input))


def _as_int(input: Tensor) -> int:
    return int(_only_element("int", input))


def _as_index(input: Tensor) -> int:
    if input.dtype.is_floating_point or input._spec.numel != 1:
        raise TypeError(f"Only an integer tensor of one element is an index, not {input._spec}.")
    return int(host.item(input))


def _format(input: Tensor, format_spec: str) -> str:
    # Without a format this is `print`, which must work on one rank alone.
    if input.ndim == 0 and (format_spec or input._spec.layout.is_everywhere):
        return format(host.item(input), format_spec)
    return object.__format__(input, format_spec)


class ConversionMethods:
    to = to
    cpu = cpu
    cuda = cuda
    pin_memory = pin_memory
    is_pinned = is_pinned
    type = _type
    type_as = _type_as
    clone = clone
    contiguous = contiguous
    detach = detach
    copy_ = copy_

    to_global = local_global.to_global
    to_local = local_global.to_local
    local_to_global = local_global.local_to_global
    global_to_global = local_global.global_to_global

    numpy = host.numpy
    tolist = host.tolist
    item = host.item
    __bool__ = _as_bool
    __float__ = _as_float
    __int__ = _as_int
    __index__ = _as_index
    __format__ = _format
    __repr__ = printing.describe

    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce_ex__ = copying.reduce

    bool = _cast_to(dtypes.bool_)
    byte = _cast_to(dtypes.uint8)
    char = _cast_to(dtypes.int8)
    short = _cast_to(dtypes.int16)
    int = _cast_to(dtypes.int32)
    long = _cast_to(dtypes.int64)
    half = _cast_to(dtypes.float16)
    bfloat16 = _cast_to(dtypes.bfloat16)
    float = _cast_to(dtypes.float32)
    double = _cast_to(dtypes.float64)
