"""Softmax, and the norms of single samples, as modules."""

__all__: list[str] = []
