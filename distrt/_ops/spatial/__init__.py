"""Convolution, pooling, resampling and the norms over channels."""

__all__: list[str] = []
