"""Causal masks that are described by their diagonal, and never stored."""

from __future__ import annotations

import dataclasses
import enum

from distrt._ops.arguments import checked_count


class CausalVariant(enum.IntEnum):
    """The corner of the scores through which a causal mask's diagonal passes."""

    UPPER_LEFT = 1
    LOWER_RIGHT = 2


@dataclasses.dataclass(frozen=True)
class CausalBias:
    """A causal mask for `seq_len_q` queries and `seq_len_kv` keys. It is not a tensor.

    `causal_upper_left` and `causal_lower_right` make one.
    """

    variant: CausalVariant
    seq_len_q: int
    seq_len_kv: int

    def __post_init__(self) -> None:
        if not isinstance(self.variant, CausalVariant):
            raise TypeError(f"CausalBias: variant must be a CausalVariant, not {self.variant!r}.")
        for name in ("seq_len_q", "seq_len_kv"):
            checked_count("CausalBias", name, getattr(self, name), least=0)


def causal_upper_left(seq_len_q: int, seq_len_kv: int) -> CausalBias:
    """The mask with which the first query sees only the first key, as with `is_causal=True`.

    Args:
        seq_len_q: The number of queries.
        seq_len_kv: The number of keys.

    Returns:
        An `attn_mask` for `scaled_dot_product_attention`.

    Raises:
        ValueError: A length is negative.

    >>> mask = flow.nn.attention.bias.causal_upper_left(2, 3)
    >>> query, key, value = flow.zeros(2, 1), flow.zeros(3, 1), flow.tensor([[2.0], [4.0], [6.0]])
    >>> flow.nn.functional.scaled_dot_product_attention(query, key, value, mask).tolist()
    [[2.0], [3.0]]
    """
    return CausalBias(CausalVariant.UPPER_LEFT, seq_len_q, seq_len_kv)


def causal_lower_right(seq_len_q: int, seq_len_kv: int) -> CausalBias:
    """The mask with which the last query sees all keys, for new tokens that follow cached ones.

    Query i sees the keys from 0 to i + seq_len_kv - seq_len_q. With more queries than keys, the
    first queries see none, and give zeros.

    Args:
        seq_len_q: The number of queries.
        seq_len_kv: The number of keys, including the cached ones.

    Returns:
        An `attn_mask` for `scaled_dot_product_attention`.

    Raises:
        ValueError: A length is negative.

    >>> mask = flow.nn.attention.bias.causal_lower_right(2, 3)
    >>> query, key, value = flow.zeros(2, 1), flow.zeros(3, 1), flow.tensor([[2.0], [4.0], [6.0]])
    >>> flow.nn.functional.scaled_dot_product_attention(query, key, value, mask).tolist()
    [[3.0], [4.0]]
    """
    return CausalBias(CausalVariant.LOWER_RIGHT, seq_len_q, seq_len_kv)
