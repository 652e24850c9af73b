"""Linear, embedding, dropout and reshaping layers."""

__all__: list[str] = []
