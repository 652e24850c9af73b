"""Sharding a whole tensor or module."""

__all__: list[str] = []
