"""GPT-2's architecture. The same code runs on local tensors and on any layout of global ones."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Self

from distrt import nn
from distrt._core.distributed.local_global import SbpLike
from distrt._core.random import Generator
from distrt._core.tensor import Tensor
from distrt._distribute import Patterns
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp, split
from distrt._ops.arguments import checked_count, tensor_argument
from distrt._ops.creation import empty
from distrt._ops.shaping import cat
from distrt.autograd import no_grad
from distrt.models import _gpt2_files, _gpt_stages
from distrt.nn import functional

_INITIAL_STD = 0.02

#: The dimension that tensor parallelism splits, for the parameters that it splits.
_SPLIT_DIMS = {
    "token_embedding.weight": 0,
    "blocks.*.attention.query.*": 0,
    "blocks.*.attention.key.*": 0,
    "blocks.*.attention.value.*": 0,
    "blocks.*.attention.output.weight": 1,
    "blocks.*.mlp.hidden.*": 0,
    "blocks.*.mlp.output.weight": 1,
}


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """An uninitialised layer. Drawing the default values would waste seconds in a large model."""
    layer = nn.Linear(0, 0, bias)
    layer.in_features, layer.out_features = inputs, outputs
    layer.weight = nn.Parameter(empty(outputs, inputs))
    if bias:
        layer.bias = nn.Parameter(empty(outputs))
    return layer


def _embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(empty(rows, width), freeze=False)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.query = _linear(width, width)
        self.key = _linear(width, width)
        self.value = _linear(width, width)
        self.output = _linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        return self.output(mixed.transpose(-2, -3).flatten(-2))


class Mlp(nn.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.hidden = _linear(width, mlp_width)
        self.output = _linear(mlp_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(functional.gelu(self.hidden(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.mlp = Mlp(width, mlp_width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """A language model with GPT-2's architecture. The defaults are those of the smallest GPT-2.

    It maps token ids of shape (..., length) to logits of shape (..., length, vocab_size).

    Args:
        vocab_size: The number of distinct tokens.
        context_length: The greatest length of an input.
        width: The size of each token's embedding.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        mlp_width: The size of each MLP's hidden layer. The default is `4 * width`.
        dropout: The dropout rate of the embeddings, the attention weights and the residuals.
        eps: The epsilon of the layer norms.

    Raises:
        ValueError: If a size is not positive, or `width` is not a multiple of `heads`.

    Example:
        >>> model = flow.models.GPT(vocab_size=11, context_length=8, width=6, layers=1, heads=2)
        >>> model(flow.tensor([[3, 1, 4]])).shape
        distrt.Size([1, 3, 11])
    """

    def __init__(
        self,
        vocab_size: int = 50257,
        context_length: int = 1024,
        width: int = 768,
        layers: int = 12,
        heads: int = 12,
        *,
        mlp_width: int | None = None,
        dropout: float = 0.1,
        eps: float = 1e-5,
        _initialize: bool = True,
    ) -> None:
        super().__init__()
        self.vocab_size = checked_count("GPT", "vocab_size", vocab_size)
        self.context_length = checked_count("GPT", "context_length", context_length)
        self.width = checked_count("GPT", "width", width)
        self.heads = checked_count("GPT", "heads", heads)
        layers = checked_count("GPT", "layers", layers)
        mlp_width = 4 * width if mlp_width is None else checked_count("GPT", "mlp_width", mlp_width)
        if width % heads:
            raise ValueError(f"GPT: width must be a multiple of heads, not {width} for {heads}.")

        self.token_embedding = _embedding(vocab_size, width)
        self.position_embedding = _embedding(context_length, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            [Block(width, heads, mlp_width, dropout, eps) for _ in range(layers)]
        )
        self.norm = nn.LayerNorm(width, eps)
        self.head = _linear(width, vocab_size, bias=False)
        self.head.weight = self.token_embedding.weight
        if _initialize:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, dropout: float | None = None) -> Self:
        """Load a GPT-2 model that `transformers` saved.

        Args:
            name: A folder with config.json and safetensors weights, or a model on the Hugging Face
                hub such as "distilbert/distilgpt2", which needs the extra `hub`.
            dropout: A dropout rate to use instead of the saved one.

        Returns:
            The model in eval mode, with local float32 parameters. Inside `global_mode` they are
            global, and each rank reads only its shards.

        Raises:
            FileNotFoundError: If the model or one of its files is missing.
            ValueError: If the files are damaged, or are not those of a plain GPT-2.
            ImportError: If `name` must be downloaded and the extra `hub` is not installed.
            ConnectionError: If the hub cannot be reached and the model is not in its cache.

        Example:
            >>> model = flow.models.GPT.from_pretrained("distilbert/distilgpt2")  # doctest: +SKIP
        """
        saved = _gpt2_files.SavedModel(name)
        model = cls(**saved.arguments(dropout), _initialize=False)
        saved.fill(model)
        return model.eval()

    def reset_parameters(self) -> None:
        """Draw new weights, as GPT-2 does."""
        # The residual stream adds up two outputs per block.
        output_std = _INITIAL_STD / math.sqrt(2 * len(self.blocks))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith("norm.weight"):
                nn.init.ones_(parameter)
            else:
                std = output_std if name.endswith("output.weight") else _INITIAL_STD
                nn.init.normal_(parameter, std=std)

    @staticmethod
    def tensor_parallel_sbp(mesh_ndim: int = 1, mesh_axis: int = -1) -> dict[str, tuple[Sbp, ...]]:
        """Return the sbp patterns that split the heads, the MLPs and the vocabulary.

        If the size of the mesh axis divides `heads`, a block makes two all-reduces in forward and
        two in backward. Other sizes give the same values, but move more data.

        Args:
            mesh_ndim: The number of axes of the placement.
            mesh_axis: The axis to split over. The parameters are broadcast over the others.

        Returns:
            A dict from patterns of parameter names to sbps, for `flow.distribute`.

        Raises:
            IndexError: If `mesh_axis` is out of range.

        Example:
            >>> model = flow.models.GPT(vocab_size=11, context_length=8, width=6, layers=1, heads=2)
            >>> patterns = model.tensor_parallel_sbp()
            >>> model = flow.distribute(model, flow.placement.all("cpu"), patterns)
            >>> model.blocks[0].mlp.output.weight.sbp
            (distrt.sbp.split(dim=1),)
        """
        axes = range(checked_count("tensor_parallel_sbp", "mesh_ndim", mesh_ndim))
        if not -mesh_ndim <= mesh_axis < mesh_ndim:
            raise IndexError(
                f"tensor_parallel_sbp: mesh_axis {mesh_axis} is not one of {mesh_ndim} mesh axes."
            )
        return {
            pattern: tuple(split(dim) if axis == axes[mesh_axis] else B for axis in axes)
            for pattern, dim in _SPLIT_DIMS.items()
        }

    def pipeline_stages(
        self, placements: Sequence[Placement], sbp: SbpLike | Patterns = B
    ) -> list[nn.Module]:
        """Divide the model into pipeline stages, and move each to a placement. All ranks call it.

        The stages hold the model's own layers, so the model still serves for the optimizer and for
        checkpoints. To call it, or `generate`, first move it back to one placement with
        `flow.distribute`.

        Args:
            placements: One placement for each stage.
            sbp: The sbp of the parameters, as in `flow.distribute`.

        Returns:
            One module for each placement. The blocks are divided evenly. The first stage also has
            the embeddings, and the last one computes the logits.

        Raises:
            TypeError: If `placements` is not a sequence of placements.
            ValueError: If it is empty.

        Example:
            >>> model = flow.models.GPT(vocab_size=11, context_length=8, width=6, layers=3, heads=2)
            >>> stages = model.pipeline_stages([flow.placement("cpu", [0])] * 2)
            >>> [len(stage.blocks) for stage in stages]
            [2, 1]
        """
        return _gpt_stages.cut_into_stages(self, placements, sbp)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self._features(tokens))

    def _features(self, tokens: Tensor) -> Tensor:
        x = self._embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def _embed(self, tokens: Tensor) -> Tensor:
        length = _length("GPT", tokens)
        if length > self.context_length:
            raise ValueError(
                f"GPT: the input has {length} tokens in a row, but context_length is "
                f"{self.context_length}. Pass its last ones, tokens[..., -{self.context_length}:]."
            )
        return self.dropout(self.token_embedding(tokens) + self.position_embedding.weight[:length])

    def generate(
        self,
        tokens: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        generator: Generator | None = None,
    ) -> Tensor:
        """Continue each row of `tokens`, without dropout or gradients.

        Args:
            tokens: Token ids of shape (..., length). The model sees the last `context_length`.
            max_new_tokens: The number of tokens to add to each row.
            temperature: At 0 the likeliest token is taken. Above 0 tokens are sampled.
            top_k: If given, sample only from this many of the likeliest tokens.
            generator: The generator to sample with, instead of the default one.

        Returns:
            The ids with the new ones appended, of shape (..., length + max_new_tokens).

        Raises:
            ValueError: If the rows are empty, or `temperature` is negative or not finite.

        Example:
            >>> model = flow.models.GPT(vocab_size=11, context_length=8, width=6, layers=1, heads=2)
            >>> model.generate(flow.tensor([[3, 1, 4]]), 7, temperature=0.8).shape
            distrt.Size([1, 10])
        """
        _length("generate", tokens)
        checked_count("generate", "max_new_tokens", max_new_tokens, least=0)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"generate: temperature must be 0 or more, not {temperature}.")
        if top_k is not None:
            top_k = min(checked_count("generate", "top_k", top_k), self.vocab_size)
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with no_grad():
                for _ in range(max_new_tokens):
                    last = self._features(tokens[..., -self.context_length :])[..., -1, :]
                    chosen = _choose(self.head(last).float(), temperature, top_k, generator)
                    if tokens.is_global:
                        chosen = chosen.to_global(sbp=_without_length_split(tokens))
                    tokens = cat([tokens, chosen.to(tokens.dtype)], -1)
        finally:
            for module, was_training in modes:
                module.training = was_training
        return tokens


def _choose(
    logits: Tensor, temperature: float, top_k: int | None, generator: Generator | None
) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    if top_k is not None:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -math.inf)
    # With the greatest logit at zero, no temperature is so small that it overflows.
    chances = ((logits - logits.amax(-1, keepdim=True)).double() / temperature).softmax(-1)
    drawn = chances.reshape(-1, logits.shape[-1]).multinomial(1, generator=generator)
    return drawn.reshape(*logits.shape[:-1], 1)


def _without_length_split(tokens: Tensor) -> list[Sbp]:
    return [B if sbp._dim in (None, tokens.ndim - 1) else sbp for sbp in tokens.sbp]


def _length(op: str, tokens: Tensor) -> int:
    shape = tensor_argument(op, tokens, "tokens")._spec.shape
    if not shape or not shape[-1]:
        raise ValueError(f"{op}: the token ids need the shape (..., length > 0), not {shape}.")
    return shape[-1]
