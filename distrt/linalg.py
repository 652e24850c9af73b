"""Norms, under the names that `torch.linalg` has for them."""

from distrt._ops.reductions.linalg import norm, vector_norm

__all__ = ["norm", "vector_norm"]
