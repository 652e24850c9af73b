"""Plans a load by matching a checkpoint's values to the program's. No data is read or changed."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from distrt._backends import backend_for
from distrt._backends.cuda import gpu_count
from distrt._core.tensor import Tensor, meta, wrap
from distrt._core.tensor.storage import Memory
from distrt._core.tensor.tensor import storage_of
from distrt._layout import sbp, strides
from distrt._layout.device import Device
from distrt._layout.layout import global_layout, local_layout
from distrt._layout.placement import Placement
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world
from distrt.checkpoint._adapters import StateAdapter, adapter_for, parts_of
from distrt.checkpoint._index import Index, StoredTensor
from distrt.checkpoint._parameter_names import ParameterNames
from distrt.checkpoint._values import (
    Keys,
    Reference,
    children,
    dotted,
    has_state,
    leaves,
    mapped,
    rebuilt,
)

OP = "checkpoint.load"


class ReadItem(NamedTuple):
    """A stored tensor, and the tensor to read it into."""

    stored: StoredTensor
    target: Tensor
    #: The keys that lead to `target`, for errors.
    name: str = ""


class ObjectLoad(NamedTuple):
    """A pending call of an object's `load_state_dict`."""

    name: str
    adapter: StateAdapter
    values: Any
    #: The object's state dict before the load, for rolling back. None if it does that itself.
    before: Any
    #: Whether `values` has tensors that must have been filled in place first.
    needs_filled_tensors: bool


class _Location(NamedTuple):
    """A position in the nested state."""

    keys: Keys
    #: The adapter of the innermost enclosing object, and the keys within that one's state dict.
    adapter: StateAdapter | None = None
    inner: Keys = ()

    def __truediv__(self, key: Any) -> _Location:
        return _Location((*self.keys, key), self.adapter, (*self.inner, key))

    def __str__(self) -> str:
        return repr(dotted(self.keys))


class LoadPlan:
    """What to read and which objects to load. The constructor raises if the state does not fit."""

    def __init__(self, folder: Path, index: Index, state: Mapping[Any, Any]) -> None:
        self._folder = folder
        self._index = index
        #: The program's own tensors, and tensors that were made to hold saved values.
        self.existing: list[ReadItem] = []
        self.new: list[ReadItem] = []
        self.object_loads: list[ObjectLoad] = []
        self._made: dict[tuple[str, Spec], Tensor] = {}
        #: The stored tensor that each of the program's shards gets, by the shard's id.
        self._sources: dict[int, str] = {}
        #: The program's tensors by their memory, each with the object that may rebind it, if any.
        self._by_memory: dict[Memory, list[tuple[ReadItem, StateAdapter | None]]] = {}
        self.parameter_names = ParameterNames(index, dict(state))
        #: Entries that each rank saved for itself, and that now all get from rank 0.
        self.shared_states: list[Keys] = []

        top = _Location(())
        for key in state:
            if key not in index.state:
                self._refuse(f"has no {top / key}. It has {list(index.state)}")
        #: What the state is to hold afterwards.
        self.values = {
            key: self._value(saved, state.get(key), top / key)
            for key, saved in index.state.items()
            if key in state or not any(isinstance(leaf, Reference) for leaf in leaves(saved))
        }
        #: Whether nothing that was saved is left out.
        self.is_whole = len(self.values) == len(index.state)

    def aliases(self) -> Iterator[list[ReadItem]]:
        """Each set of tensors that share memory and get more than one stored tensor.

        Within one object that has its own way of loading, that is the object's concern.
        """
        for entries in self._by_memory.values():
            items, owners = zip(*entries, strict=True)
            has_one_owner = None not in owners and len(set(owners)) == 1
            if len({item.stored.name for item in items}) > 1 and not has_one_owner:
                yield list(items)

    def _refuse(self, problem: str) -> NoReturn:
        raise RuntimeError(f"{OP}: the checkpoint in {self._folder} {problem}.")

    def _value(self, saved: Any, current: Any, place: _Location) -> Any:
        if has_state(current):
            return self._object(saved, current, place)
        saved = self._own(saved, place)
        if isinstance(saved, Reference):
            if place.adapter is None and _is_filled(current) and not isinstance(current, Tensor):
                self._refuse(f"has a tensor as {place}, not a {type(current).__name__}")
            return self._tensor(saved, current if isinstance(current, Tensor) else None, place)
        if _is_filled(current):
            self._check_container(saved, current, place)
        if not isinstance(saved, dict | list | tuple):
            return saved
        known = dict(children(current))
        return rebuilt(saved, lambda key, item: self._value(item, known.get(key), place / key))

    def _own(self, saved: Any, place: _Location) -> Any:
        """This rank's own value in place of rank 0's, if the checkpoint has one."""
        values = self._index.per_rank.get(place.keys)
        if values is None:
            return saved
        if len(values) == world.size:
            return values[world.rank]
        self.shared_states.append(place.keys)
        return saved

    def _check_container(self, saved: Any, current: Any, place: _Location) -> None:
        """Raise if a tensor or an object in `current` would be left without a value."""
        adapter = place.adapter
        is_alike = isinstance(saved, dict if isinstance(current, dict) else list | tuple)
        if isinstance(current, Tensor) or not is_alike:
            if adapter is None or adapter.needs(place.inner, current):
                kinds = type(saved).__name__, type(current).__name__
                self._refuse(f"has a value of type {kinds[0]} as {place}, not a {kinds[1]}")
            return
        present = dict(children(saved))
        for key, item in children(current):
            if key not in present and (adapter is None or adapter.needs((*place.inner, key), item)):
                self._refuse(f"has no {place / key}")

    def _object(self, saved: Any, target: Any, place: _Location) -> Any:
        if not callable(getattr(target, "load_state_dict", None)):
            raise TypeError(f"{OP}: {place} is a {type(target).__name__} with no load_state_dict.")
        if (parts := parts_of(target)) is not None:
            if isinstance(parts, dict):
                self._check_keys(saved, target, place, list(parts), allowed=parts)
            self._value(saved, parts, _Location(place.keys))
            return target
        adapter, current = adapter_for(target), target.state_dict()
        place = _Location(place.keys, adapter)
        if isinstance(current, dict):
            allowed = current if adapter.is_strict else saved
            self._check_keys(saved, target, place, adapter.required_keys(current), allowed)
        try:
            saved = adapter.matched(saved, place.keys, self.parameter_names)
        except ValueError as error:
            self._refuse(f"does not fit {place}: {str(error).removesuffix('.')}")
        values = self._value(saved, current, place)
        needs_filled_tensors = adapter.reads_filled_tensors and _is_filled(current)
        before = None if adapter.rolls_back_itself else mapped(current, lambda leaf: leaf)
        self.object_loads.append(
            ObjectLoad(dotted(place.keys), adapter, values, before, needs_filled_tensors)
        )
        return target

    def _check_keys(
        self,
        saved: Any,
        target: Any,
        place: _Location,
        required: list[Any],
        allowed: Container[Any],
    ) -> None:
        if not isinstance(saved, dict):
            self._refuse(f"has no state dict as {place}")
        if missing := [key for key in required if key not in saved]:
            self._refuse(f"has no {place / missing[0]}")
        if extra := [key for key in saved if key not in allowed]:
            self._refuse(f"has {place / extra[0]}, which this {type(target).__name__} lacks")

    def _tensor(self, reference: Reference, current: Tensor | None, place: _Location) -> Tensor:
        stored, adapter = self._index.tensors[reference.name], place.adapter
        if current is None:
            spec = _spec_as_saved(reference, stored)
            return self._new(
                reference, spec if adapter is None else adapter.spec_for(place.inner, spec)
            )
        spec = current._spec
        fits = stored.shape == spec.shape and stored.dtype._kind <= spec.dtype._kind
        if adapter is not None and adapter.converts_values and not fits:
            return self._new(reference, _spec_as_saved(reference, stored))
        if stored.shape != spec.shape:
            self._refuse(f"has {place} with the shape {stored.shape}, not {spec.shape}")
        if stored.dtype._kind > spec.dtype._kind:
            self._refuse(f"has {place} as {stored.dtype}, which {spec.dtype} cannot hold")
        item = ReadItem(stored, current, str(place))
        is_expanded = strides.overlaps_itself(spec.shape, spec.strides)
        if not is_expanded:
            owner = None if adapter is None or adapter.is_strict else adapter
            self._by_memory.setdefault(storage_of(current).memory, []).append((item, owner))
        if adapter is not None and (copy := adapter.spec_of_copy(place.inner, stored.dtype, spec)):
            return self._new(reference, copy)
        if is_expanded:
            raise RuntimeError(
                f"{OP}: {place} was expanded to {spec.shape}, so several of its elements share one "
                "memory location. Clone it before loading into it."
            )
        shard = meta.missing_shard(current) if current.is_meta else current._data
        source = stored.name if shard is None else self._sources.setdefault(id(shard), stored.name)
        if source != stored.name and adapter is not None:
            # Two entries share memory now and did not when they were saved. The object decides.
            return self._new(reference, spec.contiguous())
        self.existing.append(item)
        return current

    def _new(self, reference: Reference, spec: Spec) -> Tensor:
        stored = self._index.tensors[reference.name]
        if (stored.name, spec) not in self._made:
            shape = spec.local_shape
            backend = backend_for(spec.layout.device)
            tensor = wrap(None if shape is None else backend.empty(shape, spec.dtype), spec)
            self._made[stored.name, spec] = reference.with_saved_flags(tensor)
            self.new.append(ReadItem(stored, tensor))
        return self._made[stored.name, spec]


def _is_filled(value: object) -> bool:
    """Whether `value` has a part that is filled, rather than replaced."""
    return any(isinstance(leaf, Tensor) or has_state(leaf) for leaf in leaves(value))


def _spec_as_saved(reference: Reference, stored: StoredTensor) -> Spec:
    """The nearest that this job has to the layout in which a tensor was saved."""
    device = "cuda" if reference.device == "cuda" and gpu_count() else "cpu"
    layout = local_layout(backend_for(Device(device)).device)
    if reference.is_global:
        dim = reference.split
        entry = sbp.split(dim) if dim is not None and dim < len(stored.shape) else sbp.B
        layout = global_layout(Placement.all(device), (entry,))
    return make_spec(stored.shape, stored.dtype, layout)
