"""How the ranks along one axis of a placement hold a global tensor."""

from distrt._layout.sbp import B as broadcast
from distrt._layout.sbp import P as partial_sum
from distrt._layout.sbp import Sbp as sbp
from distrt._layout.sbp import split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
