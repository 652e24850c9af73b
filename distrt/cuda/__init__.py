"""The GPUs of this rank."""

__all__: list[str] = []
