"""The error for PyTorch's names that need complex numbers, which distrt does not have."""

from typing import NoReturn

_NAMES = frozenset(
    (
        *("cdouble", "cfloat", "chalf", "complex32", "complex64", "complex128"),
        *("complex", "fft", "imag", "istft", "polar", "stft", "view_as_complex", "view_as_real"),
    )
)


def missing_attribute(name: str) -> NoReturn:
    """The `__getattr__` of the package."""
    message = f"module 'distrt' has no attribute {name!r}"
    if name in _NAMES:
        message += (
            ": complex numbers and FFT are not supported. Keep the real and imaginary parts in "
            "two real tensors."
        )
    raise AttributeError(message)
