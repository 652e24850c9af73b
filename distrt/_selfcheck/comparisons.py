"""What `distrt doctor` computes for each name in DISTRT_CUDA_OFF.

To add a comparison, write a function of tensors and decorate it with `compares`. Each new dtype or
kernel variant costs a user about a second of compiling, so keep to the common cases.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import distrt as flow
from distrt import nn
from distrt._backends import backend_for
from distrt._backends.cuda.switches import PATHS
from distrt._backends.cuda.tuned.batch_norm import CUDNN_MIN_ELEMENTS
from distrt._core.tensor import Tensor
from distrt._layout.sbp import Sbp
from distrt._selfcheck.harness import Comparison, Function, Input
from distrt._selfcheck.training import Residual, Training
from distrt.nn import functional as F

COMPARISONS: list[Comparison] = []
#: The paths that move data between ranks. Their comparisons run on two ranks.
ROUTES = ("nccl", "cuda_aware_mpi", "pinned")
#: The other paths that are on while a path is checked, because it builds on them.
NEEDS: dict[str, Sequence[str]] = {
    "attention": ("matmul", "random"),
    "softmax": ("matmul",),
    "fusion": ("pointwise", "reductions", "batch_norm"),
    "epilogues": ("matmul", "fusion"),
    "graphs": ("matmul", "convolution", "random", "multi_tensor"),
    "all": [path for path in PATHS if path not in ROUTES],
}

_FLOAT32, _BFLOAT16 = (flow.float32,), (flow.bfloat16,)
_EVERY_FLOAT = (flow.float32, flow.float16, flow.bfloat16)
_random = np.random.default_rng(0)


def compares(path: str, *inputs: Input, **options: Any) -> Callable[[Function], Function]:
    """Adds a comparison for `path`. The options are the fields of `Comparison`."""

    def add(function: Function) -> Function:
        COMPARISONS.append(Comparison(function, path, inputs, **options))
        return function

    return add


def _global(x: Tensor, sbp: Sbp) -> Tensor:
    """A split tensor takes the same kernels on one rank as on several."""
    return x.to_global(flow.placement.all(x.device.type), sbp)


# Products and convolutions


@compares("matmul", (2, 24, 64), (40, 64), (40,), dtypes=_EVERY_FLOAT)
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


@compares("matmul", (2, 19, 3, 16), (2, 3, 21, 16), dtypes=_EVERY_FLOAT)
def strided_batches(a: Tensor, b: Tensor) -> Tensor:
    return a.transpose(1, 2) @ b.transpose(2, 3)


@compares("convolution", (2, 8, 9, 9), (16, 8, 3, 3), (16,), dtypes=_EVERY_FLOAT)
def convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, padding=1)


@compares("convolution", (2, 3, 16, 16), (8, 3, 7, 7))
def strided_convolution(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, stride=2, padding=3)


# Attention

_HEADS, _CACHE = (2, 2, 64, 64), (2, 2, 192, 64)
_IS_TOKEN = (np.arange(64) < np.array([[64], [37]]))[:, None, None]
_attend = F.scaled_dot_product_attention


@compares("attention", _HEADS, _HEADS, _HEADS, dtypes=_EVERY_FLOAT)
def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _attend(query, key, value, is_causal=True)


@compares("attention", _HEADS, _HEADS, _HEADS, _IS_TOKEN)
def attention_with_padding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    return _attend(query, key, value, mask)


@compares("attention", _HEADS, _HEADS, _HEADS, _random.normal(size=(2, 64, 64)))
def attention_with_a_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    return _attend(query, key, value, bias)


@compares("attention", (2, 4, 64, 64), _HEADS, _HEADS)
def attention_with_grouped_heads(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _attend(query, key, value, is_causal=True, enable_gqa=True)


@compares("attention", _HEADS, _HEADS, _HEADS, dtypes=_BFLOAT16)
def attention_with_dropout(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _attend(query, key, value, dropout_p=0.25)


@compares("attention", (2, 4, 64, 64), _CACHE, _CACHE)
def attention_with_a_cache(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask = nn.attention.bias.causal_lower_right(query.shape[-2], key.shape[-2])
    return _attend(query, key, value, mask, enable_gqa=True)


@compares("attention", _HEADS, _HEADS, _HEADS, _IS_TOKEN[..., ::-1].copy(), dtypes=_BFLOAT16)
def attention_with_left_padding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The causal mask hides every token from the queries of the padding, which give zeros."""
    is_hidden = ~mask.expand(2, 1, 64, 64).tril()
    return _attend(query, key, value, query.new_zeros(()).masked_fill(is_hidden, -math.inf))


# Norms, softmax and losses


@compares("batch_norm", (4, 16, 7, 7), (16,), (16,))
def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
    mean, variance = (flow.ones(16, device=x.device) for _ in range(2))
    parameters = weight.float(), bias.float()
    trained = F.batch_norm(x, mean, variance, *parameters, training=True)
    return trained, mean, variance, F.batch_norm(x, mean, variance, *parameters)


@compares("batch_norm", (CUDNN_MIN_ELEMENTS // 64**3, 64, 64, 64), (64,), (64,), dtypes=_BFLOAT16)
def large_batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
    mean, variance = (flow.ones(64, device=x.device) for _ in range(2))
    return F.batch_norm(x, mean, variance, weight.float(), bias.float(), True), mean, variance


@compares("batch_norm", (4, 16, 7, 7), (16,), (16,), dtypes=_BFLOAT16)
def batch_norm_of_a_split_batch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    parameters = (
        _global(weight.float(), flow.sbp.broadcast),
        _global(bias.float(), flow.sbp.broadcast),
    )
    return F.batch_norm(_global(x, flow.sbp.split(0)), None, None, *parameters, True).to_local()


@compares("norms", (6, 768), (768,), (768,))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, (768,), weight, bias)


@compares("norms", (6, 768), (768,))
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, (768,), weight, 1e-6)


@compares("softmax", (6, 100))
def softmax(x: Tensor) -> Sequence[Tensor]:
    return x.softmax(-1), x.log_softmax(-1)


@compares("softmax", (4, 5003), np.array([0, 5002, -100, 77]))
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


_LABELS = np.array([0, 1002, -100, *_random.integers(1003, size=17)])
_SMALL_CHUNKS = nn.LinearCrossEntropyOptions(batch_chunk_size=8)


@compares("softmax", (20, 16), (1003, 16), _LABELS, _random.random(1003))
def linear_cross_entropy(x: Tensor, table: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    """The mean has its gradients computed with it, and the samples' losses in backward."""
    loss = functools.partial(F.linear_cross_entropy, x, table / 4, labels, options=_SMALL_CHUNKS)
    return loss(label_smoothing=0.1) + loss(weight=weight, reduction="none") / len(x)


@compares("softmax", (20, 16), (1003, 16), _LABELS, dtypes=_BFLOAT16)
def linear_cross_entropy_of_split_classes(x: Tensor, table: Tensor, labels: Tensor) -> Tensor:
    x, labels = (_global(each, flow.sbp.broadcast) for each in (x, labels))
    table = _global(table / 4, flow.sbp.split(0))
    return F.linear_cross_entropy(x, table, labels, options=_SMALL_CHUNKS).to_local()


# The other kernels


@compares("pointwise", (5, 264), (264,))
def activations(x: Tensor, bias: Tensor) -> Sequence[Tensor]:
    return F.gelu(x + bias), F.silu(x) * x, x.relu()


@compares("pointwise", (64, 72))
def casts_and_copies(x: Tensor) -> Sequence[Tensor]:
    x = x.detach()
    return x.half(), x.t().contiguous(), flow.cat([x, x], 1)


@compares("reductions", (40, 264))
def sums(x: Tensor) -> Sequence[Tensor]:
    return x.sum(0), x.mean(1), x.abs().sum()


@compares("random", (7, 300))
def dropout(x: Tensor) -> Tensor:
    return F.dropout(x, 0.3)


@compares("random", (7, 300), dtypes=_FLOAT32)
def draws(x: Tensor) -> Sequence[Tensor]:
    return flow.rand_like(x), flow.randn_like(x), flow.bernoulli((x > 0) / 4 + 0.25)


@compares("embedding", _random.integers(301, size=(5, 1000)), (301, 16))
def embedding(tokens: Tensor, table: Tensor) -> Tensor:
    """There are more tokens than one block can sort for the gradient."""
    return F.embedding(tokens, table, padding_idx=3)


@compares("pools", (2, 8, 9, 9))
def pools(x: Tensor) -> Sequence[Tensor]:
    return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)


@compares("checks", np.arange(70) % 11, (11, 4), dtypes=_FLOAT32)
def index_checks(tokens: Tensor, table: Tensor) -> Tensor:
    def is_refused(indices: Tensor) -> bool:
        try:
            F.embedding(indices, table).tolist()
        except IndexError:
            return True
        return False

    return flow.tensor([is_refused(tokens + shift) for shift in (-1, 0, 1)])


@compares("multi_tensor", (3,), (40, 33), (70_001,), dtypes=_FLOAT32)
def optimizer_steps(*initial: Tensor) -> Sequence[Tensor]:
    parameters = [nn.Parameter(each.detach().clone()) for each in initial]
    adamw = flow.optim.AdamW(parameters, lr=0.1, eps=1e-4)
    sgd = flow.optim.SGD(parameters, lr=10, momentum=0.9)
    scaler, norms = flow.amp.GradScaler(init_scale=8), []
    for optimizer in (adamw, adamw, sgd, sgd):
        for parameter in parameters:
            parameter.grad = scaler.scale(parameter.detach())
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(parameters, 4))
        nn.utils.clip_grad_value_(parameters, 0.04)
        scaler.step(optimizer)
        scaler.update()
    return [each.detach() for each in (*parameters, *norms)]


@compares("multi_tensor", (3,), (40, 33), (70_001,))
def copies_into_a_bucket(*grads: Tensor) -> Tensor:
    sizes = [each.numel() for each in grads]
    bucket = flow.zeros(sum(sizes), dtype=grads[0].dtype, device=grads[0].device)
    places = [part.view_as(each) for part, each in zip(bucket.split(sizes), grads, strict=True)]
    # Only several ranks get here through the public API.
    backend_for(bucket.device).copy_each(*([t._data for t in each] for each in (places, grads)))
    return bucket


# Graphs

_GRAPH_IN_FLOAT32: dict[str, Any] = {"as_graph": True, "dtypes": _FLOAT32}
_GRAPH_IN_BFLOAT16: dict[str, Any] = {"as_graph": True, "dtypes": _BFLOAT16}
_ANGLES = np.tile(np.arange(12)[:, None] * 1e4 ** -np.linspace(0, 1, 16), 2)


@compares("fusion", (3, 7, 2 * 27), (27,), _random.random((7, 27)) < 0.3, **_GRAPH_IN_FLOAT32)
def gate_with_odd_rows(x: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) * F.gelu(up + bias, approximate="tanh")).masked_fill(mask, 2)


@compares("fusion", (2, 12, 264), (264,), **_GRAPH_IN_BFLOAT16)
def written_out_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * flow.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@compares("fusion", (11, 21), (3, 4504), **_GRAPH_IN_FLOAT32)
def written_out_softmax(*inputs: Tensor) -> Sequence[Tensor]:
    """Several short rows share a warp, and each thread takes several pieces of a long row."""
    outputs = []
    for x in inputs:
        powers = (x - x.detach().amax(-1, keepdim=True)).exp()
        outputs += [powers, powers / powers.sum(-1, keepdim=True)]
    return outputs


@compares("fusion", (2, 12, 3, 32), np.cos(_ANGLES), np.sin(_ANGLES), **_GRAPH_IN_BFLOAT16)
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.transpose(1, 2)
    return heads * cos + flow.cat([-heads[..., 16:], heads[..., :16]], -1) * sin


@compares("fusion", (4, 7, 7, 16), (4, 7, 7, 16), (16,), **_GRAPH_IN_BFLOAT16)
def batch_norm_add_relu(x: Tensor, shortcut: Tensor, weight: Tensor) -> Tensor:
    # The channels lie last in memory, as they do after a convolution.
    x, shortcut = x.permute(0, 3, 1, 2), shortcut.permute(0, 3, 1, 2)
    normed = F.batch_norm(x, None, None, weight.float(), weight.float(), training=True)
    # The square keeps a rounding near zero from changing a gradient by much.
    return (normed + shortcut).relu().permute(0, 2, 3, 1).square()


@compares("epilogues", (24, 32), (32, 32), (32,), dtypes=_EVERY_FLOAT, as_graph=True)
def linear_relu_and_add(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
    return F.linear(x, weight, bias).relu(), x + F.linear(x, weight, bias)


@compares("epilogues", (24, 32), (64, 32), (64,), (32, 64), **_GRAPH_IN_BFLOAT16)
def linear_gelu_under_autocast(x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
    """GELU's input is saved for backward, and the weights' gradients are written in float32."""
    up, bias, down = (each.float() / 4 for each in parameters)
    with flow.autocast(x.device.type, x.dtype):
        with flow.no_grad():
            inferred = F.gelu(F.linear(x, up, bias), approximate="tanh")
        return inferred, F.linear(F.gelu(F.linear(x, up, bias), approximate="tanh"), down)


@compares("graphs", (2, 8, 6, 6), (8, 8, 3, 3), (16, 288), **_GRAPH_IN_FLOAT32)
def captured_libraries(x: Tensor, kernel: Tensor, weight: Tensor) -> Tensor:
    return F.linear(F.dropout(F.conv2d(x, kernel, padding=1), 0.25).flatten(1), weight)


@compares("graphs", _random.normal(size=(8, 16)), np.arange(8), dtypes=_FLOAT32)
def captured_step(x: Tensor, labels: Tensor) -> Tensor:
    """Accumulated gradients lie outside the Graph's own memory, as those of several ranks do."""
    model = nn.Linear(16, 8).to(x.device)
    training = Training(model, flow.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4), x.dtype)
    training.config.set_gradient_accumulation_steps(2)
    return training.losses(x, labels)


# Transfers


def transfers(x: Tensor) -> Sequence[Tensor]:
    """All-reduce, reduce-scatter, all-gather, all-to-all, and a move from one rank to the other."""
    sbp, both = flow.sbp, flow.placement.all(x.device.type)
    partial = (x.detach() * (flow.env.get_rank() + 1)).to_global(both, sbp.partial_sum)
    rows = partial.to_global(sbp=sbp.split(0))
    on_last = rows.to_global(flow.placement(x.device.type, [1]), sbp.broadcast)
    moved = partial, rows, rows.to_global(sbp=sbp.split(1)), on_last
    return [each.to_global(both, sbp.broadcast).to_local() for each in moved]


for _route in ROUTES:
    # In float32 that is more than one of the chunks in which pinned memory is staged.
    compares(_route, (1501, 1500))(transfers)


# All paths together


@compares("all", _random.normal(size=(4, 3, 16, 16)), np.arange(4), dtypes=_FLOAT32, slack=2)
def training_a_resnet(images: Tensor, labels: Tensor) -> Tensor:
    stem = [nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    model = nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), Residual(16), *head).to(images.device)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return Training(model, optimizer, images.dtype).losses(images.float(), labels)


@compares("all", _random.integers(67, size=(2, 17)), (1,), slack=2)
def training_a_gpt(tokens: Tensor, of_dtype: Tensor) -> Tensor:
    model = flow.models.GPT(67, 16, 32, 1, 2, dropout=0.1).to(tokens.device)
    optimizer = flow.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    return Training(model, optimizer, of_dtype.dtype).losses(tokens[:, :-1], tokens[:, 1:])
