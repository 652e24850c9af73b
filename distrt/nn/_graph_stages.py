"""Applies a graph's per-module settings, pipeline stages and recomputation, while `build` runs."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from distrt._core.state import override
from distrt._core.tensor.conversion import convert
from distrt._graph.passes.pipelining import Ranks, ranks_of
from distrt._layout.layout import broadcast_layout
from distrt._layout.placement import Placement
from distrt.nn._containers import ModuleList
from distrt.nn._forward_wrappers import Forward, callables, recomputed, wrapped
from distrt.nn._module import Module
from distrt.nn.parallel._stages import Stage, check_copies_unwritten, locate_stages


class ModuleSettings(NamedTuple):
    """What the user has set through a `GraphModule`."""

    stage_id: int | None = None
    placement: Placement | None = None
    is_recomputed: bool = False


#: The name under which released versions pickle `ModuleSettings`.
Role = ModuleSettings


class GraphStages:
    """The stages and settings of a graph's modules, as they are at the start of one call."""

    def __init__(self, module_settings: Sequence[tuple[Module, ModuleSettings]]) -> None:
        self._module_settings = [
            (each, settings) for module, settings in module_settings for each in callables(module)
        ]
        members: dict[int, list[Module]] = {}
        placements: dict[int, Placement] = {}
        for module, (number, placement, _) in self._module_settings:
            if number is None:
                continue
            members.setdefault(number, []).append(module)
            if placement is not None and placements.setdefault(number, placement) != placement:
                raise ValueError(
                    f"set_stage: stage {number} is on both {placements[number]._describe()} and "
                    f"{placement._describe()}. Give each placement a stage_id of its own."
                )
        numbers = sorted(members)
        self.stages = locate_stages([ModuleList(members[n]) for n in numbers]) if numbers else []
        self._by_id = dict(zip(numbers, self.stages, strict=True))
        for number, placement in placements.items():
            self._by_id[number].home = broadcast_layout(placement)
        for number, stage in self._by_id.items():
            # A module may contain later stages, whose tensors are theirs alone.
            later = {id(each) for n in numbers if n > number for each in members[n]}
            inner = [each for each in stage.module.modules() if id(each) in later]
            theirs = {id(owner) for each in inner for owner in each.modules()}
            stage.shared = [slot for slot in stage.shared if id(slot.owner) not in theirs]
        #: The part of a recording's cache key that comes from these settings.
        self.key = (
            *[(id(m), settings) for m, settings in self._module_settings],
            *[s.home for s in self.stages],
        )

    def pipeline(self) -> tuple[Ranks, ...]:
        """Return the ranks of each stage, or () if there is nothing to overlap.

        Neighbouring stages on the same ranks count as one.
        """
        homes = [ranks_of(stage.home) for stage in self.stages if stage.home is not None]
        stages = tuple(ranks for ranks, _ in itertools.groupby(filter(None, homes)))
        return stages if len(stages) > 1 else ()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Wrap the modules' `forward` methods for one run of `build`."""
        with ExitStack() as stack:
            for module, stage in self._users_of_remote_tensors():
                stack.enter_context(wrapped(module, functools.partial(_with_copies, stage)))
            for module, settings in self._module_settings:
                if settings.is_recomputed:
                    stack.enter_context(wrapped(module, recomputed))
                if settings.stage_id is not None:
                    stage = self._by_id[settings.stage_id]
                    stack.enter_context(wrapped(module, functools.partial(_on_stage, stage)))
            for stage in self.stages:
                stack.callback(stage.copies.clear)
            yield
            check_copies_unwritten("nn.Graph", self.stages)

    def _users_of_remote_tensors(self) -> Iterator[tuple[Module, Stage]]:
        """Yield the modules that contain a tensor of another stage.

        All enclosing modules are included, since any of them may be recomputed.
        """
        users = Counter(id(module) for stage in self.stages for module in stage.module.modules())
        for stage in self.stages:
            if absent := stage.remote_tensors():
                staged = {id(module) for module in stage.module.children()}
                for module in stage.module.modules():
                    holds = any(t in absent for t in (*module.parameters(), *module.buffers()))
                    if holds and (users[id(module)] == 1 or id(module) in staged):
                        yield module, stage


def _on_stage(stage: Stage, forward: Forward, args: Any, kwargs: Any) -> Any:
    args, kwargs = stage.receive("set_stage", (args, kwargs))
    return forward(*args, **kwargs)


def _with_copies(stage: Stage, forward: Forward, args: Any, kwargs: Any) -> Any:
    if not stage.copies:
        with override(grad_enabled=True):
            stage.make_copies(functools.partial(convert, "set_stage"))
    with stage.using_copies():
        return forward(*args, **kwargs)
