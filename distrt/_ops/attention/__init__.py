"""Scaled dot-product attention.

`function` checks the arguments, `primitives` has the ops, and `ring` those for a split sequence.
"""

from distrt._ops.attention.function import scaled_dot_product_attention
from distrt._ops.attention.primitives import Attention, AttentionBackward, AttentionDropoutMask  # noqa: F401

__all__ = ["scaled_dot_product_attention"]
