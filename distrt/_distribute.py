"""`flow.distribute`, which shards a whole tensor or module."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import overload

from distrt._core.distributed.local_global import SbpLike
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert_member
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.formatting import type_name
from distrt._layout.layout import Layout, parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B
from distrt._ops.layout_copies import placed
from distrt.nn._conversion import Conversion, check_ranks_alike, convert_module
from distrt.nn._module import Module
from distrt.nn._placements import module_placements

__all__ = ["distribute"]

Patterns = Mapping[str, SbpLike]
Named = Sequence[tuple[str, Tensor]]


@overload
def distribute(x: Tensor, placement: Placement, sbp: SbpLike = B) -> Tensor: ...
@overload
def distribute(x: Module, placement: Placement, sbp: SbpLike | Patterns = B) -> Module: ...
@explicit_transfers("the program distributes a tensor or a module", "distribute")
def distribute(
    x: Tensor | Module, placement: Placement, sbp: SbpLike | Patterns = B
) -> Tensor | Module:
    """Shard a whole tensor or module over `placement`, keeping its shapes. All ranks call it.

    The values are those of the placement's first rank, which sends each rank only its shard. A
    tensor that is already global is moved to the new layout.

    Args:
        x: A tensor or a module.
        placement: The ranks that will hold it.
        sbp: The sbp of the tensor, or of all the module's parameters. For a module it may also be
            a dict from glob patterns over parameter names to sbps. If several patterns match a
            name, the one with the most literal characters wins, and among equals the first. A
            pattern that matches no parameter applies to the buffers that it matches. All other
            parameters and buffers are broadcast.

    Returns:
        A global tensor, or the module itself, converted in place. Its parameters keep their
        identity, and their gradients and optimizer state are converted with them.

    Raises:
        TypeError: `x` is neither a tensor nor a module, or a pattern is not a string.
        ValueError: A pattern matches nothing, or tied parameters get different sbps.
        RuntimeError: The ranks pass tensors with different names or shapes.

    Example:
        >>> model = flow.nn.Sequential(flow.nn.Linear(2, 4))
        >>> sbps = {"*.weight": flow.sbp.split(0)}
        >>> model = flow.distribute(model, flow.placement.all("cpu"), sbps)
        >>> model[0].weight.sbp, model[0].bias.sbp
        ((distrt.sbp.split(dim=0),), (distrt.sbp.broadcast,))
    """
    if isinstance(x, Tensor):
        if x.is_local:
            check_ranks_alike("distribute", [f"a tensor of shape {x._spec.shape}"])
        return _to(parse_layout("distribute", placement, sbp, x._spec.shape), x)
    if not isinstance(x, Module):
        raise TypeError(f"distribute: expected a tensor or a module, not {type_name(type(x))}")
    layouts = chosen_layouts(x, placement, sbp)
    default = parse_layout("distribute", placement, B, None)

    def choose(name: str, tensor: Tensor) -> Conversion:
        return functools.partial(_to, layouts.get(tensor, default))

    convert_module("distribute", x, choose, makes_global=True, are_whole=True)
    module_placements.record(x, placement)
    return x


def _to(layout: Layout, tensor: Tensor) -> Tensor:
    if tensor.is_global or tensor.is_meta:
        return convert_member("distribute", tensor, layout=layout)
    return placed("distribute", tensor, layout)


def chosen_layouts(
    module: Module, placement: Placement, sbps: SbpLike | Patterns
) -> dict[Tensor, Layout]:
    """The layouts of the tensors that a pattern matches, under any of their names."""
    parameters = list(module.named_parameters(remove_duplicate=False))
    buffers = list(module.named_buffers(remove_duplicate=False))
    if not isinstance(sbps, Mapping):
        sbps = {"*": sbps} if parameters else {}
    layouts: dict[Tensor, Layout] = {}
    deciding_names: dict[Tensor, str] = {}
    decided = set()
    indices = _NameIndex(parameters), _NameIndex(buffers)
    for pattern in sorted(sbps, key=_literal_length, reverse=True):
        for name, tensor in _matches(pattern, *indices):
            if name in decided:
                continue
            decided.add(name)
            layout = parse_layout(f"distribute of {name}", placement, sbps[pattern], tensor.shape)
            first_name = deciding_names.setdefault(tensor, name)
            if layouts.setdefault(tensor, layout) is not layout:
                raise ValueError(
                    f"distribute: {first_name} and {name} are tied, but the patterns make one "
                    f"{layouts[tensor]} and the other {layout}. Give them the same sbp."
                )
    return layouts


def _literal_length(pattern: object) -> int:
    if not isinstance(pattern, str):
        raise TypeError(f"distribute: a pattern must be a string, not {pattern!r}.")
    return len(re.sub(r"\[.+?\]|[*?]", "", pattern))


class _NameIndex:
    """Finds the tensors whose names match a glob pattern, without trying every name."""

    def __init__(self, named: Named) -> None:
        self.named = named
        #: The entries whose names have a given part between their dots.
        self._by_part: dict[str, list[tuple[str, Tensor]]] = {}
        for entry in named:
            for part in set(entry[0].split(".")):
                self._by_part.setdefault(part, []).append(entry)

    def matching(self, pattern: str) -> Named:
        # A name can match only if it has each of the pattern's parts that hold no wildcard.
        parts = re.sub(r"\[.*\]|\?", "*", pattern, flags=re.DOTALL).split(".")
        having = [self._by_part.get(part, []) for part in parts if "*" not in part]
        candidates = min([self.named, *having], key=len)
        return [entry for entry in candidates if fnmatchcase(entry[0], pattern)]


def _matches(pattern: str, parameters: _NameIndex, buffers: _NameIndex) -> Named:
    if found := parameters.matching(pattern) or buffers.matching(pattern):
        return found
    names = [name for name, _ in parameters.named]
    listed = ", ".join(names[:8] + ["..."] * (len(names) > 8)) or "none"
    raise ValueError(
        f"distribute: the pattern {pattern!r} matches no parameter or buffer. "
        f"The parameters are: {listed}."
    )
