"""How the ranks along one axis of a placement hold a global tensor.

- `split(dim)`: each rank holds one slice of dimension `dim`, like PyTorch's `Shard(dim)`.
- `broadcast`: each rank holds the whole tensor, like `Replicate()`.
- `partial_sum`: each rank holds a tensor of the whole shape, and the value is their sum, like
  `Partial()`.

A global tensor has one sbp for each axis of its placement.

Example:
    >>> everywhere = flow.placement.all("cpu")
    >>> x = flow.ones(2, 4, placement=everywhere, sbp=flow.sbp.split(1))
    >>> w = flow.ones(4, 3, placement=everywhere, sbp=flow.sbp.split(0))
    >>> (x @ w).sbp
    (distrt.sbp.partial_sum,)
"""

from distrt._layout.sbp import B as broadcast
from distrt._layout.sbp import P as partial_sum
from distrt._layout.sbp import Sbp as sbp
from distrt._layout.sbp import split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
