"""Sharing memory with other array libraries."""

__all__: list[str] = []


class InteropMethods:
    pass
