"""The autocast scope."""

from __future__ import annotations

from typing import Any

from distrt._core.modes import Mode
from distrt._core.state import state
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

_DEFAULT_DTYPES = {"cuda": dtypes.float16, "cpu": dtypes.bfloat16}


def _check_device_type(op: str, device_type: str) -> None:
    if not isinstance(device_type, str) or device_type not in _DEFAULT_DTYPES:
        raise ValueError(f'{op}: device_type must be "cpu" or "cuda", not {device_type!r}.')


class autocast(Mode):
    """Run each op in the precision that suits it. A context manager and a decorator.

    Matrix products and convolutions run in `dtype`. Sums, norms and losses run in float32. The
    scope covers local and global tensors, in the current thread. Entering it does not communicate,
    but all ranks must run an op on global tensors under the same scope.

    Args:
        device_type: "cpu" or "cuda". Ops on the other type of device are not affected.
        dtype: `flow.float16` or `flow.bfloat16`. It defaults to that of an enclosing scope, and
            otherwise to float16 on "cuda" and bfloat16 on "cpu".
        enabled: False turns autocast off for `device_type` inside the scope.
        cache_enabled: Whether the casts of weights are kept until the outermost scope ends. It
            defaults to the setting of an enclosing scope, and otherwise to True.

    Raises:
        ValueError: `device_type` or `dtype` is none of the above.

    Example:
        >>> with flow.autocast("cpu"):
        ...     flow.matmul(flow.ones(2, 3), flow.ones(3, 4)).dtype
        distrt.bfloat16
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        _check_device_type("autocast", device_type)
        if enabled and dtype is not None and not dtypes.checked("autocast", dtype)._is_half:
            raise ValueError(
                f"autocast: dtype must be flow.float16 or flow.bfloat16, not {dtype}. "
                "Pass enabled=False for full precision."
            )
        self._device_type, self._dtype = device_type, dtype
        self._enabled, self._cache_enabled = enabled, cache_enabled

    def _changes(self) -> dict[str, Any]:
        scope = dict(state.autocast)
        scope.pop(self._device_type, None)
        if self._enabled:
            scope[self._device_type] = self._dtype or get_autocast_dtype(self._device_type)
        # The cache belongs to the outermost scope, and goes when that ends.
        cache = state.cast_cache
        if self._cache_enabled is False:
            cache = None
        elif cache is None and (self._cache_enabled or not state.autocast):
            cache = {}
        return {"autocast": tuple(sorted(scope.items())), "cast_cache": cache}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside an autocast scope for `device_type`.

    >>> flow.is_autocast_enabled("cpu")
    False
    """
    _check_device_type("is_autocast_enabled", device_type)
    return device_type in dict(state.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    """The low precision of the current scope for `device_type`, or else its default.

    >>> flow.get_autocast_dtype("cuda")
    distrt.float16
    """
    _check_device_type("get_autocast_dtype", device_type)
    return dict(state.autocast).get(device_type, _DEFAULT_DTYPES[device_type])
