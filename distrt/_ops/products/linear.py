"""`F.linear`."""

from __future__ import annotations

from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._layout.spec import Spec
from distrt._ops.products.contraction import LABELS, Product, Terms


class Linear(Product):
    """`a @ b.T + bias`. The labels are "<" for the input features and ">" for the output's."""

    def terms(self, a: Spec, b: Spec) -> Terms:
        if not a.ndim or b.ndim not in (1, 2) or a.shape[-1] != b.shape[-1]:
            raise RuntimeError(
                f"linear: an input of shape {a.shape} and a weight of shape {b.shape} cannot be "
                "multiplied. They must be (..., in_features) and (out_features, in_features)."
            )
        leading = LABELS[: a.ndim - 1]
        features = ">" if b.ndim == 2 else ""
        return Terms(leading + "<", features + "<", leading + features)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    >>> flow.nn.functional.linear(flow.ones(3), flow.ones(2, 3), flow.ones(2)).tolist()
    [4.0, 4.0]
    """
    return apply(Linear, input, weight, bias)
