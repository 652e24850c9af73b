"""The base class of all layers."""

__all__: list[str] = []
