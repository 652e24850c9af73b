"""In-place writes. Every in-place op ends here.

A write stores values in the target's shard, updates its autograd history, carries the values back
to the base if the target is a view, and counts the write so that other aliases see it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from distrt._backends import Array, Backend, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.autograd.hooks import follow_retained_grad
from distrt._core.autograd.tape import Gradients, LambdaNode, Leaf, edge_to, version_of
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op
from distrt._core.dispatch.plan import common_layout
from distrt._core.dispatch.preparation import preparation
from distrt._core.dispatch.reuse import forget
from distrt._core.state import override, state
from distrt._core.tasks import Effect, Task, refuse_while_recording
from distrt._core.tensor import Tensor, bare_alias, meta, storage_of, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.storage import View, ViewStep
from distrt._core.tensor.views import ancestry, refresh
from distrt._layout import strides

Arguments = ParamSpec("Arguments")
#: A view and each view above it, with their links to their parents. See `views.ancestry`.
Chain = Sequence[tuple[Tensor, View]]


def write(op: str, target: Tensor, value: Tensor, *, replaces: bool = True) -> Tensor:
    """`target[...] = value`, for a value of the same shape in any dtype and sbp.

    The target keeps its spec and its memory, and is returned. `replaces` is false when `value` was
    computed from the target, so that the gradient reaches the old values through it.
    """
    if value._spec.shape != target._spec.shape:
        raise RuntimeError(
            f"{op}: a result of shape {value._spec.shape} cannot be written into a tensor of "
            f"shape {target._spec.shape}."
        )
    if target._spec.layout is not value._spec.layout and (target.is_global or value.is_global):
        common_layout(op, [target._spec, value._spec])
    chain = _writable(op, target)
    refresh(value)
    tracked = (
        state.grad_enabled
        and (target._node is not None or value._node is not None)
        and target.dtype.is_floating_point
    )
    history = _shared_history(op, target, chain) if tracked else ()
    _store(op, target, value)
    if tracked:
        _rewrite_history(op, target, value, history, replaces)
        _separate_histories(op, chain[len(history) :])
    _publish(op, target, chain, value._lineage)
    return target


def overwrite(op: str, target: Tensor, fill: Callable[[Array], object]) -> None:
    """Let `fill` write into this rank's shard, if it has one. Autograd does not record it."""
    refuse_while_recording(op, "writes a shard directly", "Call it outside build.")
    chain = _writable(op, target)
    if target.is_meta:
        meta.allocate(target)
    if target._data is not None:
        fill(target._data)
    _publish(op, target, chain, target._lineage)


def overwrite_each(
    op: str, backend: Backend, targets: Sequence[Tensor], arrays: Sequence[Array]
) -> None:
    """`overwrite` local tensors with arrays of their device, in few launches."""
    shards: list[Array] = []
    sources = []
    for target, array in zip(targets, arrays, strict=True):
        if target._view is None:
            overwrite(op, target, shards.append)
            sources.append(array)
        else:
            # A view's new values are carried to its base at once.
            overwrite(op, target, functools.partial(_copy_into, backend, array))
    backend.copy_each(shards, sources)


def _copy_into(backend: Backend, array: Array, shard: Array) -> None:
    backend.copy_each([shard], [array])


def update(op_type: type[Op], targets: Sequence[Tensor], *operands: Any, **attributes: Any) -> None:
    """Run an op on `targets` and `operands`, and store its outputs in `targets`, unrecorded.

    The op's kernel may write into the targets' shards and return them, which saves the copies.
    """
    chains = [_writable(op_type.name, target) for target in targets]
    for target in targets:
        if target._spec.layout.is_partial:
            # Otherwise the kernel would write into the kept sum, which a cast may share.
            forget(target)
    with override(grad_enabled=False, autocast=()):
        results = apply(op_type, *map(as_stored, targets), *operands, **attributes)
    if isinstance(results, Tensor):
        results = (results,)
    for target, chain, result in zip(targets, chains, results, strict=True):
        _store(op_type.name, target, result)
        _publish(op_type.name, target, chain, result._lineage)


def inplace(
    function: Callable[Concatenate[Tensor, Arguments], Tensor],
) -> Callable[Concatenate[Tensor, Arguments], Tensor]:
    """The in-place form of a function whose first argument is the tensor to write."""
    name = f"{function.__name__}_"

    @functools.wraps(function)
    def run(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        old, is_exclusive = target, False
        if state.grad_enabled and any(map(_requires_grad, (target, *args, *kwargs.values()))):
            _shared_history(name, target, ancestry(refresh(target)))
            is_exclusive = _is_exclusive(target)
            # Backward may need the values that are about to be overwritten.
            source = target if is_exclusive else convert(name, target, copy=True)
            old = wrap(source._data, source._spec, target._lineage)
            old._node, old._output = target._node, target._output
            args = tuple(old if arg is target else arg for arg in args)
            kwargs = {key: old if arg is target else arg for key, arg in kwargs.items()}
        elif isinstance(target, Tensor) and target._spec.gather_axis is not None:
            old = as_stored(target)
        elif isinstance(target, Tensor) and target._spec.layout.is_partial:
            # The target stays a partial sum, so `total += part` must read its addends.
            forget(target)
        with override(autocast=()):
            result = function(old, *args, **kwargs)
        if result.dtype._kind > target.dtype._kind:
            raise RuntimeError(
                f"{name}: the result is {result.dtype}, which can't be cast to the target's "
                f"{target.dtype}. Use {function.__name__} instead."
            )
        if is_exclusive:
            return _replace(name, target, result, [old, *args, *kwargs.values()])
        return write(name, target, result, replaces=False)

    run.__name__ = run.__qualname__ = name
    run.__doc__ = f"The in-place form of `{function.__name__}`."
    return run


def as_stored(tensor: Tensor) -> Tensor:
    """An alias that ops take without ZeRO-3's gather, for an unrecorded op that writes back."""
    if tensor._spec.gather_axis is None:
        return tensor
    state.executor.will_read([tensor])
    result = bare_alias(refresh(tensor))
    result._spec = tensor._spec.stored
    return result


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_exclusive(tensor: Tensor) -> bool:
    """Whether `tensor` was made by a recorded op, and only the tape can see its memory.

    An in-place op can then give it the memory of the new values, which saves copying both the new
    and the old ones. Ranks may differ in this, so nothing else may depend on it.
    """
    storage = tensor._storage
    is_seen = storage is not None and (storage.memory.is_shared or storage.memory.is_foreign)
    return tensor._node is not None and not is_seen


def _replace(op: str, target: Tensor, value: Tensor, operands: Sequence[object]) -> Tensor:
    """Give the exclusive `target` the memory of `value` if that is safe, or else write a copy."""
    spec, given = target._spec, value._spec
    fits = (given.shape, given.dtype, given.layout) == (spec.shape, spec.dtype, spec.layout)
    if not (fits and _is_exclusive(value)) or any(value is operand for operand in operands):
        # The old values may have been saved, so the new ones go into other memory.
        target._data = convert(op, target, copy=True)._data
        return write(op, target, value, replaces=False)
    storage_of(target).version += 1
    target._replacements = version_of(target)
    target._data, target._storage, target._lineage = value._data, value._storage, value._lineage
    _rewrite_history(op, target, value, (), replaces=False)
    return target


def _writable(op: str, target: Tensor) -> Chain:
    """Refresh `target`, and return its links to its base. Raises if it cannot be written."""
    state.executor.will_write((target,))
    chain = () if target._view is None else ancestry(refresh(target))
    if chain and state.forbids_implicit:
        _refuse_moving_views(chain)
    for tensor in (target, *(view.parent for _, view in chain)):
        spec = tensor._spec
        if not spec.is_contiguous and strides.overlaps_itself(spec.shape, spec.strides):
            raise RuntimeError(
                f"{op}: the target was expanded or unfolded to {spec.shape}, so several of its "
                "elements share one memory location. Clone it before writing to it."
            )
    return chain


def _refuse_moving_views(chain: Chain) -> None:
    """Raise, before anything is written, if a write through `chain` needs a forbidden transfer.

    A view that needed a transfer needs one for its write-back too, so taking it again is the test.
    """
    for _, view in chain:
        if view.step.moves and view.parent._spec.gather_axis is None:
            with override(grad_enabled=False, autocast=()):
                view.step.take(view.parent)


def _shared_history(op: str, target: Tensor, chain: Chain) -> Chain:
    """The links through which a recorded write changes history. Raises if autograd cannot."""
    shared = []
    for tensor, view in chain:
        if not view.is_differentiable or view.step.put_back is None:
            break
        shared.append((tensor, view))
    if isinstance((shared[-1][1].parent if shared else target)._node, Leaf):
        raise RuntimeError(
            f"{op}: {'a view of ' if shared else ''}a leaf tensor that requires grad is being used "
            "in an in-place operation. Write inside flow.no_grad()."
        )
    return shared


def _store(op: str, target: Tensor, value: Tensor) -> None:
    spec, shard = target._spec, value._data
    if value._spec.dtype is not spec.dtype or value._spec.layout is not spec.layout:
        shard = preparation(op, value._spec, spec.dtype, spec.layout).shard(value)
    try:
        is_stored = shard is target._data
    except meta.NoValuesError:
        meta.allocate(target)
        is_stored = target._data is None
    if not is_stored:
        _copy_shard(target, shard)


def _copy_shard(target: Tensor, shard: Array) -> None:
    assign = _assignment(backend_for(target._spec.layout.device))
    state.executor.perform(assign, (target._data, shard))


@plan_cache(64)
def _assignment(backend: Backend) -> Task:
    def assign(destination: Array, source: Array) -> None:
        backend.assign(destination, source.reshape(destination.shape))

    return Task("assign", backend.bind(assign), Effect.WRITE)


def _publish(op: str, target: Tensor, chain: Chain, lineage: int) -> None:
    """Carry the target's new values up to its base, and tell every alias that they changed."""
    target._lineage = lineage if target._spec.layout.placement is not None else 0
    for tensor, view in chain:
        parent, put_back = view.parent, view.step.put_back
        if view.step.moves:
            assert put_back is not None
            with override(grad_enabled=False, autocast=()):
                _store(op, parent, put_back(as_stored(parent), as_stored(tensor)))
        elif not view.aliases_parent:
            _copy_shard(parent, tensor._data)
        # One rank alone may write through a local tensor, so that must not change a lineage.
        if put_back is None:
            lineage = 0
        if lineage and parent.is_global:
            parent._lineage = hash((parent._lineage, lineage))
    storage = storage_of(target)
    storage.version += 1
    storage.memory.writes += 1
    if storage.memory.copies and target.is_global:
        forget(target)
    state.executor.has_written((target,))


def _rewrite_history(op: str, target: Tensor, value: Tensor, chain: Chain, replaces: bool) -> None:
    """Give the base a node that splits its gradient between `value` and its own old values."""
    base = chain[-1][1].parent if chain else target
    steps = [view.step for _, view in reversed(chain)]
    keeps_old = base._node is not None and bool(steps or replaces or value._node is None)
    edges = (edge_to(value), edge_to(base) if keeps_old else None)
    previous = edge_to(base)
    base._node = LambdaNode(
        op, edges, base._spec, functools.partial(_write_backward, steps, keeps_old)
    )
    base._output = 0
    follow_retained_grad(base, previous)


def _separate_histories(op: str, chain: Chain) -> None:
    """Handle a write to a local tensor that shares memory with a global one, or the reverse.

    The write does not enter the other tensor's history. Earlier uses of that tensor keep their
    gradients. A later use would get a wrong one, so its backward raises.
    """
    if not chain or not chain[0][1].is_differentiable:
        return
    base = chain[0][1].parent
    chain[0][1].is_differentiable = False
    for _, view in itertools.takewhile(lambda link: link[1].is_differentiable, chain[1:]):
        base = view.parent

    def refuse(grad: Tensor) -> Gradients:
        raise RuntimeError(
            f"backward: a tensor ({grad._spec}) was used after {op} had written its memory through "
            "the result of to_global or to_local. Convert with copy=True."
        )

    if base.grad_fn is not None:
        base._node, base._output = LambdaNode(op, (edge_to(base),), base._spec, refuse), 0


def _write_backward(steps: Sequence[ViewStep], keeps_old: bool, grad: Tensor) -> Gradients:
    """Split a base's gradient into that of the written values and that of its old ones."""
    stages = [grad]
    for step in steps:
        stages.append(step.take(stages[-1]))
    written = stages.pop()
    if not keeps_old:
        return written, None
    rest = written.new_zeros(written.shape)
    for step, parent in zip(reversed(steps), reversed(stages), strict=True):
        assert step.put_back is not None
        rest = step.put_back(parent, rest)
    return written, rest
