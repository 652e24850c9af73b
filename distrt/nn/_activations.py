"""Activation layers."""

from __future__ import annotations

from typing import ClassVar

from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._ops import activations
from distrt._ops.creation import empty
from distrt._ops.creation.options import DeviceLike
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class ShownLayer(Module):
    """A layer whose `repr` shows its settings."""

    #: The attributes that the layer's `repr` shows, besides `inplace`.
    _shown: ClassVar[tuple[str, ...]] = ()

    def extra_repr(self) -> str:
        settings = [f"{name}={getattr(self, name)!r}" for name in self._shown]
        if getattr(self, "inplace", False):
            settings.append("inplace=True")
        return ", ".join(settings)


class _MayBeInplace(ShownLayer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_MayBeInplace):
    """`functional.relu` as a layer.

    >>> flow.nn.ReLU()(flow.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input, self.inplace)


class ReLU6(_MayBeInplace):
    """`functional.relu6` as a layer.

    >>> flow.nn.ReLU6()(flow.tensor([-1.0, 7.0])).tolist()
    [0.0, 6.0]
    """

    min_val, max_val = 0.0, 6.0

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(_MayBeInplace):
    """`functional.leaky_relu` as a layer.

    >>> flow.nn.LeakyReLU(0.5)(flow.tensor([-1.0, 2.0])).tolist()
    [-0.5, 2.0]
    """

    _shown = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(ShownLayer):
    """`functional.prelu` as a layer, with `num_parameters` slopes that start as `init`.

    >>> flow.nn.PReLU()(flow.tensor([-1.0, 2.0])).tolist()
    [-0.25, 2.0]
    """

    _shown = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters = num_parameters
        self.init = init
        self.weight = Parameter(empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with override(grad_enabled=False):
            self.weight.fill_(self.init)

    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


class Threshold(_MayBeInplace):
    """`functional.threshold` as a layer.

    >>> flow.nn.Threshold(0, 9)(flow.tensor([-1.0, 2.0])).tolist()
    [9.0, 2.0]
    """

    _shown = ("threshold", "value")

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold = threshold
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return activations.threshold(input, self.threshold, self.value, self.inplace)


class Hardtanh(_MayBeInplace):
    """`functional.hardtanh` as a layer.

    >>> flow.nn.Hardtanh()(flow.tensor([-1.0, 2.0])).tolist()
    [-1.0, 1.0]
    """

    _shown = ("min_val", "max_val")

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val = min_val
        self.max_val = max_val

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardsigmoid(_MayBeInplace):
    """`functional.hardsigmoid` as a layer.

    >>> round(flow.nn.Hardsigmoid()(flow.tensor(-1.0)).item(), 4)
    0.3333
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardsigmoid(input, self.inplace)


class Hardswish(_MayBeInplace):
    """`functional.hardswish` as a layer.

    >>> round(flow.nn.Hardswish()(flow.tensor(-1.0)).item(), 4)
    -0.3333
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input, self.inplace)


class ELU(_MayBeInplace):
    """`functional.elu` as a layer.

    >>> round(flow.nn.ELU()(flow.tensor(-1.0)).item(), 4)
    -0.6321
    """

    _shown = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return activations.elu(input, self.alpha, self.inplace)


class SELU(_MayBeInplace):
    """`functional.selu` as a layer.

    >>> round(flow.nn.SELU()(flow.tensor(-1.0)).item(), 4)
    -1.1113
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.selu(input, self.inplace)


class CELU(_MayBeInplace):
    """`functional.celu` as a layer.

    >>> round(flow.nn.CELU(2.0)(flow.tensor(-1.0)).item(), 4)
    -0.7869
    """

    _shown = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return activations.celu(input, self.alpha, self.inplace)


class GELU(ShownLayer):
    """`functional.gelu` as a layer.

    >>> round(flow.nn.GELU()(flow.tensor(-1.0)).item(), 4)
    -0.1587
    """

    _shown = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


class SiLU(_MayBeInplace):
    """`functional.silu` as a layer.

    >>> round(flow.nn.SiLU()(flow.tensor(-1.0)).item(), 4)
    -0.2689
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input, self.inplace)


class Mish(_MayBeInplace):
    """`functional.mish` as a layer.

    >>> round(flow.nn.Mish()(flow.tensor(-1.0)).item(), 4)
    -0.3034
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.mish(input, self.inplace)


class Softplus(ShownLayer):
    """`functional.softplus` as a layer.

    >>> round(flow.nn.Softplus()(flow.tensor(-1.0)).item(), 4)
    0.3133
    """

    _shown = ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        return activations.softplus(input, self.beta, self.threshold)


class Sigmoid(ShownLayer):
    """`functional.sigmoid` as a layer.

    >>> round(flow.nn.Sigmoid()(flow.tensor(-1.0)).item(), 4)
    0.2689
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class LogSigmoid(ShownLayer):
    """`functional.logsigmoid` as a layer.

    >>> round(flow.nn.LogSigmoid()(flow.tensor(-1.0)).item(), 4)
    -1.3133
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.logsigmoid(input)


class Tanh(ShownLayer):
    """`functional.tanh` as a layer.

    >>> round(flow.nn.Tanh()(flow.tensor(-1.0)).item(), 4)
    -0.7616
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)


class Softsign(ShownLayer):
    """`functional.softsign` as a layer.

    >>> round(flow.nn.Softsign()(flow.tensor(-1.0)).item(), 4)
    -0.5
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.softsign(input)


class GLU(ShownLayer):
    """`functional.glu` as a layer.

    >>> flow.nn.GLU()(flow.tensor([6.0, 0.0])).tolist()
    [3.0]
    """

    _shown = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return activations.glu(input, self.dim)


class Hardshrink(ShownLayer):
    """`functional.hardshrink` as a layer.

    >>> flow.nn.Hardshrink()(flow.tensor([-0.25, 2.0])).tolist()
    [0.0, 2.0]
    """

    _shown = ("lambd",)

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardshrink(input, self.lambd)


class Softshrink(ShownLayer):
    """`functional.softshrink` as a layer.

    >>> flow.nn.Softshrink()(flow.tensor([-0.25, 2.0])).tolist()
    [0.0, 1.5]
    """

    _shown = ("lambd",)

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, input: Tensor) -> Tensor:
        return activations.softshrink(input, self.lambd)


class Tanhshrink(ShownLayer):
    """`functional.tanhshrink` as a layer.

    >>> round(flow.nn.Tanhshrink()(flow.tensor(-1.0)).item(), 4)
    -0.2384
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanhshrink(input)
