"""Embedding lookup."""

__all__: list[str] = []
