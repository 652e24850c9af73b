"""The cost model: the estimated time of one kernel, copy or transfer."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from distrt._backends.attention import keys_seen_by_first_query
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Op
from distrt._core.trace.events import Transfer
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.placement import Placement
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt._ops.attention import Attention, AttentionBackward
from distrt._ops.embedding import Embedding
from distrt._ops.losses.chunks import Chunked
from distrt._ops.products.contraction import Product
from distrt._ops.products.grouped import GroupedMmInner, GroupedMmRows
from distrt._ops.spatial.convolution_ops import (
    Convolution,
    ConvolutionBackwardWeight,
    TransposedConvolution,
)
from distrt._planning.devices import Hardware
from distrt.backends._precision import get_float32_matmul_precision

#: The speed at which a GPU and its host exchange data: about that of PCIe 4.
_HOST_LINK_BYTES_PER_S = 25e9


def _shape(spec: Spec | None) -> tuple[int, ...]:
    assert spec is not None and spec.local_shape is not None
    return spec.local_shape


def _count(spec: Spec | None) -> int:
    return math.prod(_shape(spec))


def flops(op: Op, ctx: KernelContext) -> int:
    """The FLOPs of a product, attention or convolution. 0 for other ops, which memory limits."""
    operands, out = ctx.operands, ctx.outputs[0]
    if isinstance(op, Product):
        a, b = operands[:2]
        assert a is not None and b is not None
        terms = op.terms(a, b)
        sizes = dict(zip(terms.a, _shape(a), strict=True))
        return 2 * _count(out) * math.prod(sizes[label] for label in terms.summed())
    if isinstance(op, GroupedMmRows | GroupedMmInner):
        # The groups are taken to be equal, so this rank's work follows its share of them.
        stack = out if isinstance(op, GroupedMmInner) else operands[1]
        assert stack is not None
        every_group = 2 * _count(operands[0]) * _shape(out)[-1]
        return every_group * _shape(stack)[0] // max(stack.shape[0], 1)
    if isinstance(op, Attention | AttentionBackward):
        query, key, value = map(_shape, operands[:3])
        # A causal query sees, on average, half of the keys that the first one does not see.
        last = max(op.diagonal, 0) if op.is_causal else key[-2]
        if op.is_block:
            last = max(keys_seen_by_first_query(op, ctx), 0)
        scores = math.prod(query[:-1]) * (last + key[-2]) // 2
        if isinstance(op, Attention):
            return 2 * scores * (query[-1] + value[-1])
        # The scores once more, and then the gradients of weights, values, queries and keys.
        return 2 * scores * (3 * query[-1] + 2 * value[-1])
    if isinstance(op, Chunked):
        # One product for the logits, and one for the input's or the weight's gradient.
        products = 1 + sum(op.gradients[:2])
        return 2 * products * _count(operands[0]) * _shape(operands[1])[0]
    if isinstance(op, Convolution):
        features, weight = _count(out), _shape(operands[1])
    elif isinstance(op, TransposedConvolution):
        features, weight = _count(operands[0]), _shape(operands[1])
    elif isinstance(op, ConvolutionBackwardWeight):
        features, weight = _count(operands[1]), _shape(out)
    else:
        return 0
    return 2 * features * math.prod(weight[1:])


def _bytes_touched(op: Op, ctx: KernelContext) -> int:
    def size(spec: Spec | None) -> int:
        if spec is None or spec.is_number or spec.local_shape is None:
            return 0
        stored = [n for n, stride in zip(spec.local_shape, spec.strides, strict=True) if stride]
        return math.prod(stored) * spec.dtype.itemsize

    written = sum(map(size, ctx.outputs))
    return written + (written if isinstance(op, Embedding) else sum(map(size, ctx.operands)))


def _flops_per_second(hardware: Hardware, dtype: DType) -> float:
    tflops = None
    if dtype._is_half:
        tflops = hardware.half_tflops
    elif dtype is dtypes.float64:
        tflops = hardware.float64_tflops
    elif get_float32_matmul_precision() != "highest":
        tflops = hardware.tf32_tflops
    return (tflops or hardware.float32_tflops) * 1e12


def kernel_seconds(hardware: Hardware, op: Op, ctx: KernelContext) -> float:
    """A roofline estimate: the longer of the arithmetic and the memory traffic."""
    dtype = op.dtype if isinstance(op, Chunked) else ctx.outputs[0].dtype
    bytes_per_second = hardware.memory_gb_per_s * 1e9
    arithmetic = flops(op, ctx) / _flops_per_second(hardware, dtype)
    seconds = max(arithmetic, _bytes_touched(op, ctx) / bytes_per_second)
    if isinstance(op, Chunked):
        # Between the products, the loss reads each chunk of logits and may write its gradient.
        logits = math.prod(_shape(ctx.operands[3])) * _shape(ctx.operands[1])[0]
        seconds += (1 + any(op.gradients)) * logits * dtype.itemsize / bytes_per_second
    return seconds / hardware.efficiency + hardware.kernel_latency_us * 1e-6


def copy_seconds(hardware: Hardware, nbytes: int, changes_device: bool) -> float:
    speed = _HOST_LINK_BYTES_PER_S if changes_device else hardware.memory_gb_per_s * 1e9 / 2
    return nbytes / speed / hardware.efficiency + hardware.kernel_latency_us * 1e-6


class LinkLoad(NamedTuple):
    """The bytes that a transfer puts on one rank's links, in the busier direction, and its time."""

    inside_node: int
    between_nodes: int
    seconds: float


def transfer_load(hardware: Hardware, event: Transfer, gpus_per_node: int, rank: int) -> LinkLoad:
    """Assumes hierarchical collectives: within each node first, and then once between nodes.

    `rank` is the rank that is running, or another one in the same placements.
    """
    ranks, kind, size = _partners(event, rank), event.kind, event.local_nbytes
    count, nodes = len(ranks), _node_count(ranks, gpus_per_node)
    per_node = count / nodes
    rounds = 2 if kind == "all_reduce" else 1
    if kind in ("all_reduce", "all_gather", "reduce_scatter"):
        inside = rounds * size * (1 - 1 / per_node)
        between = rounds * size / per_node * (1 - 1 / nodes)
    elif kind in ("all_to_all", "scatter", "gather"):
        inside, between = size * (per_node - 1) / count, size * (1 - 1 / nodes)
    elif kind in ("broadcast", "reduce"):
        inside, between = size * (per_node > 1), size * (nodes > 1)
    else:
        inside, between = (size, 0) if nodes == 1 else (0, size)

    streaming = max(
        inside / hardware.inside_node_gb_per_s, between / hardware.between_nodes_gb_per_s
    )
    latency = rounds * (
        math.ceil(math.log2(per_node)) * hardware.inside_node_latency_us
        + math.ceil(math.log2(nodes)) * hardware.between_nodes_latency_us
    )
    seconds = streaming * 1e-9 / hardware.efficiency + latency * 1e-6
    return LinkLoad(round(inside), round(between), seconds)


def _partners(event: Transfer, rank: int) -> tuple[int, ...]:
    """The ranks that `rank` communicates with in `event`.

    Between two meshes of the same shape, that is only the rank at its own position.
    """
    if event.source is None or event.target is None:
        return event.ranks
    source, target = event.source.placement, event.target.placement
    if source is None or target is None or source._shape != target._shape:
        return event.ranks
    if rank != world.rank and source._same_mesh(target):
        return _parallel_group(source, event.ranks, rank)
    if (rank in source._coordinates) == (rank in target._coordinates):
        return event.ranks
    here, there = (source, target) if rank in source._coordinates else (target, source)
    return rank, there._ranks[here._ranks.index(rank)]


@functools.lru_cache(maxsize=256)
def _parallel_group(placement: Placement, group: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The group of `rank` that runs along the same mesh axes as `group`."""
    places = placement._coordinates
    along = zip(*[places[member] for member in group], strict=True)
    index = [
        slice(None) if len(set(indices)) > 1 else own
        for indices, own in zip(along, places[rank], strict=True)
    ]
    return tuple(placement.ranks[tuple(index)].ravel().tolist())


@functools.lru_cache(maxsize=256)
def _node_count(ranks: tuple[int, ...], gpus_per_node: int) -> int:
    return len({rank // gpus_per_node for rank in ranks})
