"""Reading and writing by index or mask."""

__all__: list[str] = []


class IndexingMethods:
    pass
