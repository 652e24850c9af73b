"""`flow.amp` for "cuda", with the arguments of PyTorch's older `cuda.amp` names."""

from __future__ import annotations

from distrt import amp as _amp
from distrt._layout import dtypes as _dtypes

__all__ = ["GradScaler", "autocast"]


class autocast(_amp.autocast):
    """`flow.autocast("cuda", ...)`.

    >>> with flow.cuda.amp.autocast():
    ...     flow.is_autocast_enabled("cuda")
    True
    """

    def __init__(
        self,
        enabled: bool = True,
        dtype: _dtypes.DType | None = None,
        cache_enabled: bool | None = None,
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(_amp.GradScaler):
    """`flow.amp.GradScaler("cuda", ...)`.

    >>> flow.cuda.amp.GradScaler(1024).get_scale()
    1024.0
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            "cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
