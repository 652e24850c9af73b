"""Causal masks that take no memory, for the `attn_mask` of `scaled_dot_product_attention`."""

from distrt._ops.attention.causal import (
    CausalBias,
    CausalVariant,
    causal_lower_right,
    causal_upper_left,
)

__all__ = ["CausalBias", "CausalVariant", "causal_lower_right", "causal_upper_left"]
