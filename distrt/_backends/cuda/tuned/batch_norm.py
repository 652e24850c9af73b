"""Batch norm, alone and fused with the sum and the ReLU after it.

cuDNN takes a large shard that holds its whole batch. kernels/batch_norm.cu does everything else, in
at most two launches: for a small shard that is no more than cuDNN's call and the conversion of its
statistics, and nothing has to be compiled for each shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel, Stage
from distrt._backends.context import KernelContext
from distrt._backends.cuda import compiler
from distrt._backends.cuda.arrays import C_TYPES, is_channels_last, scalar
from distrt._backends.cuda.compiler import Launcher
from distrt._backends.cuda.copies import dense
from distrt._backends.cuda.cudnn import ALIGNMENT, FLOAT32, Problem, Routine, nhwc, packed
from distrt._layout import dtypes

CUDNN_MIN_ELEMENTS = 1 << 22

_LANES, _LINES = 8, 64
_THREADS = _LANES * _LINES
_ROWS_PER_THREAD = 4
#: Enough to fill the largest GPUs a few times over.
_BLOCKS = 512
_CHANNELS_PER_BLOCK = 128
_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
#: The shards of one op.
_Shards = Sequence[Array]


def _launcher(name: str, *parameters: object) -> Launcher:
    listed = ", ".join(str(each).lower() for each in parameters)
    return compiler.kernel("batch_norm.cu", f"{name}<{listed}>" if listed else name)


def _per_channel(name: str, channels: int) -> Kernel:
    launcher, count = _launcher(name), np.int32(channels)
    grid = -(-channels // _CHANNELS_PER_BLOCK)
    return lambda *arguments: launcher(grid, _CHANNELS_PER_BLOCK, *arguments, count)


def _vector(shard: Array | None) -> Array | None:
    if shard is None:
        return None
    return dense(shard) if shard.dtype == FLOAT32 else shard.astype(FLOAT32)


class _Passes:
    """The kernel launches for one kernel context. All images must be `packed`."""

    def __init__(
        self, op: Any, ctx: KernelContext, *, adds: bool = False, relu: bool = False
    ) -> None:
        spec = ctx.operands[0]
        assert spec is not None and spec.local_shape is not None
        batch, channels, *plane = spec.local_shape
        rows = batch * math.prod(plane)
        width = 1 if channels % 4 else 4
        tiles = -(-channels // (_LANES * width))
        groups = min(_LINES, -(-rows // (_LINES * _ROWS_PER_THREAD)), -(-_BLOCKS // tiles))
        self._empty, self._dtype = ctx.xp.empty, spec.dtype._numpy
        self._memory_shape = batch, *plane, channels
        self._order = 0, spec.ndim - 1, *range(1, spec.ndim - 1)
        self._channels, self._grid = channels, (tiles, groups)
        self._sizes = np.int64(rows), np.int32(channels)
        self._inverse_count = np.float32(spec.shape[1] / spec.numel)
        self.eps = np.float32(getattr(op, "eps", 0))

        types = C_TYPES[self._dtype], width
        self._sum_deviations = _launcher("sum_deviations", *types)
        self._block_moments = _launcher("block_moments", *types)
        self._normalize = _launcher("normalize", *types, adds, relu)
        self._sum_gradients = _launcher("sum_gradients", *types, adds, relu)
        self._gradient_sums = _launcher("gradient_sums", width)
        self._input_gradient = _launcher("input_gradient", *types)

    def new_images(self) -> Array:
        return self._empty(self._memory_shape, self._dtype).transpose(self._order)

    def new_vector(self) -> Array:
        return self._empty(self._channels, FLOAT32)

    def _new_partials(self) -> Array:
        return self._empty((self._grid[1], self._channels, 2), np.float64)

    def _deviations(self, x: Array) -> Array:
        partials = self._new_partials()
        self._sum_deviations(self._grid, _THREADS, partials, x, *self._sizes)
        return partials

    def block_moments(self, out: Array, x: Array) -> None:
        tiles, groups = self._grid
        partials = self._deviations(x)
        self._block_moments(tiles, _THREADS, out, x, partials, np.int32(groups), *self._sizes)

    def forward(self, x: Array, vectors: _Shards, addend: Array | None = None) -> list[Array]:
        """The result, and the batch's statistics unless `vectors` has statistics."""
        out = self.new_images()
        made = [] if len(vectors) == 4 else [self.new_vector(), self.new_vector()]
        partials = self._deviations(x) if made else None
        arguments = out, x, addend, *map(_vector, vectors), *made, partials, self.eps
        self._normalize(self._grid, _THREADS, *arguments, *self._sizes)
        return [out, *made]

    def partial_gradients(
        self,
        grad: Array,
        x: Array,
        mean: Array,
        masked: Array | None = None,
        addend: Array | None = None,
        y: Array | None = None,
    ) -> Array:
        partials = self._new_partials()
        arguments = partials, masked, grad, addend, y, x, _vector(mean)
        self._sum_gradients(self._grid, _THREADS, *arguments, *self._sizes)
        return partials

    def gradient_sums(self, partials: Array, variance: Array) -> Array:
        (tiles, groups), out = self._grid, self._empty((2, self._channels), FLOAT32)
        arguments = out, _vector(variance), partials, np.int32(groups), self.eps
        self._gradient_sums(tiles, _THREADS, *arguments, self._sizes[1])
        return out

    def input_gradient(
        self, grad: Array, x: Array, vectors: _Shards, partials: Array | None = None
    ) -> list[Array]:
        """With `partials`, the weight's and the bias's follow. Without, `vectors` ends in them."""
        out = self.new_images()
        made = [] if partials is None else [self.new_vector(), self.new_vector()]
        arguments = (
            out,
            grad,
            x,
            *map(_vector, vectors),
            *made,
            partials,
            self._inverse_count,
            self.eps,
        )
        self._input_gradient(self._grid, _THREADS, *arguments, *self._sizes)
        return [out, *made]


def _qualifies(ctx: KernelContext) -> bool:
    spec = ctx.operands[0]
    if spec is None or spec.ndim < 2 or not math.prod(spec.local_shape or ()):
        return False
    # A gradient has the dtype of the input that it belongs to.
    others = [each for each in ctx.operands if each is not None and each.shape == spec.shape]
    return spec.dtype in _DTYPES and all(each.dtype is spec.dtype for each in others[:2])


def _suits_cudnn(ctx: KernelContext) -> bool:
    """Whether to try cuDNN. Replicas never do, since its choice could differ between ranks."""
    return (
        len(ctx.shape) == 4
        and ctx.shape[1] % 8 == 0
        and CUDNN_MIN_ELEMENTS <= math.prod(ctx.shape) < 2**31
        and None not in ctx.operands
        and not ctx.has_replicas
    )


def _aligned_vector(shard: Array) -> Array:
    vector: Array = _vector(shard)
    return vector.copy() if vector.data.ptr % ALIGNMENT else vector


def _cudnn_routine(
    ctx: KernelContext, node: str, images: Sequence[str], vectors: Sequence[str], *others: Any
) -> Routine:
    image = nhwc(ctx.shape, ctx.outputs[0].dtype._numpy)
    vector = nhwc((1, ctx.shape[1], 1, 1), FLOAT32)
    inputs = (*((name, image) for name in images), *((name, vector) for name in vectors), *others)
    # The running statistics are another op's work.
    unused = ("in_running_mean", "in_running_var", "momentum") if node == "batchnorm" else ()
    options = tuple((name, None) for name in unused)
    return Routine(ctx, Problem(node, inputs, (image, vector, vector), options))


def forward(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _qualifies(ctx):
        return None
    passes = _Passes(op, ctx)
    if len(ctx.outputs) == 1:
        return lambda x, *vectors: passes.forward(packed(x), vectors)[0]
    if not _suits_cudnn(ctx):
        return lambda x, *vectors: passes.forward(packed(x), vectors)
    routine = _cudnn_routine(ctx, "batchnorm", ["input"], ["scale", "bias"], ("epsilon", op.eps))
    to_variance = _per_channel("to_variance", ctx.shape[1])

    def kernel(x: Array, *vectors: Array) -> list[Array]:
        x, results = packed(x), [passes.new_images(), passes.new_vector(), passes.new_vector()]
        if not routine(x, *map(_aligned_vector, vectors), *results):
            results.clear()
            return passes.forward(x, vectors)
        to_variance(results[2], passes.eps)
        return results

    return kernel


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _qualifies(ctx):
        return None
    passes = _Passes(op, ctx)

    def own_kernel(grad: Array, x: Array, *vectors: Array) -> list[Array]:
        grad, x = packed(grad), packed(x)
        partials = passes.partial_gradients(grad, x, vectors[1])
        return passes.input_gradient(grad, x, vectors, partials)

    if not _suits_cudnn(ctx):
        return own_kernel
    names = ["grad", "input"], ["scale", "mean", "inv_variance"]
    routine = _cudnn_routine(ctx, "batchnorm_backward", *names)
    to_inverse_deviation = _per_channel("to_inverse_deviation", ctx.shape[1])

    def kernel(grad: Array, x: Array, weight: Array, mean: Array, variance: Array) -> list[Array]:
        grad, x, inverse = packed(grad), packed(x), passes.new_vector()
        to_inverse_deviation(inverse, _vector(variance), passes.eps)
        results = [passes.new_images(), passes.new_vector(), passes.new_vector()]
        if routine(grad, x, _aligned_vector(weight), _aligned_vector(mean), inverse, *results):
            return results
        results.clear()
        return own_kernel(grad, x, weight, mean, variance)

    return kernel


def stats(op: Any, ctx: KernelContext) -> Kernel | None:
    holds_one_block = math.prod(ctx.shape) == 3 * ctx.shape[1]
    if not (holds_one_block and _qualifies(ctx)):
        return None
    passes = _Passes(op, ctx)

    def kernel(x: Array) -> Array:
        out = ctx.xp.empty(ctx.shape, np.float64)
        passes.block_moments(out, packed(x))
        return out

    return kernel


def gather_stats(op: Any, ctx: KernelContext) -> Kernel | None:
    spec = ctx.operands[0]
    assert spec is not None and spec.local_shape is not None
    count, channels, *plane, _ = spec.local_shape
    if op.dtype is not dtypes.float32 or math.prod(plane) != 1:
        return None
    merge = _per_channel("merge_moments", channels)

    def kernel(blocks: Array) -> list[Array]:
        results = [ctx.xp.empty(channels, FLOAT32) for _ in range(2)]
        merge(*results, dense(blocks), np.int32(count))
        return results

    return kernel


def running_statistics(op: Any, ctx: KernelContext) -> Kernel | None:
    if any(spec is None or spec.dtype is not dtypes.float32 for spec in ctx.operands[:4]):
        return None
    empty, (channels,) = ctx.xp.empty, ctx.shape
    move = _per_channel("running_statistics", channels)

    def kernel(*operands: Any) -> list[Array]:
        *vectors, momentum, correction = operands
        results = [empty(channels, FLOAT32), empty(channels, FLOAT32)]
        move(*results, *map(dense, vectors), scalar(momentum, FLOAT32), scalar(correction, FLOAT32))
        return results

    return kernel


def backward_reduce(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _qualifies(ctx):
        return None
    passes = _Passes(op, ctx)

    def kernel(grad: Array, x: Array, mean: Array, variance: Array) -> Array:
        partials = passes.partial_gradients(packed(grad), packed(x), mean)
        return passes.gradient_sums(partials, variance)

    return kernel


def backward_elemt(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _qualifies(ctx):
        return None
    passes = _Passes(op, ctx)

    def kernel(grad: Array, x: Array, *others: Array) -> Array:
        *vectors, sums = others
        return passes.input_gradient(packed(grad), packed(x), [*vectors, sums[0], sums[1]])[0]

    return kernel


def _can_fuse(norm: Stage, others: Sequence[Stage]) -> bool:
    """Whether all operands of the other ops have the shape and dtype of the norm's result."""
    dtype = norm.ctx.outputs[0].dtype
    specs = [spec for stage in others for spec in (*stage.ctx.operands, *stage.ctx.outputs)]
    return (
        _qualifies(norm.ctx)
        and all(spec and spec.dtype is dtype for spec in specs)
        and all(spec and spec.local_shape == norm.ctx.shape for spec in specs)
    )


def _are_packed(shards: Sequence[_Shards]) -> bool:
    images = [shard for each in shards for shard in each if shard is not None and shard.ndim > 1]
    return all(is_channels_last(each) and each.data.ptr % ALIGNMENT == 0 for each in images)


def fused_forward(stages: Sequence[Stage]) -> Kernel | None:
    """Batch norm, perhaps a sum, and a ReLU."""
    norm, *others = stages
    if not _can_fuse(norm, others) or any(stage.is_kept for stage in stages[:-1]):
        return None
    adds = len(stages) == 3
    passes = _Passes(norm.op, norm.ctx, adds=adds, relu=True)

    def kernel(*shards: _Shards) -> list[Array] | None:
        if not _are_packed(shards):
            return None
        addend = shards[1][1 - stages[1].link] if adds else None
        out, *statistics = passes.forward(shards[0][0], shards[0][1:], addend)
        return [None, *statistics, *[None] * adds, out]

    return kernel


def fused_backward(stages: Sequence[Stage]) -> Kernel | None:
    """Perhaps a sum, the gradient of a ReLU, and that of batch norm."""
    *others, relu, norm = stages
    adds = bool(others)
    if not _can_fuse(norm, stages[:-1]) or any(stage.is_kept for stage in others):
        return None
    if norm.link != 0 or (adds and relu.link != 0):
        return None
    passes = _Passes(norm.op, norm.ctx, adds=adds, relu=True)

    def kernel(*shards: _Shards) -> list[Array] | None:
        if not _are_packed(shards):
            return None
        _, x, *vectors = shards[-1]
        masked, addend, y = passes.new_images(), shards[0][1] if adds else None, shards[-2][1]
        partials = passes.partial_gradients(shards[0][0], x, vectors[1], masked, addend, y)
        return [*[None] * adds, masked, *passes.input_gradient(masked, x, vectors, partials)]

    return kernel


def sample_launchers() -> Iterable[Launcher]:
    return [
        _launcher("sum_deviations", "bf16", 4),
        _launcher("block_moments", "float", 1),
        _launcher("normalize", "f16", 4, True, True),
        _launcher("sum_gradients", "bf16", 4, True, True),
        _launcher("gradient_sums", 4),
        _launcher("input_gradient", "float", 4),
        *map(_launcher, ("merge_moments", "running_statistics")),
        *map(_launcher, ("to_inverse_deviation", "to_variance")),
    ]
