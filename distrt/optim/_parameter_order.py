"""Matches a saved optimizer state to an optimizer that lists its parameters in another order."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

Groups = Sequence[Mapping[str, Any]]


def given_names(groups: Groups) -> list[str | None]:
    """Each parameter's name, if the optimizer was given `named_parameters()`."""
    return [name for g in groups for name in g.get("param_names") or [None] * len(g["params"])]


def saved_positions(saved: Sequence[Hashable], names: Sequence[Hashable]) -> list[int]:
    """For each of `names`, its position in `saved`, which is as long.

    Entries that are None, repeated or absent from the other list keep their order.
    """
    counts = Counter(saved), Counter(names)
    known = {
        name: position
        for position, name in enumerate(saved)
        if name is not None and counts[0][name] == counts[1][name] == 1
    }
    others = (position for position, name in enumerate(saved) if name not in known)
    return [known[name] if name in known else next(others) for name in names]


def reordered(state_dict: Mapping[str, Any], groups: Groups, positions: list[int]) -> Any:
    """`state_dict` as an optimizer with `groups` would have saved it.

    `positions` gives each of that optimizer's parameters its position among the saved ones. If the
    groups' sizes do not fit, the dict stays as it is, for `load_state_dict` to refuse.
    """
    saved_groups = state_dict["param_groups"]
    if positions == sorted(positions) or len(groups) != len(saved_groups):
        return state_dict
    members = _by_group(positions, groups)
    saved_members = _by_group(sorted(positions), saved_groups)
    order = saved_positions([*map(frozenset, saved_members)], [*map(frozenset, members)])
    if [len(saved_members[saved]) for saved in order] != [*map(len, members)]:
        order = sorted(order)
        if [*map(len, saved_members)] != [*map(len, members)]:
            return state_dict
    if order != sorted(order) and any("initial_lr" in group for group in saved_groups):
        raise ValueError(
            f"load_state_dict: the optimizer has the saved parameter groups in the order {order}, "
            "and a scheduler knows them only by position. List the groups as they were saved."
        )
    numbers = [number for group in saved_groups for number in group["params"]]
    renumbered = {numbers[saved]: position for position, saved in enumerate(positions)}
    result: dict[str, Any] = dict(state_dict, param_groups=[])
    for name in {"state", "param_dtypes"} & result.keys():
        result[name] = {renumbered.get(key, key): value for key, value in result[name].items()}
    for saved, own in zip(order, _by_group(sorted(positions), groups), strict=True):
        settings = {key: v for key, v in saved_groups[saved].items() if key != "param_names"}
        result["param_groups"].append(settings | {"params": own})
    return result


def _by_group(items: list[int], groups: Groups) -> list[list[int]]:
    remaining = iter(items)
    return [list(itertools.islice(remaining, len(group["params"]))) for group in groups]
