"""Weight normalization, which writes a weight as a magnitude `g` times the direction of `v`."""

from __future__ import annotations

from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as
from distrt._layout import dtypes
from distrt._ops.arguments import normalize_dim, tensor_argument
from distrt._ops.reductions.base import require_floats
from distrt._ops.reductions.norms import norm


def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast. As in PyTorch, -1 is for all of `v`.

    >>> flow.norm_except_dim(flow.tensor([[3.0, 4.0], [0.0, 2.0]])).tolist()
    [[5.0], [2.0]]
    """
    ndim = tensor_argument("norm_except_dim", v, "v").ndim
    if dim == -1:
        return norm(v, pow)
    dim = normalize_dim("norm_except_dim", dim, ndim)
    # The added dimension gives a vector something to reduce.
    others = [each for each in range(ndim + 1) if each != dim]
    return norm(v.unsqueeze(-1), pow, others, keepdim=True).squeeze(-1)


@autocast_as(None)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """`v`, scaled so that its slices along `dim` have the norms `g`."""
    require_floats("weight_norm", tensor_argument("weight_norm", v, "v"))
    wide = v.to(dtypes.widened(v.dtype))
    scale = tensor_argument("weight_norm", g, "g") / norm_except_dim(wide, 2, dim)
    return (wide * scale).to(v.dtype)
