"""Explains why a tensor has to move, and enforces `no_implicit_transfers`."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import NamedTuple

from distrt._core.autograd.tape import Leaf, Node
from distrt._core.distributed import zero
from distrt._core.state import state
from distrt._core.trace.origins import Origin, current_origin
from distrt._layout import sbp as sbps
from distrt._layout.layout import Layout
from distrt._layout.redistribution import moving_axes
from distrt._layout.sbp import B, P, Sbp
from distrt._layout.spec import Spec

SUMMED = "each rank has a partial sum of a gradient, and they are added up"
_IN_RING = "the sequence is split, so its blocks pass from rank to rank"
_ROUTED = "each row travels to or from the rank that holds its group or its index"
#: The ops that are explicit moves. A node has only its op's name if its forward was not tracked.
_EXPLICIT_OPS = frozenset({"to_global", "to_local", "distribute", "Pipeline", "set_stage"})


class ImplicitTransferError(RuntimeError):
    """An op inside `no_implicit_transfers()` would have moved data between ranks.

    All ranks raise it, before that data moves. The message gives the user's line, the reason, and
    the `to_global` call that would ask for the move.

    Example:
        >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.partial_sum)
        >>> try:
        ...     with flow.debug.no_implicit_transfers():
        ...         x.relu()
        ... except flow.debug.ImplicitTransferError as error:
        ...     "a partial sum must be added up before relu" in str(error)
        True
    """


class OperandMove(NamedTuple):
    """What an op's plan knows about the move of an operand."""

    #: The operand's position, if the op has several tensors.
    position: int | None
    #: Whether the op could take the operand as it is, if the others had other layouts.
    clashes: bool
    #: The mesh axis along which ZeRO-3 gathers the operand, if it does.
    gather_axis: int | None


def _moving_axes(source: Layout, target: Layout) -> tuple[int, ...]:
    """The mesh axes along which data moves.

    An axis of one rank counts too, so that a program is judged alike on any number of ranks.
    """
    return moving_axes(source.sbp, target.sbp, [2] * len(source.sbp))


def check_move(op: str, spec: Spec, target: Layout, operand: OperandMove | None) -> Origin | None:
    """Return a move's origin, with its reason, or None if no number of ranks would move data.

    Raises `ImplicitTransferError` for an implicit move where those are forbidden. Only global
    metadata decides, so all ranks raise together.
    """
    source = spec.layout
    if source.placement is None or target.placement is None:
        return None
    stays = source.placement._same_mesh(target.placement)
    if stays and not _moving_axes(source, target):
        return None
    origin = current_origin()
    origin = origin._replace(op=origin.op or op)
    if not stays:
        reason = origin.reason if origin.explicit else "the tensor goes to another placement"
        return origin._replace(reason=reason, explicit=True)
    gather_axis = spec.gather_axis if operand is None else operand.gather_axis
    if gather_axis is not None:
        source = source.whole_along(gather_axis)
    axes = _moving_axes(source, target)
    changes = list(dict.fromkeys((source.sbp[axis], target.sbp[axis]) for axis in axes))
    if origin.is_for_leaf and changes == [(P, B)]:
        return origin._replace(reason=SUMMED, explicit=True)
    if not changes and (origin.in_backward or not origin.explicit):
        reason = "ZeRO keeps it in shards, and gathers it for each use"
        return origin._replace(reason=reason, explicit=True)
    if origin.explicit:
        return origin

    if origin.op != op:
        # The tensor is an intermediate result, not an operand of the function that the user called.
        operand = None
    clauses = [_clause(origin, operand, old, new) for old, new in changes]
    if op == "slice" and operand is None and changes == [(P, B)]:
        clauses = ["a slice of a split dimension takes elements that other ranks hold"]
    origin = origin._replace(reason="; ".join(clauses))
    if state.forbids_implicit:
        raise ImplicitTransferError(_error_message(origin, spec, target, operand))
    state.executor.will_transfer_implicitly(lambda: _error_message(origin, spec, target, operand))
    return origin


def _clause(origin: Origin, operand: OperandMove | None, old: Sbp, new: Sbp) -> str:
    """Say in words why one mesh axis has to go from `old` to `new`."""
    if origin.is_for_leaf:
        return f"a gradient takes its tensor's layout, but it is {_in_words(old)}"
    op = f"the backward of {origin.op}" if origin.in_backward else origin.op
    if old is P:
        return f"a partial sum must be added up {'in' if operand is None else 'before'} {op}"
    which = (
        "" if operand is None or operand.position is None else f" of operand {operand.position + 1}"
    )
    if old is new:
        return f"{op} cuts dimension {old._dim}{which} into other pieces"
    if operand is not None and operand.clashes:
        return (
            f"the layouts of {op}'s operands do not fit together, so operand "
            f"{(operand.position or 0) + 1}, which is {_in_words(old)}, must be {_in_words(new)}"
        )
    if new is B or operand is not None:
        return f"{op} needs dimension {old._dim}{which} whole, but it is split"
    return f"{op} needs a tensor {_in_words(new)}, but it is {_in_words(old)}"


def _in_words(entry: Sbp) -> str:
    if entry._dim is None:
        return "whole" if entry is B else "a partial sum"
    return f"split along dimension {entry._dim}"


def _error_message(origin: Origin, spec: Spec, target: Layout, operand: OperandMove | None) -> str:
    sbp = _as_code(target.sbp)
    if origin.in_backward:
        remedy = (
            "The move is in backward. To ask for it, give the gradient's layout in the forward "
            f"pass: .to_global(grad_sbp={sbp}) on the tensor whose gradient this is."
        )
    else:
        which = "the input"
        if operand is not None and operand.position is not None:
            which = f"operand {operand.position + 1}"
        remedy = f"To ask for it, call .to_global(sbp={sbp}) on {which} first."
    # An intermediate result's shape would mean nothing to the user, so only its layout is given.
    moved = f"data from {spec.layout}" if operand is None else spec
    return (
        f"no_implicit_transfers: {origin.op} would move {moved} to {sbps.describe(target.sbp)}, "
        f"because {origin.reason}.\n  at {_place(origin)}\n{remedy}"
    )


def _place(origin: Origin) -> str:
    code = linecache.getline(origin.filename, origin.lineno).strip()
    module = f" ({origin.module})" if origin.module else ""
    return f"{origin.filename}:{origin.lineno}{module}: {code}"


def _as_code(sbp: Sequence[Sbp]) -> str:
    names = {B: "broadcast", P: "partial_sum"}
    entries = [f"flow.sbp.{names.get(entry) or f'split({entry._dim})'}" for entry in sbp]
    return entries[0] if len(entries) == 1 else f"({', '.join(entries)})"


def of_routing(op: str, in_ring: bool = False) -> Origin:
    """The origin of the transfers of an op that routes its rows, or passes them around a ring."""
    origin = current_origin()
    reason = _IN_RING if in_ring else _ROUTED
    return origin._replace(op=origin.op or op, reason=origin.reason if origin.explicit else reason)


def check_routing(op: str, in_ring: bool) -> None:
    """Raise `ImplicitTransferError` for an op that routes its rows, where that is forbidden."""
    origin = of_routing(op, in_ring)
    if origin.explicit:
        return
    message = (
        f"no_implicit_transfers: {origin.op} would move rows, because {origin.reason}.\n"
        f"  at {_place(origin)}\nTo allow it, call it outside the block."
    )
    if state.forbids_implicit:
        raise ImplicitTransferError(message)
    state.executor.will_transfer_implicitly(lambda: message)


def of_node(node: Node, backward: Origin, inherits_move: bool) -> Origin:
    """The origin of the transfers in `node`'s backward, given that of the call to `backward`.

    `inherits_move` says that the node's gradient still has to reverse an explicit forward move.
    """
    made = node.origin or Origin(backward.filename, backward.lineno)
    explicit = made.explicit or inherits_move or node.name() in _EXPLICIT_OPS
    reason = "the gradient of an explicit move goes the way back" if explicit else ""
    op = made.op or node.name()
    return Origin(made.filename, made.lineno, made.module, op, reason, explicit, in_backward=True)


def of_leaf(leaf: Leaf) -> Origin:
    """The origin of the move that gives one gradient its leaf's layout."""
    if zero.shards_gradient(leaf):
        return of_bucket([leaf], splits=True)
    origin = current_origin() if leaf.use is None else leaf.use.forward
    return origin._replace(op="backward", in_backward=True, is_for_leaf=True)


def of_bucket(leaves: Sequence[Leaf], *, splits: bool = False, averages: bool = False) -> Origin:
    """The origin of a bucket: the line that used its leaves, or `backward`'s if several did."""
    uses = [leaf.use for leaf in leaves if leaf.use is not None]
    if not uses:
        line = current_origin()
    elif len({use.forward[:2] for use in uses}) == 1:
        line = uses[0].forward
    else:
        line = uses[0].backward
    module = line.module if len({use.forward.module for use in uses}) == 1 else ""
    op, reason = "backward", SUMMED
    if splits:
        reason = "the gradients are added up, and under ZeRO each rank keeps only its shard"
    elif averages:
        op, reason = "DistributedDataParallel", "the gradients of the ranks' replicas are averaged"
    return Origin(line.filename, line.lineno, module, op, reason, explicit=True, in_backward=True)
