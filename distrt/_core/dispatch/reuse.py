"""Keeps the result of an implicit transfer, so that later ops need not move the same tensor.

When an op adds up a partial sum, the tensor's `Memory` keeps the sum until the tensor is written or
freed. Later ops read the sum in place of the addends, also through views and widening casts. The
tensor itself keeps its sbp and its addends. A placement also keeps the last operand that a product
gathered, since several products often read the same one in a row.

Whether a copy exists follows from the program alone, so all ranks know it. Whether it is up to date
does not, because one rank alone may write to its shard through `to_local` or a NumPy array. So the
ranks exchange one flag before they use a copy, and move the data again if any of them has written.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import Array
from distrt._core.dispatch.preparation import Preparation, preparation
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.tensor.storage import View
from distrt._core.tensor.views import ancestry, refresh
from distrt._core.trace.reasons import OperandMove
from distrt._layout.placement import Placement
from distrt._layout.sbp import P
from distrt._layout.spec import Spec

#: The most copies that one `Memory` keeps, for different slices of it or in different layouts.
_MAX_COPIES = 4
_REUSE = transport.CollectiveDescriptor("reusing a tensor that an earlier op has moved")


@dataclass(eq=False)
class Copy:
    """A tensor's values in another layout. A partial sum and its widening casts share one."""

    #: None while there are no values.
    spec: Spec | None = None
    shard: Array = None
    #: Whether this rank knows that the original has changed.
    is_stale: bool = False


class Entry(NamedTuple):
    """A tensor's copy, and the state that the tensor was in when it got it."""

    copy: Copy
    shard: weakref.ref[Array] | None
    writes: int
    scope: object


_last_gathered: dict[Placement | None, weakref.ref[Copy]] = {}


def summed(op: str, operand: OperandMove | None, tensor: Tensor) -> Tensor:
    """`tensor` with its partial sums added up. The result is only to be read."""
    if (known := known_sum(op, tensor)) is not None:
        return known
    # Adding up the parent serves its other views too, and costs no more unless it is larger.
    source, links = tensor, []
    for view in () if state.forbids_implicit else _links(tensor):
        if view.parent._spec.numel > source._spec.numel:
            break
        source = view.parent
        links.append(view)
    copy = _copy_of(source) or _attach(source, Copy())
    _add_up(op, operand, source, copy)
    return _in_place_of(tensor, _viewed(op, copy, source, links))


def known_sum(op: str, tensor: Tensor) -> Tensor | None:
    """`summed(tensor)` if an earlier op has added it up, and otherwise None."""
    found = _find_sum(refresh(tensor))
    if found is None:
        return None
    copy, source, links = found
    if _is_stale_anywhere(tensor, copy):
        copy = _attach(source, Copy())
        _add_up(op, None, source, copy)
    return _in_place_of(tensor, _viewed(op, copy, source, links))


def share_sum(op: str, tensor: Tensor, cast: Tensor) -> None:
    """Let one reduction serve both the partial sum `tensor` and its widening `cast`."""
    found = _find_sum(tensor)
    _attach(cast, _viewed(op, *found) if found else _copy_of(tensor) or _attach(tensor, Copy()))


def moved_once(step: Preparation, tensor: Tensor) -> Tensor:
    """`step(tensor)`, from the copy that an earlier call has left, if there is one."""
    copy = _copy_of(tensor, step.spec)
    if copy is None or copy.spec is None or _is_stale_anywhere(tensor, copy):
        copy = Copy()
        if not tensor._spec.layout.is_partial:
            # A gathered copy is larger than the shard, so a placement keeps only one.
            placement = step.spec.layout.placement
            if placement in _last_gathered and (last := _last_gathered[placement]()):
                last.spec = last.shard = None
            _last_gathered[placement] = weakref.ref(copy)
        copy.spec, copy.shard = step.spec, step.shard(tensor)
        _attach(tensor, copy, step.spec)
    return step.result(tensor, copy.shard)


def forget(tensor: Tensor) -> None:
    """Drop the copies of a global tensor and its aliases. All ranks call this."""
    if tensor._storage is not None:
        tensor._storage.memory.copies = None


def _scope() -> object:
    """What a copy is tied to. A recording or a recomputation must not rely on work outside it."""
    return state.executor, state.recomputed_run, state.forbids_implicit


def _identify(tensor: Tensor, target: Spec | None) -> tuple[Hashable, Array]:
    """The key of a copy of `tensor`, which equal views share, and the shard of the views' base."""
    base, offset = tensor, 0
    for view in _links(tensor):
        assert view.step.offset_in is not None
        base, offset = view.parent, offset + view.step.offset_in(view.parent._spec)
    return (tensor._spec, offset, tensor._lineage, target), base._data


def _attach(tensor: Tensor, copy: Copy, target: Spec | None = None) -> Copy:
    """Give `tensor` a copy that has the spec `target`, or by default is its sum."""
    memory = storage_of(tensor).memory
    key, shard = _identify(tensor, target)
    copies = memory.copies = memory.copies or {}
    reference = None if shard is None else weakref.ref(shard)
    copies[key] = Entry(copy, reference, memory.writes, _scope())
    if len(copies) > _MAX_COPIES:
        del copies[next(iter(copies))]
    return copy


def _copy_of(tensor: Tensor, target: Spec | None = None) -> Copy | None:
    """The copy that `_attach` gave `tensor`, marked stale if this rank's shard may have changed."""
    memory = storage_of(tensor).memory
    key, shard = _identify(tensor, target)
    entry = (memory.copies or {}).get(key)
    if entry is None or entry.scope != _scope():
        return None
    is_same_shard = shard is (entry.shard and entry.shard())
    if memory.is_foreign or memory.writes != entry.writes or not is_same_shard:
        entry.copy.is_stale = True
    return entry.copy


def _is_stale_anywhere(tensor: Tensor, copy: Copy) -> bool:
    layout = tensor._spec.layout
    assert layout.placement is not None
    if not layout.includes_this_rank:
        return copy.is_stale
    group = transport.group(tuple(sorted(layout.placement._ranks)))
    return transport.current.agree(group, _REUSE, tensor._lineage, copy.is_stale)


def _links(tensor: Tensor) -> Iterator[View]:
    """The links from `tensor` towards its base, as far as they only select from each shard."""
    partial = [entry is P for entry in tensor._spec.layout.sbp]
    for _, view in ancestry(tensor):
        # A detached tensor has a link on some ranks only, which is never differentiable.
        selects = view.is_differentiable and not view.step.moves and view.step.offset_in is not None
        if not selects or [entry is P for entry in view.parent._spec.layout.sbp] != partial:
            return
        yield view


def _add_up(op: str, operand: OperandMove | None, tensor: Tensor, copy: Copy) -> None:
    spec = tensor._spec
    step = preparation(op, spec, spec.dtype, spec.layout.reduced(), operand)
    # The sum of one addend must not be the addend's own memory, since casts share the sum.
    copy.spec, copy.shard = step.spec, step.shard(tensor, copy=True)


def _find_sum(tensor: Tensor) -> tuple[Copy, Tensor, list[View]] | None:
    """The sum of `tensor` or of a tensor that it is a view of, that tensor, and the links to it."""
    if tensor._storage is None or tensor._storage.memory.copies is None:
        return None
    links = list(_links(tensor))
    for count, source in enumerate([tensor, *(view.parent for view in links)]):
        if (copy := _copy_of(source)) is not None and copy.spec is not None:
            return copy, source, links[:count]
    return None


def _viewed(op: str, copy: Copy, source: Tensor, links: list[View]) -> Copy:
    """The part of the sum of `source` that the view at the other end of `links` selects."""
    assert copy.spec is not None
    spec, shard = source._spec.with_layout(copy.spec.layout), copy.shard
    if spec.dtype is not copy.spec.dtype:
        shard = preparation(op, copy.spec, spec.dtype, spec.layout).shard(wrap(shard, copy.spec))
    result = wrap(shard, spec)
    with override(autocast=()):
        for view in reversed(links):
            result = view.step.take(result)
    return Copy(result._spec, result._data, copy.is_stale)


def _in_place_of(tensor: Tensor, copy: Copy) -> Tensor:
    spec = tensor._spec
    return preparation("reuse", spec, spec.dtype, spec.layout.reduced()).result(tensor, copy.shard)
