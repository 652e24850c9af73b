"""Scaled dot-product attention: `function` checks the arguments, and `primitives` has the ops."""

from distrt._ops.attention.function import scaled_dot_product_attention
from distrt._ops.attention.primitives import Attention, AttentionBackward, AttentionDropoutMask  # noqa: F401

__all__ = ["scaled_dot_product_attention"]
