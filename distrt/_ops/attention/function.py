"""`scaled_dot_product_attention`, which checks its arguments and fits them to the ops."""

from __future__ import annotations

import functools
import math

from distrt._core.dispatch.dispatcher import apply
from distrt._core.random import Draw
from distrt._core.tensor import Tensor
from distrt._layout.spec import Spec
from distrt._ops.arguments import broadcast_shape, tensor_argument
from distrt._ops.attention.causal import CausalBias, CausalVariant
from distrt._ops.attention.primitives import (
    NAME,
    Attention,
    AttentionDropoutMask,
    dropout_mask_spec,
    repeat_heads,
)
from distrt._ops.attention.ring import RingAttention, ring_axes


def _check_shapes(query: Spec, key: Spec, value: Spec, enable_gqa: bool) -> None:
    least = 3 if enable_gqa else 2
    if min(query.ndim, key.ndim, value.ndim) < least:
        problem = f"Each needs at least {least} dimensions"
    elif query.shape[-1] != key.shape[-1]:
        problem = "The query and the key need the same last size"
    elif key.shape[-2] != value.shape[-2]:
        problem = "There must be as many values as keys"
    elif enable_gqa and any(not x.shape[-3] or query.shape[-3] % x.shape[-3] for x in (key, value)):
        problem = "The numbers of key and value heads must divide the number of query heads"
    else:
        return
    raise RuntimeError(
        f"{NAME}: query, key and value have the shapes {query.shape}, {key.shape} and "
        f"{value.shape}. {problem}."
    )


def _key_heads(query: Spec, key: Spec, value: Spec) -> int:
    """The fewest key and value heads that let the query keep its sharding.

    A rank needs whole groups of query heads, unless all heads share one key. So keys are repeated
    only if the query's split cuts through a group.
    """
    heads, shared = query.shape[-3], math.lcm(key.shape[-3], value.shape[-3])
    if shared == 1:
        return 1
    axes = zip(query.layout.sbp, query.layout.mesh_shape, strict=True)
    parts = math.prod(size for entry, size in axes if entry._dim == query.ndim - 3)
    shared = math.lcm(shared, parts)
    return heads if heads % shared else shared


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[Tensor]:
    """Broadcast the three to the same batch dimensions. Shared key and value heads stay shared."""
    inputs = [query, key, value]
    batches = [x._spec.shape[:-2] for x in inputs]
    if batches[0] == batches[1] == batches[2]:
        return inputs
    has_one_key_head = all(batches) and batches[1][-1] == batches[2][-1] == 1
    kept: tuple[int, ...] = (-1, -1)
    if enable_gqa or has_one_key_head:
        heads = _key_heads(query._spec, key._spec, value._spec)
        inputs[1:] = repeat_heads(key, heads), repeat_heads(value, heads)
        batches, kept = [batch[:-1] for batch in batches], (-1, -1, -1)
        if batches[0] == batches[1] == batches[2]:
            return inputs
    batch = broadcast_shape(NAME, *batches)
    return [x.expand(*batch, *kept) for x in inputs]


def _diagonal(bias: CausalBias, is_causal: bool, queries: int, keys: int) -> int:
    """The index of the last key that the first query sees."""
    if is_causal:
        raise ValueError(f"{NAME}: attn_mask is a CausalBias, so is_causal must be False.")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise RuntimeError(
            f"{NAME}: attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but "
            f"there are {queries} and {keys}."
        )
    return keys - queries if bias.variant is CausalVariant.LOWER_RIGHT else 0


def _unexpanded(mask: Tensor) -> Tensor:
    """Undo an `expand` of `mask`, so that the repeated elements are never copied."""
    spec = mask._spec
    if 0 not in spec.strides or mask.requires_grad:
        return mask
    split_dims = [entry._dim for entry in spec.layout.sbp]
    for dim, (size, stride) in enumerate(zip(spec.shape, spec.strides, strict=True)):
        if size > 1 and not stride and dim not in split_dims:
            mask = mask.narrow(dim, 0, 1)
    return mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | CausalBias | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, over the last two dimensions.

    Nothing moves if the inputs are split by batch or by head, or if only the queries are split.
    If the keys are split by position, they pass from rank to rank a block at a time (ring
    attention), and the result is split as the query is.

    Args:
        query: Its shape is (..., heads, queries, width). The batch dimensions are optional.
        key: Its shape is (..., heads, keys, width).
        value: Its shape is (..., heads, keys, value width).
        attn_mask: A tensor that broadcasts to (..., heads, queries, keys). A bool one is true
            where a query may see a key, and any other is added to the scores. For queries that
            follow cached keys, pass `nn.attention.bias.causal_lower_right(queries, keys)`.
        dropout_p: The chance that a weight is dropped.
        is_causal: Whether query i sees only the keys from 0 to i. A mask tensor applies as well.
        scale: By default, one over the square root of the width.
        enable_gqa: Whether the key and the value may have fewer heads than the query. Each of
            their heads then serves a group of adjacent query heads.

    Returns:
        A tensor of the shape (..., heads, queries, value width). A query that sees no key gives
        zeros.

    Raises:
        RuntimeError: The shapes or the dtypes do not fit, or `dropout_p` is not from 0 to 1.
        ValueError: `is_causal` is combined with a `CausalBias`.

    >>> x = flow.zeros(2, 1)
    >>> value = flow.tensor([[2.0], [4.0]])
    >>> flow.nn.functional.scaled_dot_product_attention(x, x, value, is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    specs = (
        tensor_argument(NAME, query, "query")._spec,
        tensor_argument(NAME, key, "key")._spec,
        tensor_argument(NAME, value, "value")._spec,
    )
    _check_shapes(*specs, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"{NAME}: dropout_p must be from 0 to 1, not {dropout_p}.")
    query, key, value = _broadcast(query, key, value, enable_gqa)
    *batch, queries, width = query._spec.shape
    keys, diagonal = specs[1].shape[-2], 0
    scores = (*batch, queries, keys)
    if isinstance(attn_mask, CausalBias):
        diagonal = _diagonal(attn_mask, is_causal, queries, keys)
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        shape = tensor_argument(NAME, attn_mask, "attn_mask")._spec.shape
        if broadcast_shape(NAME, shape, scores) != scores:
            raise RuntimeError(
                f"{NAME}: attn_mask has the shape {shape}, which does not broadcast to that of "
                f"the scores, {scores}."
            )
        attn_mask = _unexpanded(attn_mask)

    axes = ring_axes(query._spec, key._spec, value._spec)
    attend = functools.partial(
        apply,
        RingAttention if axes else Attention,
        *(query, key, value, attn_mask),
        scale=1 / math.sqrt(max(width, 1)) if scale is None else float(scale),
        is_causal=bool(is_causal),
        diagonal=diagonal,
        dropout_p=float(dropout_p),
    )
    if not dropout_p:
        return (attend(None, None, axes=axes) if axes else attend(None))[0]
    spec = dropout_mask_spec(query._spec, key._spec)
    with Draw(NAME, None, spec.layout) as draw:
        if axes:
            return attend(*draw.key, axes=axes)[0]
        return attend(draw.mark(apply(AttentionDropoutMask, *draw.key, dropout_p, spec=spec)))[0]
