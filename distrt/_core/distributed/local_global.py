"""Conversions between local and global tensors, and between global layouts."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from distrt import _transport as transport
from distrt._backends import Kernel, backend_for
from distrt._core.autograd.tape import Gradients, LambdaNode, edge_to
from distrt._core.distributed.counters import counters
from distrt._core.distributed.redistribute import Exchange
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.host import from_whole
from distrt._core.tensor.storage import ViewStep
from distrt._core.tensor.views import link, refresh
from distrt._core.trace import events, origins
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes, strides
from distrt._layout.boxes import Box
from distrt._layout.layout import Layout, local_layout, parse_layout
from distrt._layout.local_shards import LocalShards, join_local_shards
from distrt._layout.placement import Placement
from distrt._layout.redistribution import ExchangePlan
from distrt._layout.sbp import B, P, Sbp
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world

SbpLike = Sbp | Sequence[Sbp]

_explicit = explicit_transfers("the program changes the layout")
_refresh_view = _explicit(refresh)


def to_global(
    input: Tensor,
    placement: Placement | None = None,
    sbp: SbpLike | None = None,
    grad_sbp: SbpLike | None = None,
    copy: bool = False,
    *,
    check_meta: bool = True,
) -> Tensor:
    """Make a tensor global, or give a global tensor another layout. All ranks call it.

    This is `local_to_global` for a local tensor and `global_to_global` for a global one. To shard a
    tensor that each rank holds whole, use `distribute`.

    Args:
        input: A global tensor, or this rank's piece, addend or copy of one.
        placement: The ranks that will hold the result. A global tensor's own by default.
        sbp: How they hold it, with one entry per mesh axis. A global tensor's own by default.
        grad_sbp: The sbp in which the gradient comes back. Only for a global `input`.
        copy: Whether the result must have memory of its own.
        check_meta: See `local_to_global`. It has no effect on a global `input`.

    Returns:
        A global tensor in the given layout.

    Raises:
        ValueError: `grad_sbp` is given for a local tensor. The functions named above raise more.

    Example:
        >>> everywhere = flow.placement.all("cpu")
        >>> x = flow.ones(4).to_global(placement=everywhere, sbp=flow.sbp.split(0))
        >>> x.to_global(sbp=flow.sbp.broadcast).sbp
        (distrt.sbp.broadcast,)
    """
    if input._spec.layout.placement is not None:
        return global_to_global(input, placement, sbp, grad_sbp=grad_sbp, copy=copy)
    if grad_sbp is not None:
        raise ValueError("to_global: grad_sbp applies only to a tensor that is already global.")
    return local_to_global(input, placement, sbp, check_meta=check_meta, copy=copy)


@_explicit
def global_to_global(
    input: Tensor,
    placement: Placement | None = None,
    sbp: SbpLike | None = None,
    grad_sbp: SbpLike | None = None,
    copy: bool = False,
    *,
    check_meta: bool = True,
) -> Tensor:
    """Give a global tensor another placement or sbp, and keep its values. All ranks call it.

    Args:
        input: A global tensor.
        placement: The ranks that will hold the result. The tensor's own by default.
        sbp: How they hold it, with one entry per mesh axis. The tensor's own by default.
        grad_sbp: The sbp in which the gradient comes back, on the tensor's own placement.
        copy: Whether to copy the tensor even if its layout does not change.
        check_meta: Has no effect, since ranks always compare what they are about to move.

    Returns:
        A tensor in new memory, or `input` itself if the layout is unchanged and neither `copy` nor
        `grad_sbp` is given.

    Raises:
        RuntimeError: `input` is local.
        TypeError: `placement` is not a placement, or `sbp` is not made of sbps.
        ValueError: `sbp` does not suit the placement's mesh or the tensor's dimensions.

    Example:
        >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
        >>> x.global_to_global(sbp=flow.sbp.partial_sum).tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    spec = input._spec
    source = spec.layout
    if source.placement is None:
        raise RuntimeError("global_to_global: the tensor is local. Use local_to_global.")
    layout = parse_layout(
        "to_global",
        source.placement if placement is None else placement,
        source.sbp if sbp is None else sbp,
        spec.shape,
    )
    if grad_sbp is None:
        return convert("to_global", input, layout=layout, copy=copy)
    grad_layout = parse_layout("to_global", source.placement, grad_sbp, spec.shape)

    def gradient(grad: Tensor) -> Gradients:
        return (convert("backward", grad, layout=grad_layout),)

    return convert("to_global", input, layout=layout, copy=True, gradient=gradient)


def to_local(input: Tensor, copy: bool = False) -> Tensor:
    """This rank's shard of a global tensor, as a local tensor.

    The result is differentiable. For a broadcast tensor, the gradients of the ranks' copies are
    summed.

    Args:
        input: A global tensor. A local one is returned as it is, or copied.
        copy: Whether to copy the shard. Otherwise the result shares its memory.

    Returns:
        This rank's piece under `split`, its addend under `partial_sum`, and the whole tensor under
        `broadcast`. On a rank outside the placement, an empty tensor whose dimensions are all 0.

    Example:
        >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.to_local().is_local
        True
    """
    if input.is_global:
        input = _local_view(input)
    return convert("to_local", input, copy=copy)


def _local_view(tensor: Tensor) -> Tensor:
    state.executor.will_read([tensor])
    if tensor._view is not None:
        # This is the only step of `to_local` that may communicate.
        _refresh_view(tensor)
    spec = tensor._spec
    if state.made_local is not None:
        state.made_local.add(spec)
    backend = backend_for(spec.layout.device)
    shard = tensor._data
    if shard is None:
        shard = backend.empty((0,) * max(spec.ndim, 1), spec.dtype)
    # A shard's strides are the global tensor's in everything but length.
    steps = None if spec.is_contiguous or shard.size == 0 else spec.strides
    result = wrap(shard, make_spec(shard.shape, spec.dtype, local_layout(backend.device), steps))
    link(result, tensor, _TO_LOCAL)
    if tensor._node is not None and state.grad_enabled:
        dual = [P if entry is B else B if entry is P else entry for entry in spec.layout.sbp]
        grad_spec = make_spec(spec.shape, spec.dtype, spec.layout.with_sbp(dual))

        def gradient(grad: Tensor) -> Gradients:
            return (_global_view(grad_spec, 0, None, grad),)

        result._node = LambdaNode("to_local", (edge_to(tensor),), result._spec, gradient)
    return result


_TO_LOCAL = ViewStep(_local_view, None)


@_explicit
def local_to_global(
    input: Tensor,
    placement: Placement | None = None,
    sbp: SbpLike | None = None,
    *,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
    """Join the ranks' local tensors into one global tensor. All ranks call it.

    Args:
        input: This rank's part. Under `split` it is a piece, of any length. Under `partial_sum` it
            is an addend. Under `broadcast` it is a copy, and the first rank's values are used.
        placement: The ranks whose tensors are joined, and that will hold the result.
        sbp: How the parts make up the whole, with one entry per mesh axis.
        check_meta: Whether the ranks compare shapes and dtypes. With False they skip that if
            nothing is split and the placement has all ranks.
        copy: Whether the result must have memory of its own. Otherwise addends, and pieces that
            already have the lengths of a balanced split, are shared with `input`.

    Returns:
        A global tensor. It requires grad if any rank's part does.

    Raises:
        RuntimeError: `input` is already global, or the ranks' shapes or dtypes do not fit together.
        TypeError: `placement` is not a placement, or `sbp` is not made of sbps.
        ValueError: `sbp` does not suit the placement's mesh or the tensor's dimensions.

    Example:
        >>> x = flow.ones(4).local_to_global(flow.placement.all("cpu"), flow.sbp.partial_sum)
        >>> x.shape
        distrt.Size([4])
    """
    if input.is_global:
        raise RuntimeError("local_to_global: the tensor is already global. Use global_to_global.")
    # Whether the dimensions exist is checked once all ranks know the same shapes.
    layout = parse_layout("to_global", placement, sbp, None)
    backend = backend_for(layout.device)
    pieces, spec, requires_grad = _gather_metadata(refresh(input), layout, check_meta)
    lineage = hash((counters.next_conversion(),))

    local = input
    if spec.box is not None:
        local = convert("to_global", input, layout=local_layout(backend.device))
    if B not in layout.sbp and pieces.are_balanced:
        copy = copy or strides.overlaps_itself(local._spec.shape, local._spec.strides)
        result = _global_view(spec, lineage, pieces, convert("to_global", local, copy=copy))
    else:
        shard = None
        if spec.box is not None:
            held = pieces.boxes[world.rank]
            exchange_plan = pieces.exchange_in(world.rank)
            exchange = _exchange("to_global", spec, pieces, exchange_plan, held, spec.box)
            shard = perform(exchange, local._data, lineage)
        result = wrap(shard, spec, lineage)
        _set_grad_fn(result, local, pieces)
    if requires_grad and result._node is None:
        # Some rank's piece requires grad, so every rank has to take part in backward.
        _set_grad_fn(result, local, pieces, force=True)
    return result


def _gather_metadata(
    tensor: Tensor, layout: Layout, check_meta: bool
) -> tuple[LocalShards, Spec, bool]:
    """How the ranks' tensors fit together, the global spec, and whether any requires grad."""
    assert layout.placement is not None
    mine = (tensor._spec.shape, tensor.dtype._name, tensor.requires_grad and state.grad_enabled)
    if (
        check_meta
        or not layout.placement._covers_world()
        or any(s._dim is not None for s in layout.sbp)
    ):
        state.executor.will_exchange_shapes()
        reports = transport.current.gather_objects(
            transport.world_group(), _metadata_descriptor(layout), mine
        )
    else:
        reports = [mine] * world.size
    return _join_metadata(layout, tuple([reports[rank] for rank in layout.placement._ranks]))


@functools.lru_cache(maxsize=256)
def _metadata_descriptor(layout: Layout) -> transport.CollectiveDescriptor:
    return transport.CollectiveDescriptor(f"to_global: joining local tensors as {layout}")


@functools.lru_cache(maxsize=256)
def _join_metadata(
    layout: Layout, reports: Sequence[tuple[tuple[int, ...], str, bool]]
) -> tuple[LocalShards, Spec, bool]:
    assert layout.placement is not None
    ranks = layout.placement._ranks
    shapes, names, requires_grad = zip(*reports, strict=True)
    parse_layout("to_global", layout.placement, layout.sbp, shapes[0])
    for rank, name in zip(ranks, names, strict=True):
        if name != names[0]:
            raise RuntimeError(
                f"to_global: rank {ranks[0]} has dtype {names[0]} and rank {rank} has {name}. "
                "Cast the local tensors to one dtype."
            )
    pieces = join_local_shards(layout, dict(zip(ranks, shapes, strict=True)))
    return pieces, make_spec(pieces.shape, dtypes.from_name(names[0]), layout), any(requires_grad)


def _global_view(spec: Spec, lineage: int, pieces: LocalShards | None, local: Tensor) -> Tensor:
    """The global tensor whose shard on this rank is `local`'s memory."""
    refresh(local)
    result = wrap(None if spec.box is None else local._data, spec, lineage)
    link(result, local, ViewStep(functools.partial(_global_view, spec, lineage, pieces), None))
    _set_grad_fn(result, local, pieces)
    return result


def _set_grad_fn(
    result: Tensor, local: Tensor, pieces: LocalShards | None, force: bool = False
) -> None:
    # On a rank outside the placement, the local tensor does not decide whether the result requires
    # grad. It still gets an edge with `force`, since its history may lead to other global tensors.
    is_outside = pieces is not None and result._spec.box is None
    if force or (local._node is not None and state.grad_enabled and not is_outside):
        gradient = functools.partial(_piece_gradient, result._spec, pieces, local._spec)
        result._node = LambdaNode("to_global", (edge_to(local),), result._spec, gradient)
    if result._view is not None and (force or is_outside):
        result._view.is_differentiable = False


@_explicit
def _piece_gradient(spec: Spec, pieces: LocalShards | None, local: Spec, grad: Tensor) -> Gradients:
    """This rank's piece of a global tensor's gradient. An addend gets the whole gradient."""
    grad = convert("backward", grad, layout=spec.layout.reduced())
    if spec.box is None:
        return (from_whole(np.zeros(local.shape, spec.dtype._numpy), local.layout),)
    if pieces is None or pieces.are_balanced:
        piece = _local_view(grad)
        wins = pieces is None or spec.layout.is_first(B, world.rank)
        return (piece if wins else piece.new_zeros(piece.shape),)
    wanted = pieces.boxes[world.rank]
    exchange = _exchange(
        "backward", spec, pieces, pieces.exchange_back(world.rank), spec.box, wanted
    )
    return (wrap(perform(exchange, refresh(grad)._data, grad._lineage), local.contiguous()),)


def _exchange(
    op: str, spec: Spec, pieces: LocalShards, exchange_plan: ExchangePlan, held: Box, wanted: Box
) -> Task:
    assert spec.layout.placement is not None
    group = transport.group(spec.layout.placement._ranks)
    descriptor = transport.CollectiveDescriptor(f"{op}: exchanging the pieces of {spec}")
    backend = backend_for(spec.layout.device)
    run: Kernel = Exchange(group, descriptor, backend, spec.dtype, exchange_plan, held, wanted).run
    if origins.tracking.count and (payload := _payload(op, spec, pieces, group)) is not None:
        origin = origins.current_origin()
        origin = origin._replace(op=origin.op or "to_global")
        run = events.reported(run, backend, lambda: payload, origin)
    return Task(f"exchange pieces of {spec.layout}", run, Effect.ALWAYS)


def _payload(
    op: str, spec: Spec, pieces: LocalShards, group: transport.Group
) -> events.Payload | None:
    """None if every rank has its shard already."""
    layout = spec.layout
    axes = zip(layout.sbp, layout.mesh_shape, strict=True)
    if pieces.are_balanced and not any(entry is B and size > 1 for entry, size in axes):
        return None
    kind = "broadcast" if pieces.are_balanced else "exchange"
    payload = events.payload_of(kind, [spec], layout, layout, group.ranks)
    return payload._replace(target=None) if op == "backward" else payload._replace(source=None)
