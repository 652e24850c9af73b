"""Hashes that are the same in every process, which Python's own string hashes are not."""

from hashlib import blake2b


def digest(text: str) -> int:
    """A non-negative 63-bit hash of `text`."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little") >> 1
