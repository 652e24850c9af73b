"""Values that differ from rank to rank.

The state of a random generator or of a local loader is meant to differ, so a checkpoint keeps each
rank's. Any other local tensor or plain value is rank 0's, and a difference gets a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distrt._backends import backend_for
from distrt._core.random import STATE_BYTES, is_packed_state
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import from_whole
from distrt._core.tensor.tensor import storage_of
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.boxes import whole_box
from distrt._layout.layout import HOST
from distrt._layout.world import world
from distrt.checkpoint._collective import collective_step, gather
from distrt.checkpoint._documents import checksum
from distrt.checkpoint._files import bytes_of
from distrt.checkpoint._grid import make_grid, packed, part_of
from distrt.checkpoint._values import Encoder, Keys, decode, dotted, leaves
from distrt.nn.parallel._ddp import wrapped_modules

_MOST_NAMES = 5
#: The length of the tuple inside `random.getstate()`.
_MERSENNE_WORDS = 625
#: The frames from a function here to the user's call of `save` or `load`.
_STACK_LEVEL = 4


def _is_own_state(value: Any) -> bool:
    """Whether a plain value is the state of a generator of Python's or NumPy's, or a loader's."""
    match value:
        case (int(), tuple(words), None | float()):
            return len(words) == _MERSENNE_WORDS
        case (str("MT19937"), _, _, _, _) | {"bit_generator": str()} | {"seed_rank": int()}:
            return not any(isinstance(leaf, Tensor) for leaf in leaves(value))
    return False


def _generator_state(tensor: Tensor) -> bytes | None:
    """The bytes of a tensor that holds what `Generator.get_state` gives."""
    if tensor.is_global or tensor.dtype is not dtypes.uint8 or tensor.shape != (STATE_BYTES,):
        return None
    data = bytes(tensor.tolist())
    return data if is_packed_state(data) else None


class StateEncoder(Encoder):
    """Encodes a checkpoint's state, and compares it with the other ranks'."""

    _takes_objects = True

    def __init__(self, op: str) -> None:
        super().__init__(op)
        #: The states that this rank keeps for itself. Bytes stand for a tensor.
        self._own: dict[Keys, Any] = {}
        self._keys_of_tensors: dict[str, Keys] = {}

    def encode(self, value: Any, keys: Keys = ()) -> Any:
        node = super().encode(value, keys)
        if isinstance(value, Tensor):
            self._keys_of_tensors[node["tensor"]["name"]] = keys
        elif keys and _is_own_state(value):
            self._own[keys] = value
        return node

    def compare_ranks(self, tree: Any) -> tuple[dict[str, Any], list[str]]:
        """Return the index's "per_rank" member, and the names of the other values that differ.

        `tree` is the encoded state. The tensors of that member are added to `tensors`.
        """
        if world.size == 1:
            return {}, []
        for name, tensor in self.tensors.items():
            if data := _generator_state(tensor):
                self._own[self._keys_of_tensors[name]] = data
        differing = self._differing_names(tree)
        states = gather(self._op, "gathering each rank's own states", self._own)
        by_keys = {}
        for keys, first in states[0].items():
            values = [each.get(keys, first) for each in states]
            if any(value != first for value in values):
                by_keys[keys] = [_as_saved(value) for value in values]
        return self.by_keys("per_rank", by_keys), differing

    def _differing_names(self, tree: Any) -> list[str]:
        """Where some rank differs from rank 0. The buffers of DDP's modules are expected to."""
        buffers = [buffer for module in wrapped_modules.values() for buffer in module.buffers()]
        exempt = {storage_of(buffer).memory for buffer in buffers}
        local = {
            name: refresh(tensor)
            for name, tensor in self.tensors.items()
            if tensor.is_local and self._keys_of_tensors[name] not in self._own
        }
        with collective_step(self._op, "hashing the local tensors") as step:
            hashes = {n: _hash(t) for n, t in local.items() if storage_of(t).memory not in exempt}
            step.report = (tree, hashes) if world.rank == 0 else None
        first_tree, first_hashes = step.reports[0]
        mine = [name for name, found in hashes.items() if first_hashes.get(name, found) != found]
        mine += map(dotted, self._differing_keys(tree, first_tree, ()))
        reports = gather(self._op, "comparing the local values", mine[: _MOST_NAMES + 1])
        return list(dict.fromkeys(name for report in reports for name in report))

    def _differing_keys(self, mine: Any, theirs: Any, keys: Keys) -> Iterator[Keys]:
        if mine == theirs or keys in self._own:
            return
        ours, others = _entries(mine), _entries(theirs)
        if ours and ours.keys() == others.keys():
            for key, item in ours.items():
                yield from self._differing_keys(item, others[key], (*keys, key))
        elif not (isinstance(mine, dict) and "tensor" in mine):
            yield keys


def _entries(node: Any) -> dict[Any, Any]:
    """The encoded items of an encoded container, by their keys."""
    match node:
        case list(items) | {"tuple": items}:
            return dict(enumerate(items))
        case {"dict": pairs} | {"ordered_dict": pairs}:
            return {decode(key, ()): item for key, item in pairs}
    return {}


def _as_saved(own: Any) -> Any:
    return from_whole(np.frombuffer(own, np.uint8), HOST) if isinstance(own, bytes) else own


def _hash(tensor: Tensor) -> str:
    backend, shape = backend_for(tensor._spec.layout.device), tensor._spec.shape
    blocks = (
        packed(backend, part_of(tensor._data, whole_box(shape), block))
        for _, block in make_grid(shape, tensor.dtype.itemsize).blocks()
    )
    return checksum("".join(checksum(bytes_of(block)) for block in blocks).encode())


def _listed(names: Sequence[str]) -> str:
    more = " and more" if len(names) > _MOST_NAMES else ""
    return ", ".join(repr(name or "the keys") for name in names[:_MOST_NAMES]) + more


def warn_of_differences(op: str, names: Sequence[str]) -> None:
    if names:
        warnings.warn(
            f"{op}: the ranks differ in {_listed(names)}, and a load gives all of them rank 0's. "
            "To keep each rank's own values, join them in a tensor with .to_global().",
            stacklevel=_STACK_LEVEL,
        )


def warn_of_shared_states(op: str, entries: Sequence[Keys]) -> None:
    if entries:
        warnings.warn(
            f"{op}: each rank saved its own {_listed([*map(dotted, entries)])}, but this job has "
            "another number of ranks, so all get rank 0's.",
            stacklevel=_STACK_LEVEL,
        )
