"""A string hash that is the same in every process. Python's own `hash` is not."""

from hashlib import blake2b


def digest(text: str) -> int:
    """A non-negative 63-bit hash of `text`."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little") >> 1
