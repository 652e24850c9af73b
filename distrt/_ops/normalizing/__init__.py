"""Softmax, and the norms of single samples."""

__all__: list[str] = []


class NormalizingMethods:
    pass
