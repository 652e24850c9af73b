"""Softmax, LayerNorm and RMSNorm as modules."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._ops.arguments import integers
from distrt._ops.creation import empty
from distrt._ops.creation.options import DeviceLike
from distrt._ops.normalization import layer_norm, log_softmax, rms_norm, softmax
from distrt.nn import init
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter

__all__ = ["LayerNorm", "LogSoftmax", "RMSNorm", "Softmax"]


class _AlongDim(Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongDim):
    """Exponentials, scaled to sum to one along `dim`.

    >>> flow.nn.Softmax(0)(flow.zeros(2)).tolist()
    [0.5, 0.5]
    """

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_AlongDim):
    """The logarithm of `Softmax`.

    >>> flow.nn.LogSoftmax(0)(flow.tensor([0.0, -200.0])).tolist()
    [0.0, -200.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)


class _SampleNorm(Module):
    weight: Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None,
        elementwise_affine: bool,
        device: DeviceLike | None,
        dtype: DType | None,
    ) -> None:
        super().__init__()
        self.normalized_shape = integers(type(self).__name__, (normalized_shape,))
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._add_parameter("weight", elementwise_affine, device, dtype)

    def _add_parameter(
        self, name: str, wanted: bool, device: DeviceLike | None, dtype: DType | None
    ) -> None:
        values = empty(self.normalized_shape, device=device, dtype=dtype)
        self.register_parameter(name, Parameter(values) if wanted else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )


class LayerNorm(_SampleNorm):
    """Mean 0 and variance 1 over the last dimensions, then a learned scale and shift.

    >>> flow.nn.LayerNorm(2, eps=0)(flow.tensor([[1.0, 5.0]])).tolist()
    [[-1.0, 1.0]]
    """

    bias: Parameter | None
    eps: float

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._add_parameter("bias", elementwise_affine and bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class RMSNorm(_SampleNorm):
    """A root mean square of 1 over the last dimensions, then a learned scale.

    >>> flow.nn.RMSNorm(2, eps=0)(flow.tensor([[4.0, -4.0]])).tolist()
    [[1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
