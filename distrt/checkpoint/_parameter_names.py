"""Names an optimizer's parameters by their places in the state, so that their order may change."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from distrt._core.tensor import Tensor
from distrt._core.tensor.storage import Memory
from distrt._core.tensor.tensor import storage_of
from distrt.checkpoint._index import Index
from distrt.checkpoint._values import DEEPEST, Keys, Reference, children, dotted, leaves
from distrt.nn._module import Module
from distrt.nn.graph import Graph
from distrt.optim._optimizer import Optimizer
from distrt.optim._parameter_order import given_names, reordered, saved_positions

#: The tensors that earlier loads have filled, by the checkpoint's checksum and their name. A
#: program may load its model first, and its optimizer in a later call.
_loaded = weakref.WeakValueDictionary[tuple[str, str], Tensor]()

_STANDARD_KEYS = ("state", "param_groups", "param_dtypes")


def _walk(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor | Optimizer]]:
    """The optimizers and tensors in `value`, with the parameters of its modules and graphs."""
    if isinstance(value, Tensor | Optimizer):
        yield keys, value
    elif isinstance(value, Module):
        for name, parameter in value.named_parameters(remove_duplicate=False):
            yield (*keys, name), parameter
    elif len(keys) < DEEPEST:
        for key, item in children(value._parts() if isinstance(value, Graph) else value):
            yield from _walk(item, (*keys, key))


def _tensors_in(state: Any) -> dict[str, Tensor]:
    return {dotted(keys): item for keys, item in _walk(state) if isinstance(item, Tensor)}


def _names_of(parameters: Sequence[Tensor], tensors: dict[str, Tensor]) -> list[list[str]]:
    """Each parameter's names among `tensors`. An alias counts, as a module's state dict has."""
    by_memory: dict[Memory, list[Tensor]] = {}
    for parameter in parameters:
        by_memory.setdefault(storage_of(parameter).memory, []).append(parameter)
    names: dict[Tensor, list[str]] = {parameter: [] for parameter in parameters}
    for name, tensor in tensors.items():
        sharing = by_memory.get(storage_of(tensor).memory, [])
        if tensor in names:
            names[tensor].append(name)
        elif len(sharing) == 1 and sharing[0].shape == tensor.shape:
            names[sharing[0]].append(name)
    return [names[parameter] for parameter in parameters]


def _creation_order(parameters: Sequence[Tensor]) -> list[int]:
    """For each parameter, how many of the others the program made before it."""
    made = [-1 if each._leaf is None else each._leaf.order for each in parameters]
    earlier = sorted(made)
    return [bisect.bisect_left(earlier, each) for each in made]


def describe_optimizers(state: Any) -> dict[Keys, list[Any]]:
    """The index's "optimizers": each parameter's names, shape and place in `_creation_order`."""
    tensors, described = _tensors_in(state), {}
    for keys, optimizer in _walk(state):
        # An optimizer that wraps another may have no groups of its own, or anything in them.
        groups = getattr(optimizer, "param_groups", ())
        parameters = [p for group in groups for p in group.get("params", ())]
        if parameters and all(isinstance(p, Tensor) for p in parameters):
            shapes = [list(each.shape) for each in parameters]
            rows = zip(
                _names_of(parameters, tensors), shapes, _creation_order(parameters), strict=True
            )
            described[keys] = list(map(list, rows))
    return described


def _has_standard_form(saved: Any) -> bool:
    """A subclass may save its state in a form of its own."""
    match saved:
        case {"state": dict(), "param_groups": list(groups)}:
            return all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups)
    return False


def _require_same_order(saved_places: dict[Tensor, int]) -> None:
    """Raise if parameters that are matched by position seem to be listed in another order.

    Without names, the only sign of that is the order in which the program made them.
    """
    places = _creation_order(sorted(saved_places, key=saved_places.__getitem__))
    if places != sorted(places):
        raise ValueError(
            "its parameters have no names, and were not made in the order of the saved ones, so "
            "their state could be swapped. List them as they were saved, or save and load the "
            "model together with the optimizer."
        )


class ParameterNames:
    """Matches the optimizers of the state that is being loaded to those of a checkpoint."""

    def __init__(self, index: Index, state: Any) -> None:
        self._index = index
        earlier = {name: t for (checksum, name), t in _loaded.items() if checksum == index.checksum}
        self._tensors = earlier | _tensors_in(state)

    def remember(self) -> None:
        _loaded.update({(self._index.checksum, name): t for name, t in self._tensors.items()})

    def matched(self, saved: Any, keys: Keys, optimizer: Optimizer) -> Any:
        """The saved state dict of the optimizer at `keys`, in the order that it has now."""
        if not _has_standard_form(saved):
            return saved
        parameters = list(optimizer._all_parameters())
        given = given_names(saved["param_groups"])
        if len(given) != len(parameters):
            return saved
        names = _names_of(parameters, self._tensors)
        described = self._index.optimizers.get(keys, [])
        if len(described) != len(parameters):
            described = []
        position_of = {name: n for n, (listed, *_) in enumerate(described) for name in listed}
        found = [next((position_of[n] for n in own if n in position_of), None) for own in names]
        if any(position is not None for position in found):
            positions = saved_positions(range(len(found)), found)
        else:
            positions = saved_positions(given, given_names(optimizer.param_groups))
        if described:
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            own_given, unnamed = given_names(optimizer.param_groups), {}
            for n, (position, parameter) in enumerate(zip(positions, parameters, strict=True)):
                if numbers[position] in saved["state"]:
                    saved_names, shape, made = described[position]
                    self._require_same(saved_names, shape, parameter, names[n])
                    is_named = found[n] is not None or (given[position] and own_given[n])
                    if not is_named and parameter._leaf is not None:
                        unnamed[parameter] = made
            _require_same_order(unnamed)
        if positions != sorted(positions):
            for key in saved:
                if key not in _STANDARD_KEYS and Reference in map(type, leaves(saved[key])):
                    raise ValueError(
                        f"its parameters are in another order, and its {key!r} cannot be "
                        "rearranged. List them as they were saved."
                    )
        saved = reordered(saved, optimizer.param_groups, positions)
        return saved if described else self._with_dtypes(saved, names)

    def _require_same(
        self, saved_names: list[str], shape: list[int], parameter: Tensor, names: list[str]
    ) -> None:
        """Raise if the state of a saved parameter evidently is not that of `parameter`."""
        if shape != list(parameter.shape):
            raise ValueError(
                f"the state of a parameter of shape {shape} would go to one of shape "
                f"{list(parameter.shape)}. If their order has changed, load the model together "
                "with the optimizer."
            )
        present = [name for name in saved_names if name in self._tensors]
        if names and present and set(names).isdisjoint(present):
            raise ValueError(f"the state of {present[0]!r} would go to {names[0]!r}.")

    def _with_dtypes(self, saved: Any, names: list[list[str]]) -> Any:
        """Add the "param_dtypes" that an older checkpoint lacks, from its copy of the model."""
        stored, dtypes = self._index.tensors, {}
        for number, own in enumerate(names):
            weight = next((stored[name] for name in own if name in stored), None)
            entries = leaves(saved["state"].get(number))
            tensors = [stored[leaf.name] for leaf in entries if isinstance(leaf, Reference)]
            if weight and any(t.shape == weight.shape and t.dtype != weight.dtype for t in tensors):
                dtypes[number] = weight.dtype._name
        return {"param_dtypes": dtypes} | saved if dtypes else saved
