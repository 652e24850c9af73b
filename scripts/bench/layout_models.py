"""Five models, and the layouts that people write for them by hand.

The benchmarks of the planner's times and of the search for layouts share them:

    workload = WORKLOADS["llama"]
    model, batch = workload.model(workload.sizes["small"]), workload.batch(workload.sizes["small"])
    step = training_step(workload, model, batch, Layout(tensor_ranks=2))

Inside `global_mode` the models and batches are made sharded, so that they can be large.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import distrt as flow
from distrt import Tensor, nn
from distrt.nn import functional as F

B, S0 = flow.sbp.broadcast, flow.sbp.split(0)
Batch = tuple[Tensor, ...]
#: The side of a ViT's patch in pixels, and the number of experts that each token visits.
PATCH, TOP_K = 8, 2


class Sizes(NamedTuple):
    #: The samples in a whole batch.
    batch: int
    width: int
    #: The width of an MLP's hidden layer.
    hidden: int
    layers: int
    #: The size of the vocabulary, or the number of classes.
    classes: int
    heads: int = 1
    #: The tokens or patches in a sample. A ViT needs a square number.
    length: int = 1
    experts: int = 0


class Attention(nn.Module):
    """A decoder's is causal, and takes the angles of a rotary embedding."""

    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.query, self.key, self.value, self.output = (
            nn.Linear(sizes.width, sizes.width, bias) for _ in range(4)
        )

    def forward(self, x: Tensor, *angles: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if angles:
            query, key = _rotate(query, *angles), _rotate(key, *angles)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=bool(angles))
        return self.output(mixed.transpose(1, 2).flatten(2))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + flow.cat((-second, first), -1) * sin


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.up = nn.Linear(sizes.width, sizes.hidden)
        self.down = nn.Linear(sizes.hidden, sizes.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class GatedMlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(sizes.width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Mixtral's layer: each token goes to the `TOP_K` gated MLPs that a router likes best."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.router = nn.Linear(sizes.width, sizes.experts, bias=False)
        wide, narrow = (sizes.width, sizes.hidden), (sizes.hidden, sizes.width)
        self.gates, self.ups, self.downs = (
            nn.Parameter(nn.init.normal_(flow.empty(sizes.experts, *shape), std=0.02))
            for shape in (wide, wide, narrow)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(TOP_K)
        chosen, order = chosen.flatten().sort()
        ends = F.one_hot(chosen, len(self.gates)).sum(0).cumsum(0, dtype=flow.int32)
        product = functools.partial(F.grouped_mm, offs=ends)
        rows = tokens[order // TOP_K]
        rows = product(F.silu(product(rows, self.gates)) * product(rows, self.ups), self.downs)
        rows = rows[order.argsort()]
        return (rows.unflatten(0, (-1, TOP_K)) * weights[..., None]).sum(1).view_as(x)


class Block(nn.Module):
    def __init__(self, norm: Callable[[], nn.Module], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp

    def forward(self, x: Tensor, *angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), *angles)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """With `sizes.experts` it is a mixture of experts."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        norm = functools.partial(nn.RMSNorm, sizes.width)
        mlp = Experts if sizes.experts else GatedMlp
        self.embedding = nn.Embedding(sizes.classes, sizes.width)
        self.blocks = nn.ModuleList(
            Block(norm, Attention(sizes, bias=False), mlp(sizes)) for _ in range(sizes.layers)
        )
        self.norm, self.head = norm(), nn.Linear(sizes.width, sizes.classes, bias=False)
        head_size = sizes.width // sizes.heads
        rates = 10000.0 ** -(flow.arange(0, head_size, 2).float() / head_size)
        angles = flow.outer(flow.arange(sizes.length).float(), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


class ViT(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        norm = functools.partial(nn.LayerNorm, sizes.width)
        self.patches = nn.Conv2d(3, sizes.width, PATCH, stride=PATCH)
        self.positions = nn.Parameter(flow.zeros(sizes.length, sizes.width))
        self.blocks = nn.ModuleList(
            Block(norm, Attention(sizes, bias=True), Mlp(sizes)) for _ in range(sizes.layers)
        )
        self.norm, self.head = norm(), nn.Linear(sizes.width, sizes.classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x).mean(1))


class WideMlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(OrderedDict(norm=nn.LayerNorm(sizes.width), mlp=Mlp(sizes)))
            for _ in range(sizes.layers)
        )
        self.head = nn.Linear(sizes.width, sizes.classes)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def _gpt(sizes: Sizes) -> nn.Module:
    shape = sizes.classes, sizes.length, sizes.width, sizes.layers, sizes.heads
    return flow.models.GPT(*shape, mlp_width=sizes.hidden, dropout=0)


def _tokens(sizes: Sizes) -> Batch:
    return tuple(flow.randint(sizes.classes, (sizes.batch, sizes.length)) for _ in range(2))


def _images(sizes: Sizes) -> Batch:
    side = PATCH * math.isqrt(sizes.length)
    return flow.randn(sizes.batch, 3, side, side), flow.randint(sizes.classes, (sizes.batch,))


def _features(sizes: Sizes) -> Batch:
    return flow.randn(sizes.batch, sizes.width), flow.randint(sizes.classes, (sizes.batch,))


def loss_fn(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def _on_tensor_axis(dims: dict[str, int]) -> dict[str, tuple[flow.sbp.sbp, ...]]:
    return {pattern: (B, flow.sbp.split(dim)) for pattern, dim in dims.items()}


_HEADS = {"*.query.*": 0, "*.key.*": 0, "*.value.*": 0, "*.attention.output.weight": 1}
_HIDDEN = {"*.mlp.up.*": 0, "*.mlp.down.weight": 1}
_VOCABULARY = {"embedding.weight": 0, "head.weight": 0}
#: The data axis divides the experts, and the tensor axis each expert's hidden layer.
_EXPERTS = {
    "*.gates": (S0, flow.sbp.split(2)),
    "*.ups": (S0, flow.sbp.split(2)),
    "*.downs": (S0, flow.sbp.split(1)),
}


class Workload(NamedTuple):
    model: Callable[[Sizes], nn.Module]
    #: Makes a whole example batch, for `loss_fn(model, *batch)`.
    batch: Callable[[Sizes], Batch]
    #: Megatron-LM's sbps, for `flow.distribute` on a mesh of a data axis and a tensor axis.
    megatron: dict[str, tuple[flow.sbp.sbp, ...]]
    #: "tiny" is for tests. "small" takes a few tenths of a second a step on two CPU cores. "7b" has
    #: about 7 billion parameters, and a batch for 512 ranks.
    sizes: dict[str, Sizes]
    loss_fn: Callable[..., Tensor] = loss_fn


def _sizes(tiny: Sizes, small: Sizes, large: Sizes) -> dict[str, Sizes]:
    return {"tiny": tiny, "small": small, "7b": large}


WORKLOADS = {
    "gpt": Workload(
        _gpt,
        _tokens,
        flow.models.GPT.tensor_parallel_sbp(2),
        _sizes(
            Sizes(8, 32, 128, 2, 64, heads=4, length=16),
            Sizes(8, 256, 1024, 4, 4096, heads=8, length=128),
            Sizes(512, 4096, 16384, 34, 50304, heads=32, length=2048),
        ),
    ),
    "llama": Workload(
        Llama,
        _tokens,
        _on_tensor_axis(_HEADS | _HIDDEN | _VOCABULARY | {"*.mlp.gate.weight": 0}),
        _sizes(
            Sizes(8, 32, 96, 2, 64, heads=4, length=16),
            Sizes(2, 512, 1408, 3, 4096, heads=8, length=256),
            Sizes(512, 4096, 11008, 32, 32000, heads=32, length=2048),
        ),
    ),
    "experts": Workload(
        Llama,
        _tokens,
        _on_tensor_axis(_HEADS | _VOCABULARY) | _EXPERTS,
        _sizes(
            Sizes(8, 32, 32, 2, 64, heads=4, length=16, experts=8),
            Sizes(8, 256, 512, 3, 2048, heads=8, length=128, experts=8),
            Sizes(512, 2048, 1024, 16, 50304, heads=16, length=2048, experts=64),
        ),
    ),
    "vit": Workload(
        ViT,
        _images,
        _on_tensor_axis(_HEADS | _HIDDEN),
        _sizes(
            Sizes(8, 32, 128, 2, 10, heads=4, length=16),
            Sizes(32, 192, 768, 4, 100, heads=6, length=64),
            Sizes(4096, 4096, 16384, 35, 1000, heads=32, length=256),
        ),
    ),
    "mlp": Workload(
        WideMlp,
        _features,
        _on_tensor_axis(_HIDDEN),
        _sizes(
            Sizes(8, 32, 256, 2, 10),
            Sizes(128, 1024, 4096, 3, 100),
            Sizes(32768, 8192, 65536, 6, 1000),
        ),
    ),
}


class Layout(NamedTuple):
    """A layout written by hand. The defaults are plain data parallelism."""

    #: With Megatron-LM's sbps, the size of the tensor axis. The other ranks make the data axis.
    tensor_ranks: int | None = None
    zero_stage: int = 0
    #: Whether each block runs again in backward.
    recompute: bool = False

    def __str__(self) -> str:
        parts = [f"Megatron x{self.tensor_ranks}"] if self.tensor_ranks else []
        parts += [f"ZeRO-{self.zero_stage}"] if self.zero_stage else []
        return ", ".join((parts or ["data parallel"]) + ["recomputed"] * self.recompute)

    def strategy(self, workload: Workload, device: str) -> flow.auto.Strategy:
        ranks, recompute = np.arange(flow.env.get_world_size()), ["blocks"] * self.recompute
        if not self.tensor_ranks:
            mesh = flow.placement(device, ranks)
            return flow.auto.Strategy(mesh, (S0,), {}, self.zero_stage, recompute)
        mesh = flow.placement(device, ranks.reshape(-1, self.tensor_ranks))
        return flow.auto.Strategy(mesh, (S0, B), workload.megatron, self.zero_stage, recompute)


def training_step(
    workload: Workload,
    model: nn.Module,
    batch: Batch,
    layout: Layout | flow.auto.Strategy,
    device: str = "cpu",
) -> Callable[[], Tensor]:
    """Give `model` the layout on all ranks, and return a function that makes one step of Adam."""
    strategy = layout.strategy(workload, device) if isinstance(layout, Layout) else layout
    optimizer = flow.optim.Adam(model.parameters(), lr=1e-4)
    strategy.apply(model, optimizer)
    batch = tuple(flow.distribute(x, strategy.placement, strategy.batch_sbp) for x in batch)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = workload.loss_fn(model, *batch)
        loss.backward()
        optimizer.step()
        return loss

    return step
