"""GPT-2 and Llama as published code writes them, for either library.

`torch` and `distrt` spell everything here alike, so both sides of a comparison run one source.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple


class Sizes(NamedTuple):
    vocabulary: int
    length: int
    width: int
    layers: int
    heads: int


def gpt2(library: ModuleType, sizes: Sizes) -> Any:
    """Learned positions, layer norm, one projection for q, k and v, GELU, and a tied head."""
    nn, F = library.nn, library.nn.functional
    vocabulary, length, width, layers, heads = sizes

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.c_fc, self.c_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            batch, time, _ = x.shape
            q, k, v = (
                part.view(batch, time, heads, -1).transpose(1, 2)
                for part in self.c_attn(self.ln_1(x)).split(width, dim=2)
            )
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.c_proj(y.transpose(1, 2).contiguous().view(batch, time, width))
            return x + self.c_out(F.gelu(self.c_fc(self.ln_2(x)), approximate="tanh"))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
            self.blocks = nn.ModuleList(Block() for _ in range(layers))
            self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
            self.head.weight = self.wte.weight
            for table in (self.wte, self.wpe):
                nn.init.normal_(table.weight, std=0.02)

        def forward(self, tokens: Any) -> Any:
            x = self.wte(tokens) + self.wpe(library.arange(tokens.shape[1], device=tokens.device))
            for block in self.blocks:
                x = block(x)
            return self.head(self.ln_f(x))

    return Model()


def llama(library: ModuleType, sizes: Sizes) -> Any:
    """RMS norm, the rotary embedding and the gate are written out in tensor ops."""
    nn, F = library.nn, library.nn.functional
    vocabulary, length, width, layers, heads = sizes
    hidden, head_size = -(-8 * width // (3 * 16)) * 16, width // heads

    def linear(inputs: int, outputs: int) -> Any:
        return nn.Linear(inputs, outputs, bias=False)

    def rotate_half(x: Any) -> Any:
        first, second = x[..., : head_size // 2], x[..., head_size // 2 :]
        return library.cat((-second, first), dim=-1)

    class RMSNorm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(library.ones(width))

        def forward(self, x: Any) -> Any:
            dtype, x = x.dtype, x.to(library.float32)
            variance = x.pow(2).mean(-1, keepdim=True)
            return self.weight * (x * library.rsqrt(variance + 1e-6)).to(dtype)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.input_norm, self.post_norm = RMSNorm(), RMSNorm()
            self.q, self.k, self.v, self.o = (linear(width, width) for _ in range(4))
            self.gate, self.up = linear(width, hidden), linear(width, hidden)
            self.down = linear(hidden, width)

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            batch, time, _ = x.shape
            h = self.input_norm(x)
            q, k, v = (
                project(h).view(batch, time, heads, head_size).transpose(1, 2)
                for project in (self.q, self.k, self.v)
            )
            q, k = (each * cos + rotate_half(each) * sin for each in (q, k))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.o(y.transpose(1, 2).reshape(batch, time, width))
            h = self.post_norm(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(vocabulary, width)
            self.blocks = nn.ModuleList(Block() for _ in range(layers))
            self.norm, self.head = RMSNorm(), linear(width, vocabulary)
            rates = 10000.0 ** -(library.arange(0, head_size, 2).float() / head_size)
            angles = library.outer(library.arange(length).float(), rates)
            angles = library.cat((angles, angles), dim=-1)
            self.register_buffer("cos", angles.cos(), persistent=False)
            self.register_buffer("sin", angles.sin(), persistent=False)

        def forward(self, tokens: Any) -> Any:
            x, time = self.embedding(tokens), tokens.shape[1]
            for block in self.blocks:
                x = block(x, self.cos[:time], self.sin[:time])
            return self.head(self.norm(x))

    return Model()
