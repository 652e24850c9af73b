"""The cost model: the estimated time of one kernel, copy or transfer."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from distrt._backends.attention import keys_seen_by_first_query
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Op
from distrt._core.trace.events import Transfer
from distrt._layout import collectives, dtypes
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


def _bytes_touched(op: Op, ctx: KernelContext) -> tuple[int, int]:
    """The bytes that a kernel reads, and those that it writes."""

    def size(spec: Spec | None) -> int:
        if spec is None or spec.is_number or spec.local_shape is None:
            return 0
        stored = [n for n, stride in zip(spec.local_shape, spec.strides, strict=True) if stride]
        return math.prod(stored) * spec.dtype.itemsize

    written = sum(map(size, ctx.outputs))
    return written if isinstance(op, Embedding) else sum(map(size, ctx.operands)), written


def _memory_seconds(hardware: Hardware, read: float, written: float, in_place: bool) -> float:
    # A CPU loads each cache line before it writes to it, unless it has just read that line.
    loaded = 0 if hardware.gpu or in_place else written
    return (read + loaded + written) / (hardware.memory_gb_per_s * 1e9)


def _as_op(hardware: Hardware, seconds_at_peak: float) -> float:
    """The time of a kernel or a copy, with its launch and with Python's time."""
    seconds = seconds_at_peak / hardware.efficiency + hardware.kernel_latency_us * 1e-6
    dispatch = hardware.dispatch_us * 1e-6
    # A GPU computes while Python dispatches the next op.
    return max(seconds, dispatch) if hardware.gpu else seconds + dispatch


def _flops_per_second(hardware: Hardware, dtype: DType) -> float:
    tflops = None
    if dtype._is_half:
        tflops = hardware.half_tflops
    elif dtype is dtypes.float64:
        tflops = hardware.float64_tflops
    elif get_float32_matmul_precision() != "highest":
        tflops = hardware.tf32_tflops
    return (tflops or hardware.float32_tflops) * 1e12


def _share_of_peak(hardware: Hardware, op: Op) -> float:
    """How fast the op's arithmetic is, compared with that of a plain product."""
    if isinstance(op, Attention | AttentionBackward):
        return hardware.attention_efficiency
    return hardware.grouped_mm_efficiency if isinstance(op, GroupedMmRows | GroupedMmInner) else 1


def kernel_seconds(hardware: Hardware, op: Op, ctx: KernelContext) -> float:
    """A roofline estimate: the longer of the arithmetic and the memory traffic.

    Where a product first packs its operands, as on CPUs, it takes the sum of the two instead.
    """
    dtype = op.dtype if isinstance(op, Chunked) else ctx.outputs[0].dtype
    read, written = _bytes_touched(op, ctx)
    arithmetic = flops(op, ctx) / _flops_per_second(hardware, dtype) / _share_of_peak(hardware, op)
    if arithmetic and hardware.packing_gb_per_s:
        seconds = arithmetic + (read + written) / (hardware.packing_gb_per_s * 1e9)
    else:
        in_place = op.writes_operands or getattr(op, "in_place", False)
        seconds = max(arithmetic, _memory_seconds(hardware, read, written, in_place))
    if isinstance(op, Chunked):
        # Between the products, the loss reads each chunk of logits and may write its gradient.
        logits = _count(ctx.operands[3]) * _shape(ctx.operands[1])[0] * dtype.itemsize
        seconds += _memory_seconds(hardware, logits, logits * any(op.gradients), in_place=True)
    return _as_op(hardware, seconds)


def copy_seconds(hardware: Hardware, nbytes: int, changes_device: bool) -> float:
    if changes_device:
        return _as_op(hardware, nbytes / _HOST_LINK_BYTES_PER_S)
    return _as_op(hardware, _memory_seconds(hardware, nbytes, nbytes, in_place=False))


class LinkLoad(NamedTuple):
    """The bytes that a transfer puts on one rank's links, in the busier direction, and its time."""

    inside_node: int
    between_nodes: int
    seconds: float
    #: The part of `seconds` that no kernel can overlap, even if the transfer is in the background.
    #: A CPU's own cores copy and add the data, whereas a GPU's go on computing.
    occupied: float = 0.0


def transfer_load(hardware: Hardware, event: Transfer, gpus_per_node: int, rank: int) -> LinkLoad:
    """Prices the schedule that the transport follows. NCCL is taken to do as well as that.

    `rank` is the rank that is running, or another one in the same placements.
    """
    ranks = _partners(event, rank)
    return collective_load(hardware, event.kind, ranks, rank, gpus_per_node, event.local_nbytes)


def collective_load(
    hardware: Hardware, kind: str, ranks: tuple[int, ...], rank: int, gpus_per_node: int, size: int
) -> LinkLoad:
    """The load of a transfer of `kind` among `ranks`, in which `rank` has `size` bytes."""
    pattern = pattern_of(kind, ranks, rank, gpus_per_node, size)
    inside, between = size * pattern.inside_node, size * pattern.between_nodes
    streaming = max(
        inside / hardware.inside_node_gb_per_s, between / hardware.between_nodes_gb_per_s
    )
    latency = (
        pattern.phases_inside_node * hardware.inside_node_latency_us
        + pattern.phases_between_nodes * hardware.between_nodes_latency_us
    )
    seconds = streaming * 1e-9 / hardware.efficiency + latency * 1e-6
    if hardware.gpu:
        return LinkLoad(round(inside), round(between), seconds)
    # The cores handle each byte and phase as inside a node. The rest is the network's time.
    handling = (inside + between) / hardware.inside_node_gb_per_s * 1e-9 / hardware.efficiency
    phases = pattern.phases_inside_node + pattern.phases_between_nodes
    occupied = min(handling + phases * hardware.inside_node_latency_us * 1e-6, seconds)
    # An all-gather also copies the rank's own piece into the result.
    own = size / len(ranks) if kind == "all_gather" else 0
    copying = _memory_seconds(hardware, own, own, in_place=False) / hardware.efficiency
    return LinkLoad(round(inside), round(between), seconds + copying, occupied + copying)


class Pattern(NamedTuple):
    """The traffic of one rank, in multiples of the transfer's size, and its numbers of phases."""

    inside_node: float
    between_nodes: float
    phases_inside_node: int
    phases_between_nodes: int


@functools.lru_cache(maxsize=4096)
def pattern_of(
    kind: str, ranks: tuple[int, ...], rank: int, gpus_per_node: int, nbytes: int
) -> Pattern:
    """The traffic of `rank` in a transfer among `ranks`, whose shard has `nbytes`."""
    tree = collectives.tree_of(tuple([each // gpus_per_node for each in ranks]))
    member = ranks.index(rank) if rank in ranks else 0
    if kind == "all_reduce":
        return _scheduled(tree, collectives.all_reduce(tree, member, nbytes))
    if kind in ("all_gather", "reduce_scatter"):
        # One sends the other's messages backwards.
        return _scheduled(tree, collectives.reduce_scatter(tree, member))
    if kind in ("broadcast", "reduce"):
        # An event does not name its root, so each rank is priced as that, the busiest one.
        return _scheduled(tree, collectives.reduce_scatter(tree, member, member))
    # The other kinds send directly to each peer.
    near = tree.nodes.count(tree.nodes[member])
    spans_nodes = near < tree.size
    if kind in ("all_to_all", "scatter", "gather"):
        return Pattern((near - 1) / tree.size, 1 - near / tree.size, not spans_nodes, spans_nodes)
    if kind == "route":
        # Its size leaves out the rows that stay.
        inside = (near - 1) / (tree.size - 1)
        return Pattern(inside, 1 - inside, not spans_nodes, spans_nodes)
    return Pattern(not spans_nodes, spans_nodes, not spans_nodes, spans_nodes)


def _scheduled(tree: collectives.Tree, schedule: collectives.Schedule) -> Pattern:
    # Each list has a count for inside the node, and one for between nodes.
    sent, received, phases = [0, 0], [0, 0], [0, 0]
    nodes, own = tree.nodes, tree.nodes[schedule.member]
    for phase in schedule.phases:
        receives = schedule.receives(phase)
        for counts, messages in ((sent, phase.sends), (received, receives)):
            for peer, _ in messages:
                counts[nodes[peer] != own] += 1
        phases[any(nodes[peer] != own for peer, _ in (*phase.sends, *receives))] += 1
    inside, between = (max(pair) / schedule.blocks for pair in zip(sent, received, strict=True))
    return Pattern(inside, between, *phases)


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
