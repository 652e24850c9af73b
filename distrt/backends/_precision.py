"""The float32 matmul precision, which is another interface to `backends.cuda.matmul.allow_tf32`."""

from distrt._backends.cuda.switches import settings

_PRECISIONS = ("highest", "high", "medium")
#: The name to report while TF32 is allowed.
_lowered = "high"


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", float32 products on a GPU use TF32. The default is "highest".

    >>> flow.set_float32_matmul_precision("high")
    >>> flow.backends.cuda.matmul.allow_tf32
    True
    >>> flow.set_float32_matmul_precision("highest")
    """
    global _lowered
    if precision not in _PRECISIONS:
        raise ValueError(
            f"set_float32_matmul_precision: expected one of {_PRECISIONS}, not {precision!r}."
        )
    settings.matmul_tf32 = precision != "highest"
    _lowered = precision if settings.matmul_tf32 else "high"


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` has set.

    >>> flow.get_float32_matmul_precision()
    'highest'
    """
    return _lowered if settings.matmul_tf32 else "highest"
