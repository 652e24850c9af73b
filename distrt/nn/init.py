"""Initial values for parameters."""

__all__: list[str] = []
