"""Arguments for `nn.functional.scaled_dot_product_attention`."""

from distrt.nn.attention import bias

__all__ = ["bias"]
