"""The encoder and the decoder of the original transformer."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence

from distrt._core.distributed.local_global import SbpLike
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.placement import Placement
from distrt._ops.creation import full
from distrt._ops.creation.options import DeviceLike
from distrt.nn import functional, init
from distrt.nn._attention import MultiheadAttention
from distrt.nn._basic import Dropout, Linear
from distrt.nn._containers import ModuleList
from distrt.nn._module import Module
from distrt.nn._norms import LayerNorm

__all__ = [
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

Function = Callable[[Tensor], Tensor]


class _Layer(Module):
    """Blocks of attention and then a feed-forward block, each with a norm and a residual sum."""

    #: The attributes that hold the blocks of attention.
    _attentions: Sequence[str]
    self_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise RuntimeError(
                f'{type(self).__name__}: activation must be "relu", "gelu" or a function, not '
                f"{activation!r}."
            )
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            self.add_module(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm_first = norm_first
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            self.add_module(f"norm{block}", norm)
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.activation: Function = (
            getattr(functional, activation) if isinstance(activation, str) else activation
        )

    def _residual(self, x: Tensor, norm: Function, block: Function, dropout: Function) -> Tensor:
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return result


def _attending(
    attention: MultiheadAttention,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Function:
    """The block in which its input attends to `memory`, or to itself."""

    def block(x: Tensor) -> Tensor:
        seen = x if memory is None else memory
        result: Tensor = attention(
            *(x, seen, seen),
            key_padding_mask=padding,
            need_weights=False,
            attn_mask=mask,
            is_causal=is_causal,
        )[0]
        return result

    return block


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward block. With `norm_first`, each one's input is normalised.

    >>> flow.nn.TransformerEncoderLayer(8, 2, 16)(flow.ones(5, 3, 8)).shape
    distrt.Size([5, 3, 8])
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, self.norm1, attend, self.dropout1)
        return self._residual(x, self.norm2, self._feed_forward, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's output `memory`, and a feed-forward block.

    >>> flow.nn.TransformerDecoderLayer(8, 2, 16)(flow.ones(5, 3, 8), flow.ones(7, 3, 8)).shape
    distrt.Size([5, 3, 8])
    """

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    norm3: LayerNorm
    dropout3: Dropout

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(tgt, self.norm1, attend, self.dropout1)
        x = self._residual(x, self.norm2, recall, self.dropout2)
        return self._residual(x, self.norm3, self._feed_forward, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList([copy.deepcopy(layer) for _ in range(num_layers)])
        self.num_layers = num_layers
        self.norm = norm

    def _run(self, x: Tensor, *arguments: Tensor, **options: object) -> Tensor:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, and then `norm`.

    Padded positions are computed like any other. `enable_nested_tensor` and `mask_check`, with
    which PyTorch may skip them, therefore have no effect.

    >>> encoder = flow.nn.TransformerEncoder(flow.nn.TransformerEncoderLayer(8, 2, 16), 2)
    >>> encoder(flow.ones(5, 3, 8)).shape
    distrt.Size([5, 3, 8])
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor = enable_nested_tensor
        self.mask_check = mask_check

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._run(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, and then `norm`.

    >>> decoder = flow.nn.TransformerDecoder(flow.nn.TransformerDecoderLayer(8, 2, 16), 2)
    >>> decoder(flow.ones(5, 3, 8), flow.ones(7, 3, 8)).shape
    distrt.Size([5, 3, 8])
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder of `src`, and a decoder of `tgt` that attends to the encoder's output.

    >>> flow.nn.Transformer(8, 2, 1, 1, 16)(flow.ones(7, 3, 8), flow.ones(5, 3, 8)).shape
    distrt.Size([5, 3, 8])
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()

        def layer(kind: type[_Layer]) -> _Layer:
            options = (dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
            return kind(d_model, nhead, dim_feedforward, *options, device=device, dtype=dtype)

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)

        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder = TransformerEncoder(layer(TransformerEncoderLayer), num_encoder_layers, norm())
        if decoder is None:
            decoder = TransformerDecoder(layer(TransformerDecoderLayer), num_decoder_layers, norm())
        self.encoder = encoder
        self.decoder = decoder
        self.d_model = d_model
        self.nhead = nhead
        self.batch_first = batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        result: Tensor = self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return result

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        placement: Placement | None = None,
        sbp: SbpLike | None = None,
    ) -> Tensor:
        """The additive causal mask: -inf above the diagonal, and 0 elsewhere.

        Args:
            sz: The number of positions.
            device: The device of a local mask.
            dtype: A floating point dtype.
            placement: With `sbp`, makes the mask global.
            sbp: How the ranks of `placement` hold the mask.

        Returns:
            A tensor of shape (sz, sz).

        Example:
            >>> flow.nn.Transformer.generate_square_subsequent_mask(2).tolist()
            [[0.0, -inf], [0.0, 0.0]]
        """
        hidden = full((sz, sz), -math.inf, device=device, dtype=dtype, placement=placement, sbp=sbp)
        return hidden.triu(1)
