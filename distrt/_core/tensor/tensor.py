"""The `Tensor` class, which serves for both local and global tensors.

A tensor is this rank's shard (`_data`) and a spec (`_spec`), which has the global shape, dtype and
layout. Its operators and methods are defined in `_ops`, and run through `_core.dispatch`, whose
docstring follows `x @ w` step by step.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, TypeVar

from distrt._backends import Array, backend_for
from distrt._core.autograd.tape import Leaf, Node, leaf_of, version_of
from distrt._core.distributed import zero
from distrt._core.state import state
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor.meta import NoValuesError, make_meta, missing_shard, share_shard
from distrt._core.tensor.storage import Memory, Storage, View
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp
from distrt._layout.spec import Size, Spec

if TYPE_CHECKING:
    from distrt._core.distributed.zero_prefetch import Source
    from distrt._ops.methods import TensorMethods
else:
    # The ops are built on this module, so they attach their methods when they are imported.
    TensorMethods = object


class Tensor(TensorMethods):
    """An array on one rank (local), or one whose shards lie on the ranks of a placement (global).

    `Tensor(data)` is `flow.tensor(data, dtype=flow.get_default_dtype())`, and `Tensor(2, 3)` is
    `flow.empty(2, 3)`.

    >>> everywhere = flow.placement.all("cpu")
    >>> x = flow.Tensor([[1, 2], [3, 4]], placement=everywhere, sbp=flow.sbp.split(0))
    >>> x.is_global, x.shape, x.sbp
    (True, distrt.Size([2, 2]), (distrt.sbp.split(dim=0),))
    """

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_data",
        "_leaf",
        "_lineage",
        "_node",
        "_output",
        "_replacements",
        "_spec",
        "_storage",
        "_view",
    )

    #: This rank's shard; None outside the placement.
    _data: Array
    #: The global shape, dtype, strides and layout. Specs are interned, so compare them with `is`.
    _spec: Spec
    #: A hash of the ops and numbers that made a global tensor. Ranks compare it before data moves,
    #: which catches ranks that have computed different things.
    _lineage: int
    #: None until the tensor is aliased or written.
    _storage: Storage | None
    #: The version that the tensor had when an in-place op last gave it a new storage.
    _replacements: int
    #: The link to its parent, if it is a view.
    _view: View | None
    #: Where its gradient goes; None if it does not require one.
    _node: Node | None
    #: Which of that node's outputs it is.
    _output: int
    #: The holder of `.grad`, which outlasts changes of `requires_grad`.
    _leaf: Leaf | None
    #: Set on autocast's cast of a ZeRO-3 parameter: its source, and the parameter's writes by then.
    _cast_from: tuple[Source, int] | None = None

    #: Whether it has no values yet, because it was made on PyTorch's meta device.
    is_meta = False

    @property
    def shape(self) -> Size:
        """The global shape."""
        return self._spec.size

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> Device:
        """The device that holds this rank's part."""
        return backend_for(self._spec.layout.device).device

    @property
    def is_cuda(self) -> bool:
        return self._spec.layout.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self._spec.layout.device.type == "cpu"

    @property
    def is_global(self) -> bool:
        return self._spec.layout.placement is not None

    @property
    def is_local(self) -> bool:
        return self._spec.layout.placement is None

    @property
    def placement(self) -> Placement:
        placement = self._spec.layout.placement
        if placement is None:
            raise RuntimeError("A local tensor has no placement. Check .is_global first.")
        return placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """One entry per mesh axis of the placement."""
        if self.is_local:
            raise RuntimeError("A local tensor has no sbp. Check .is_global first.")
        return self._spec.layout.sbp

    @property
    def requires_grad(self) -> bool:
        source = self
        # A write may have given the base a history that this view has yet to pick up.
        while (view := source._view) and view.is_stale and view.is_differentiable:
            source = view.parent
        return source._node is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"requires_grad must be True or False, not {value!r}.")
        if value == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError(
                "requires_grad can be changed only on a leaf, and this tensor was computed from "
                "one that requires grad. Use .detach()."
            )
        if not self.dtype.is_floating_point:
            raise RuntimeError(f"Only floating point tensors can require grad, not {self.dtype}.")
        if self._view is not None:
            self._view.is_differentiable = False
        self._node = leaf_of(self) if value else None
        self._output = 0

    @property
    def is_leaf(self) -> bool:
        return isinstance(self._node, Leaf) or not self.requires_grad

    @property
    def grad_fn(self) -> Node | None:
        return None if isinstance(self._node, Leaf) else self._node

    @property
    def grad(self) -> Tensor | None:
        return None if self._leaf is None else self._leaf.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"grad must be a tensor or None, not {type_name(type(value))}")
            if _unsharded(value._spec) != _unsharded(self._spec):
                raise RuntimeError(
                    f"grad: a tensor that is {self._spec} cannot have a gradient that is "
                    f"{value._spec}. They may differ only in sbp."
                )
        state.executor.will_set_grad(leaf_of(self), value)
        leaf_of(self).grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """The same memory with no history. Autograd does not see writes made through it."""
        result = alias(self)
        result._storage = Storage(storage_of(self).memory)
        return result

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"data must be a tensor, not {type_name(type(value))}")
        if self._node is not None and not value.dtype.is_floating_point:
            raise RuntimeError(f"data: a tensor that requires grad cannot become {value.dtype}.")
        undoes_zero = zero.manages(self) and _sbp(value) != _sbp(self)
        keeps_memory = not state.executor.allows_rebinding or undoes_zero
        if keeps_memory and _unsharded(value._spec) == _unsharded(self._spec):
            # A replay cannot give a tensor other memory, and ZeRO has chosen the sbp.
            self.data.copy_(value.detach())
        elif not _is_same_view(value, self):
            rebind(self, value)
        self._lineage = value._lineage

    @property
    def _version(self) -> int:
        return version_of(self)

    def __hash__(self) -> int:
        return id(self)


T = TypeVar("T", bound=Tensor)
_new = object.__new__


def _unsharded(spec: Spec) -> object:
    return spec.shape, spec.dtype, spec.layout.device, spec.layout.placement


def _sbp(tensor: Tensor) -> tuple[Sbp, ...]:
    return tensor._spec.layout.sbp


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether both are the same shard, as after `p.data -= x`. All ranks get the same answer."""
    if first.is_meta or second.is_meta:
        return False
    is_alike = first._spec is second._spec and first._data is second._data
    return is_alike and storage_of(first).memory is storage_of(second).memory


def wrap(data: Array, spec: Spec, lineage: int = 0) -> Tensor:
    """A tensor with no history that owns the shard `data`."""
    tensor = _new(Tensor)
    tensor._data = data
    tensor._spec = spec
    tensor._lineage = lineage
    tensor._storage = tensor._view = tensor._node = tensor._leaf = None
    tensor._output = tensor._replacements = 0
    return tensor


def become(tensor: T, other: Tensor) -> T:
    """Give `tensor`, which may be uninitialised, all fields of `other`, which is used up."""
    for field in Tensor.__slots__:
        if not field.startswith("__") and field != "_data":
            setattr(tensor, field, getattr(other, field))
    share_shard(tensor, other)
    return tensor


def storage_of(tensor: Tensor) -> Storage:
    if tensor._storage is None:
        tensor._storage = Storage(Memory())
    return tensor._storage


def alias(tensor: Tensor) -> Tensor:
    """The same values in the same memory, with no history. Never communicates."""
    result = copy = bare_alias(tensor)
    storage_of(tensor).memory.is_shared = True
    # A view whose shard is a copy stays linked to its base. The links are copied too, since the
    # originals would keep the history alive.
    while (view := tensor._view) and not view.aliases_base and not view.is_void:
        tensor = view.parent
        parent = bare_alias(tensor)
        copy._view = dataclasses.replace(view, parent=parent, is_differentiable=False)
        copy = parent
    return result


def bare_alias(tensor: Tensor) -> Tensor:
    """A cheaper `alias` that must only be read, such as the tape saves of an op's output."""
    try:
        result = wrap(tensor._data, tensor._spec, tensor._lineage)
    except NoValuesError:
        result = make_meta(wrap(None, tensor._spec), missing_shard(tensor))
    result._storage = storage_of(tensor)
    return result


def rebind(tensor: Tensor, values: Tensor) -> None:
    """Give `tensor` the memory and the spec of `values`. It keeps its identity, hooks and grad."""
    refuse_while_recording("data", "gets another shape, dtype or place", "Convert it beforehand.")
    source = alias(values)
    tensor._storage = Storage(storage_of(source).memory, version_of(tensor))
    tensor._replacements = 0
    share_shard(tensor, source)
    tensor._lineage = source._lineage
    tensor._view = source._view
    zero.replace_spec(tensor, source._spec)
