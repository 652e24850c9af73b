"""Matrix products."""

__all__: list[str] = []


class ProductMethods:
    pass
