"""PyTorch's functions that have no namesake in distrt, or one that takes other arguments.

Each is called with distrt's tensors and dtypes, but otherwise with PyTorch's arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._ops import creation, elementwise
from distrt._ops.recurrent import packing
from distrt._torch import private_api
from distrt.nn import functional as F

Function = Callable[..., Any]

#: The dtype of each class such as `FloatTensor`, by its name.
_TYPES = {name: each._dtype for name, each in vars(creation).items() if hasattr(each, "_dtype")}


def _to(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to` without the device, which is distrt's to choose."""
    for each in args:
        if isinstance(each, Tensor | DType):
            kwargs["dtype"] = each if isinstance(each, DType) else each.dtype
    flags = [each for each in args if isinstance(each, bool)]
    return input.to(copy=kwargs.pop("copy", flags[1:] == [True]), **kwargs)


def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    """`Tensor.type`, which also takes and returns the names of classes such as `FloatTensor`."""
    if dtype is None:
        return next(f"torch.{name}" for name in _TYPES if _TYPES[name] is input.dtype)
    if not isinstance(dtype, DType):
        dtype = _TYPES[getattr(dtype, "__name__", dtype).rpartition(".")[2]]
    return input.to(dtype)


def _stay(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _storage(input: Tensor) -> NoReturn:
    # Code that saves tensors would take a `NotImplementedError` for a sign of the meta device.
    raise RuntimeError(
        "PyTorch cannot read the memory of a distrt tensor. To save a model with PyTorch's code, "
        "such as save_pretrained, call flow.to_torch(model) on all ranks and save the result."
    )


def _as_tensor(data: Any, dtype: DType | None = None, device: object = None) -> Tensor:
    return creation.as_tensor(data, dtype)


def _assert(condition: Tensor, message: str = "") -> None:
    """PyTorch's assertion on the device. A graph cannot read the condition, and leaves it out."""
    if not torch.compiler.is_compiling() and not condition:
        raise RuntimeError(message or "An assertion on a tensor has failed.")


def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, *args: Any, **kwargs: Any
) -> Tensor:
    # Here -1 means that no row is padding, and in `F.embedding` that the last one is.
    row = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, row, None, 2.0, *args, **kwargs)


def _slice(
    input: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return input[(slice(None),) * (dim % input.ndim) + (slice(start, end, step),)]


def _index(input: Tensor, indices: list[Tensor | None]) -> Tensor:
    return input[tuple(slice(None) if each is None else each for each in indices)]


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    rank = f"{weight.ndim - 2}d"
    if transposed:
        convolve = getattr(F, f"conv_transpose{rank}")
        return convolve(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{rank}")(input, weight, bias, stride, padding, dilation, groups)


def _pad_packed_sequence(*args: Any) -> tuple[Tensor, Tensor]:
    """distrt's lengths are a local tensor, but PyTorch code indexes them with global ones."""
    padded, lengths = packing._pad_packed_sequence(*args)
    return padded, creation.tensor(lengths.tolist())


def _taking_numbers(function: Function) -> Function:
    """Arithmetic whose operands may both be numbers."""

    def call(input: Any, other: Any, **kwargs: Any) -> Tensor:
        has_tensor = isinstance(input, Tensor) or isinstance(other, Tensor)
        return function(input if has_tensor else creation.tensor(input), other, **kwargs)

    return call


def _in_order(function: Function, order: str) -> Function:
    """`function`, with its arguments in this order. Those for cuDNN are left out."""
    names = order.split()

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        return function(**{name: given[name] for name in given if not name.startswith("cudnn_")})

    return call


_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "floor_divide")
_STATISTICS = "input weight bias running_mean running_var {} momentum eps cudnn_enabled"
_aten = torch.ops.aten

ADAPTERS: dict[Any, Function] = {
    torch.Tensor.to: _to,
    torch.Tensor.type: _type,
    torch.Tensor.cpu: _stay,
    torch.Tensor.cuda: _stay,
    torch.Tensor.pin_memory: _stay,
    torch.Tensor.storage: _storage,
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    torch.scalar_tensor: functools.partial(creation.full, ()),
    private_api.assert_async: _assert,
    private_api.is_all_true: Tensor.all,
    private_api.is_any_true: Tensor.any,
    private_api.pad_packed_sequence: _pad_packed_sequence,
    # This keeps `nn.TransformerEncoder` from making nested tensors.
    private_api.nested_tensor_from_mask_left_aligned: lambda input, mask: False,
    **{getattr(torch, name): _taking_numbers(getattr(elementwise, name)) for name in _ARITHMETIC},
    # The C++ functions behind those of `torch.nn.functional`.
    private_api.grouped_mm: _in_order(F.grouped_mm, "mat_a mat_b offs bias out_dtype"),
    torch.adaptive_max_pool1d: functools.partial(F.adaptive_max_pool1d, return_indices=True),
    torch.batch_norm: _in_order(F.batch_norm, _STATISTICS.format("training")),
    torch.constant_pad_nd: _in_order(F.pad, "input pad value"),
    torch.convolution: _convolution,
    torch.dropout: lambda input, p, train: F.dropout(input, p, train),
    torch.dropout_: lambda input, p, train: F.dropout(input, p, train, inplace=True),
    torch.embedding: _embedding,
    torch.group_norm: _in_order(F.group_norm, "input num_groups weight bias eps cudnn_enabled"),
    torch.instance_norm: _in_order(F.instance_norm, _STATISTICS.format("use_input_stats")),
    torch.layer_norm: _in_order(
        F.layer_norm, "input normalized_shape weight bias eps cudnn_enable"
    ),
    torch.max_pool1d_with_indices: F.max_pool1d_with_indices,
    # The basic operators that have no Python function.
    _aten._local_scalar_dense.default: Tensor.item,
    _aten._to_copy.default: functools.partial(_to, copy=True),
    _aten._unsafe_view.default: Tensor.reshape,
    _aten.alias.default: lambda input: input[...],
    _aten.index.Tensor: _index,
    _aten.slice.Tensor: _slice,
}

#: Operators that another library registers when it is imported, by name. While a graph records,
#: transformers calls this one in place of `grouped_mm`, except in bfloat16.
LIBRARY_OPERATORS: dict[str, Function] = {
    "transformers.grouped_mm_fallback": _in_order(F.grouped_mm, "mat_a mat_b offs"),
}
