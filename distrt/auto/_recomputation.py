"""Chooses the modules to recompute, from the memory that one step uses over time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

#: Rates this close count as equal, so that identical blocks are taken in order.
_NEARLY = 0.98
#: The share of the expected saving by which the expected peak may be wrong.
_DOUBT = 0.1


class Call(NamedTuple):
    """One call of a module. A moment is an index into the step's memory over time."""

    name: str
    start: int
    end: int
    #: The moment at which backward needs the activations that the call has made.
    needed_at: int
    seconds: float
    #: What recomputing it saves between `end` and `needed_at`.
    nbytes: int


class Option(NamedTuple):
    """A set of modules to recompute."""

    #: By each one's name, the seconds that it adds and the bytes that it saves.
    modules: Mapping[str, tuple[float, float]]
    #: How much lower the peak becomes.
    saved_bytes: float

    @property
    def seconds(self) -> float:
        return math.fsum(seconds for seconds, _ in self.modules.values())

    def without(self, names: Collection[str]) -> Option:
        kept = {name: each for name, each in self.modules.items() if name not in names}
        return Option(kept, self.saved_bytes - sum(self.modules[name][1] for name in names))

    def needless(self, spare: float) -> tuple[str, ...]:
        """The slowest modules that together save no more than `spare` bytes."""
        found = []
        for name in sorted(self.modules, key=self.modules.__getitem__, reverse=True):
            if (nbytes := self.modules[name][1]) <= spare:
                found.append(name)
                spare -= nbytes
        return tuple(found)


def recomputation_options(calls: Sequence[Call], memory: Integers) -> list[Option]:
    """Ever larger sets of modules, each of which lowers the peak further.

    This is the greedy solution of a knapsack problem. It always adds the module that saves the most
    bytes per second at the moment of the peak, and the earliest among equals. A module replaces
    those that it calls. It is not taken if it raises the peak, which rules out one so large that
    its second run would need all the memory again.
    """
    names = list(dict.fromkeys(call.name for call in sorted(calls, key=lambda call: call.start)))
    if not names:
        return []
    numbers = {name: number for number, name in enumerate(names)}
    owner = np.array([numbers[call.name] for call in calls])
    start, end, needed_at, seconds, nbytes = map(np.array, list(zip(*calls, strict=True))[1:])
    cost = np.bincount(owner, seconds)
    modules = list(zip(names, zip(cost, np.bincount(owner, nbytes), strict=True), strict=True))
    #: Whether the module of a row calls that of a column. Calls are listed as they return.
    contains = np.zeros((len(names), len(names)), bool)
    for index in range(len(calls)):
        contains[owner[index], owner[:index][start[:index] >= start[index]]] = True
    np.fill_diagonal(contains, False)

    def memory_with(flags: NDArray[np.bool_]) -> Integers:
        changes, taken = np.zeros(len(memory) + 1, np.int64), flags[owner]
        np.subtract.at(changes, end[taken], nbytes[taken])
        np.add.at(changes, needed_at[taken], nbytes[taken])
        return memory + changes[:-1].cumsum()

    options, now, chosen = list[Option](), memory, np.zeros(len(names), bool)

    def take_best(counted: NDArray[np.bool_], limit: float, refused: NDArray[np.bool_]) -> bool:
        """Try the module whose `counted` calls save most per second. False if none saves any."""
        nonlocal chosen, now
        saved = np.bincount(owner, nbytes * counted)
        is_open = ~(refused | chosen | contains[chosen].any(0))
        gain = np.where(is_open, saved - contains[:, chosen] @ saved[chosen], 0)
        if gain.max() <= 0:
            return False
        rate = gain / np.maximum(cost - contains[:, chosen] @ cost[chosen], 1e-9)
        best = int(np.argmax(rate >= _NEARLY * rate.max()))
        larger = chosen & ~contains[best]
        larger[best] = refused[best] = True
        if (then := memory_with(larger)).max() <= limit:
            chosen, now = larger, then
        return True

    def option() -> Option:
        return Option(dict(itertools.compress(modules, chosen)), memory.max() - now.max())

    refused = np.zeros(len(names), bool)
    while True:
        moment, peak = now.argmax(), now.max()
        if not take_best((end <= moment) & (moment < needed_at), peak, refused):
            break
        if now.max() < peak:
            options.append(option())

    # The real peak may come at another moment than expected, so a last option covers them all.
    refused, limit = np.zeros(len(names), bool), peak + _DOUBT * (memory.max() - peak)
    while options and take_best(end < needed_at, limit, refused):
        pass
    if options and option().modules != options[-1].modules:
        options.append(option()._replace(saved_bytes=options[-1].saved_bytes))
    return options
