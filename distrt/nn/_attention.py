"""Attention with several heads, and its projections."""

from __future__ import annotations

import math

from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._ops.arguments import tensor_argument
from distrt._ops.attention import scaled_dot_product_attention
from distrt._ops.creation import empty, zeros_like
from distrt._ops.creation.options import DeviceLike
from distrt._ops.dropout import dropout
from distrt._ops.products.linear import linear
from distrt._ops.shaping import cat
from distrt.nn import init
from distrt.nn._basic import Linear
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter

_NAME = "MultiheadAttention"


class _ShapeError(RuntimeError, AssertionError):
    """PyTorch raises either type, depending on which shape is wrong."""


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with each head, and projects the joined heads.

    Inputs are (length, batch, features), with `batch_first` (batch, length, features), or
    (length, features) without a batch.

    >>> x = flow.ones(5, 2, 8)
    >>> output, weights = flow.nn.MultiheadAttention(8, 4)(x, x, x)
    >>> output.shape, weights.shape
    (distrt.Size([5, 2, 8]), distrt.Size([2, 5, 5]))
    """

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter | None
    k_proj_weight: Parameter | None
    v_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise (ValueError if min(embed_dim, num_heads) <= 0 else AssertionError)(
                f"{_NAME}: embed_dim must be a positive multiple of a positive num_heads, but they "
                f"are {embed_dim} and {num_heads}."
            )
        self.embed_dim = embed_dim
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.batch_first = batch_first

        packed = self.kdim == self.vdim == embed_dim
        for name, wanted, shape in [
            ("in_proj_weight", packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ]:
            parameter = Parameter(empty(shape, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, parameter)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        weights = (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        for initialise, parameters in [
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ]:
            for parameter in parameters:
                if parameter is not None:
                    initialise(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if `need_weights`. Without them it is faster.

        A bool mask is true where attention is forbidden, and any other is added to the scores.
        `is_causal` is a promise that `attn_mask` is the causal mask.
        """
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError(
                f"{_NAME}: is_causal says that attn_mask is causal, but there is none. Make one "
                "with nn.Transformer.generate_square_subsequent_mask."
            )
        is_batched = query.ndim == 3
        query, key, value = self._project(query, key, value)
        mask, padding = self._masks(query, key, attn_mask, key_padding_mask)
        # Passing `is_causal` on, in place of the mask, saves building a mask for each sample. With
        # padding PyTorch uses the mask, and the two differ for added keys or unequal lengths.
        has_added_keys = self.bias_k is not None or self.add_zero_attn
        is_square = query.shape[-2] == key.shape[-2] and not has_added_keys
        uses_diagonal = is_causal and not need_weights and (padding is None or is_square)
        if uses_diagonal or mask is None:
            mask = padding
        elif padding is not None:
            mask = mask + padding
        key, value, mask = self._with_added_keys(key, value, mask)
        p = self.dropout if self.training else 0.0

        weights = None
        if need_weights:
            scores = (query / math.sqrt(self.head_dim)) @ key.transpose(-1, -2)
            weights = dropout((scores if mask is None else scores + mask).softmax(-1), p)
            heads = weights.to(value.dtype) @ value
            if average_attn_weights:
                weights = weights.mean(-3)
        else:
            heads = scaled_dot_product_attention(query, key, value, mask, p, uses_diagonal)

        if is_batched and not self.batch_first:
            return self.out_proj(heads.permute(2, 0, 1, 3).flatten(-2)), weights
        return self.out_proj(heads.transpose(-2, -3).flatten(-2)), weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        named = {"query": query, "key": key, "value": value}
        q, k, v = (tensor_argument(_NAME, x, name)._spec.shape for name, x in named.items())
        batch = 0 if self.batch_first else 1
        widths = (self.embed_dim, self.kdim, self.vdim)
        if len(q) not in (2, 3) or not len(q) == len(k) == len(v):
            problem = "All need 3 dimensions, or 2 without a batch"
        elif (q[-1], k[-1], v[-1]) != widths:
            problem = f"Their last sizes must be {widths}"
        elif k[:-1] != v[:-1]:
            problem = "There must be as many values as keys"
        elif len(q) == 3 and q[batch] != k[batch]:
            problem = f"The batch, which is dimension {batch}, must have one size"
        else:
            return
        raise _ShapeError(
            f"{_NAME}: query, key and value have the shapes {q}, {k} and {v}. {problem}."
        )

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        """The queries, the keys and the values, each as ([batch,] heads, length, head_dim)."""
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projected = []
        for x, weight, bias in zip(inputs, weights, biases, strict=True):
            assert weight is not None
            heads = linear(x, weight, bias).unflatten(-1, (self.num_heads, self.head_dim))
            length_first = x.ndim == 3 and not self.batch_first
            projected.append(heads.permute(1, 2, 0, 3) if length_first else heads.transpose(-2, -3))
        return projected

    def _masks(
        self,
        query: Tensor,
        key: Tensor,
        attn_mask: Tensor | None,
        padding: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Both masks, as numbers to add to the scores."""
        *batch, heads, length, _ = query.shape
        keys = key.shape[-2]
        if attn_mask is not None:
            shapes = [(length, keys), (math.prod(batch) * heads, length, keys)]
            attn_mask = _additive("attn_mask", attn_mask, shapes, query.dtype)
            if attn_mask.ndim == 3:
                attn_mask = attn_mask.reshape(*batch, heads, length, keys)
        if padding is not None:
            padding = _additive("key_padding_mask", padding, [(*batch, keys)], query.dtype)
            padding = padding.reshape(*batch, 1, 1, keys)
        return attn_mask, padding

    def _with_added_keys(
        self, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append the learned key and value, and the zero ones, which no mask hides."""
        count = (self.bias_k is not None) + self.add_zero_attn
        if not count:
            return key, value, mask

        def extended(x: Tensor, bias: Tensor | None) -> Tensor:
            one = (*x.shape[:-2], 1, self.head_dim)
            parts = [x]
            if bias is not None:
                parts.append(bias.to(x.dtype).reshape(one[-3:]).expand(one))
            if self.add_zero_attn:
                parts.append(x.new_zeros(one))
            return cat(parts, -2)

        if mask is not None:
            mask = cat([mask, mask.new_zeros(*mask.shape[:-1], count)], -1)
        return extended(key, self.bias_k), extended(value, self.bias_v), mask


def _additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]], dtype: DType) -> Tensor:
    shape = tensor_argument(_NAME, mask, name)._spec.shape
    if shape not in shapes:
        raise _ShapeError(
            f"{_NAME}: {name} must have the shape {' or '.join(map(str, shapes))}, not {shape}."
        )
    if mask.dtype is dtypes.bool_:
        return zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise RuntimeError(f"{_NAME}: {name} must be bool or floating point, not {mask.dtype}.")
    return mask
