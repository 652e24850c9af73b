"""Activation functions."""

from __future__ import annotations

from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor, mutation
from distrt._ops.arguments import normalize_dim, tensor_argument
from distrt._ops.elementwise import nonlinearities as ops
from distrt._ops.elementwise.exponentials import sigmoid, tanh
from distrt._ops.elementwise.rectifier import Relu, relu_

__all__ = [
    "celu",
    "celu_",
    "elu",
    "elu_",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "threshold_",
]

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`.

    >>> flow.nn.functional.relu(flow.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    if inplace:
        return relu_(input)
    return apply(Relu, input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` limited to the range from 0 to 6.

    >>> flow.nn.functional.relu6(flow.tensor([-1.0, 7.0])).tolist()
    [0.0, 6.0]
    """
    if inplace:
        return _relu6_(input)
    return apply(ops.Hardtanh, input, 0, 6)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` above zero, and `negative_slope * input` below.

    >>> flow.nn.functional.leaky_relu(flow.tensor([-1.0, 2.0]), 0.5).tolist()
    [-0.5, 2.0]
    """
    if inplace:
        return leaky_relu_(input, negative_slope)
    return apply(ops.LeakyRelu, input, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each index of dimension 1.

    >>> flow.nn.functional.prelu(flow.tensor([-1.0, 2.0]), flow.tensor([0.5])).tolist()
    [-0.5, 2.0]
    """
    channels = input.shape[1] if tensor_argument("prelu", input).ndim > 1 else 1
    count = tensor_argument("prelu", weight, "weight").shape.numel()
    if weight.ndim > 1 or count not in (1, channels):
        raise RuntimeError(
            f"prelu: an input of shape {tuple(input.shape)} takes one weight or a vector of "
            f"{channels}, but the weight has the shape {tuple(weight.shape)}."
        )
    shape = () if count == 1 else (count, *[1] * (input.ndim - 2))
    return apply(ops.Prelu, input, weight.reshape(shape))


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`input` above `threshold`, and `value` elsewhere.

    >>> flow.nn.functional.threshold(flow.tensor([-1.0, 2.0]), 0, 9).tolist()
    [9.0, 2.0]
    """
    if inplace:
        return threshold_(input, threshold, value)
    return tensor_argument("threshold", input).masked_fill(input <= threshold, value)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`input` limited to the range from `min_val` to `max_val`.

    >>> flow.nn.functional.hardtanh(flow.tensor([-1.0, 2.0])).tolist()
    [-1.0, 1.0]
    """
    if inplace:
        return hardtanh_(input, min_val, max_val)
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val, {min_val}, is greater than max_val, {max_val}.")
    if min_val < 0 and not tensor_argument("hardtanh", input).dtype.is_signed:
        raise RuntimeError(f"hardtanh: {input.dtype} cannot have the negative limit {min_val}.")
    return apply(ops.Hardtanh, input, min_val, max_val)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`.

    >>> flow.nn.functional.hardsigmoid(flow.tensor([-4.0, 0.0])).tolist()
    [0.0, 0.5]
    """
    if inplace:
        return _hardsigmoid_(input)
    return apply(ops.Hardsigmoid, input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`.

    >>> flow.nn.functional.hardswish(flow.tensor([1.5, 4.0])).tolist()
    [1.125, 4.0]
    """
    if inplace:
        return _hardswish_(input)
    return apply(ops.Hardswish, input)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above zero, and `alpha * (exp(input) - 1)` below.

    >>> round(flow.nn.functional.elu(flow.tensor(-1.0)).item(), 4)
    -0.6321
    """
    if inplace:
        return elu_(input, alpha)
    return apply(ops.Elu, input, 1.0, alpha, 1.0)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1.

    >>> round(flow.nn.functional.selu(flow.tensor(-1.0)).item(), 4)
    -1.1113
    """
    if inplace:
        return selu_(input)
    return apply(ops.Elu, input, _SELU_SCALE, _SELU_SCALE * _SELU_ALPHA, 1.0)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above zero, and `alpha * (exp(input / alpha) - 1)` below.

    >>> round(flow.nn.functional.celu(flow.tensor(-1.0), 2.0).item(), 4)
    -0.7869
    """
    if inplace:
        return celu_(input, alpha)
    if alpha == 0:
        raise RuntimeError("celu: alpha must not be 0, since the input is divided by it.")
    return apply(ops.Elu, input, 1.0, alpha, 1 / alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, or with "tanh" an estimate of that.

    >>> round(flow.nn.functional.gelu(flow.tensor(-1.0)).item(), 4)
    -0.1587
    """
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f'gelu: approximate must be "none" or "tanh", not {approximate!r}.')
    return apply(ops.Gelu, input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`.

    >>> round(flow.nn.functional.silu(flow.tensor(-1.0)).item(), 4)
    -0.2689
    """
    if inplace:
        return _silu_(input)
    return apply(ops.Silu, input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`.

    >>> round(flow.nn.functional.mish(flow.tensor(-1.0)).item(), 4)
    -0.3034
    """
    if inplace:
        return _mish_(input)
    return apply(ops.Mish, input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`.

    >>> round(flow.nn.functional.softplus(flow.tensor(-1.0)).item(), 4)
    0.3133
    """
    return apply(ops.Softplus, input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, without overflow.

    >>> round(flow.nn.functional.logsigmoid(flow.tensor(-1.0)).item(), 4)
    -1.3133
    """
    return apply(ops.Logsigmoid, input)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`.

    >>> flow.nn.functional.softsign(flow.tensor([-1.0, 3.0])).tolist()
    [-0.5, 0.75]
    """
    return input / (tensor_argument("softsign", input).abs() + 1)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `input` along `dim`, times the sigmoid of the second.

    >>> flow.nn.functional.glu(flow.tensor([6.0, 0.0])).tolist()
    [3.0]
    """
    dim = normalize_dim("glu", dim, tensor_argument("glu", input).ndim)
    if input.ndim == 0 or input.shape[dim] % 2:
        raise RuntimeError(
            f"glu: dimension {dim} of the shape {tuple(input.shape)} must have an even size."
        )
    half = input.shape[dim] // 2
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input`, with 0 where it is within `lambd` of 0.

    >>> flow.nn.functional.hardshrink(flow.tensor([-0.25, 2.0])).tolist()
    [0.0, 2.0]
    """
    return tensor_argument("hardshrink", input).masked_fill(input.abs() <= lambd, 0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input`, moved by `lambd` towards 0 and no further.

    >>> flow.nn.functional.softshrink(flow.tensor([-0.25, 2.0])).tolist()
    [0.0, 1.5]
    """
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, but is {lambd}.")
    return input - tensor_argument("softshrink", input).clamp(-lambd, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`.

    >>> round(flow.nn.functional.tanhshrink(flow.tensor(-1.0)).item(), 4)
    -0.2384
    """
    return input - tanh(input)


celu_ = mutation.inplace(celu)
elu_ = mutation.inplace(elu)
hardtanh_ = mutation.inplace(hardtanh)
leaky_relu_ = mutation.inplace(leaky_relu)
selu_ = mutation.inplace(selu)
threshold_ = mutation.inplace(threshold)
# PyTorch reaches these only through `inplace=True`.
_hardsigmoid_ = mutation.inplace(hardsigmoid)
_hardswish_ = mutation.inplace(hardswish)
_mish_ = mutation.inplace(mish)
_relu6_ = mutation.inplace(relu6)
_silu_ = mutation.inplace(silu)
