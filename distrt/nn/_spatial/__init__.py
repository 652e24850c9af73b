"""Layers for images and sequences."""

__all__: list[str] = []
