"""Where a pipeline's stages are, and the layouts in which tensors reach them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from distrt._backends import backend_for
from distrt._core.autograd.tape import version_of
from distrt._core.dispatch import deferred_errors
from distrt._core.distributed import zero
from distrt._core.state import override
from distrt._core.tensor import Tensor, pytree
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.device import CPU, Device
from distrt._layout.layout import Layout, global_layout
from distrt._layout.sbp import B, split
from distrt._layout.world import world
from distrt.nn._module import Module
from distrt.nn._placings import own_tensors, placing_of
from distrt.nn._relayout import Conversion, convert_module

BETWEEN_STAGES = (
    "a pipeline moves batches, results, gradients and shared parameters between its stages"
)


class Slot(NamedTuple):
    """A module's attribute that holds a parameter or a buffer."""

    owner: Module
    name: str
    tensor: Tensor


class Stage:
    """A module, as it is at the start of one step."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._slots = [
            Slot(owner, name, tensor)
            for owner in module.modules()
            for name, tensor in own_tensors(owner)
        ]
        self.tensors = dict.fromkeys(slot.tensor for slot in self._slots)
        #: Its device, or broadcast on its placement. None if no stage has either.
        self.home: Layout | None = None
        #: Those of its slots whose tensors other stages use too.
        self.shared: list[Slot] = []
        #: What it computes with in place of the shared tensors that live elsewhere.
        self.stand_ins: dict[Tensor, Tensor] = {}

    def locate(self, users: Counter[Tensor]) -> None:
        self.shared = [slot for slot in self._slots if users[slot.tensor] > 1]
        own = (tensor._spec.layout for tensor in self.tensors if users[tensor] == 1)
        if layout := next(own, None):
            self.home = layout.replicated()
        elif placing := next(filter(None, map(placing_of, self.module.modules())), None):
            self.home = global_layout(placing.placement, (B,) * len(placing.placement._shape))
        elif self.shared:
            self.home = self.shared[0].tensor._spec.layout.replicated()

    def _is_away(self, layout: Layout) -> bool:
        """A local tensor never becomes global here, nor the reverse: ops refuse the mixture."""
        home = self.home
        if home is None or (home.placement is None) != (layout.placement is None):
            return False
        return layout.replicated() is not home

    def absent(self) -> dict[Tensor, Layout]:
        """The shared tensors that live elsewhere, and the layouts that they would have here."""
        layouts: dict[Tensor, Layout] = {}
        for owner, name, tensor in self.shared:
            layout = tensor._spec.computed.layout
            if self.home is None or not self._is_away(layout):
                continue
            sbp, placing = layout.sbp, placing_of(owner)
            if placing and placing.placement == self.home.placement:
                sbp = placing.sbps.get(name, sbp)
            fits = len(sbp) == len(self.home.sbp)
            layouts.setdefault(tensor, self.home.with_sbp(sbp) if fits else self.home)
        return layouts

    @functools.cached_property
    def _splits_model(self) -> list[bool]:
        """For each mesh axis, whether it is one of tensor parallelism."""
        assert self.home is not None
        layouts = {self.stand_ins.get(each, each)._spec.computed.layout for each in self.tensors}
        here = [layout for layout in layouts if layout.placement == self.home.placement]
        return [any(each.sbp[axis] is not B for each in here) for axis in range(len(self.home.sbp))]

    def arrival(self, tensor: Tensor, rows: int) -> Layout:
        """The layout in which the stage takes `tensor`, which belongs to a batch of `rows`.

        Between meshes of one shape, splits stay. Other mesh axes share out the rows, unless they
        split the stage's parameters.
        """
        source, home = tensor._spec.layout, self.home
        if home is None or not self._is_away(source):
            return source
        kept = source.reduced().sbp if source.mesh_shape == home.mesh_shape else home.sbp
        has_rows = tensor._spec.shape[:1] == (rows,)
        axes = zip(kept, home.mesh_shape, self._splits_model, strict=True)
        return home.with_sbp(
            [
                split(0) if entry is B and has_rows and size > 1 and not splits_model else entry
                for entry, size, splits_model in axes
            ]
        )

    @explicit_transfers(BETWEEN_STAGES)
    def receive(self, op: str, value: Any) -> Any:
        """`value` with its tensors as the stage takes them. The first one's rows are the batch."""
        tensors, skeleton = pytree.flatten(value)
        rows = next((tensor.shape[0] for tensor in tensors if tensor.ndim), 0)
        moved = [convert(op, tensor, layout=self.arrival(tensor, rows)) for tensor in tensors]
        # Rebuilding copies the containers, and the module may want to fill in the caller's.
        if all(new is old for new, old in zip(moved, tensors, strict=True)):
            return value
        return pytree.unflatten(skeleton, moved)

    @explicit_transfers(BETWEEN_STAGES)
    def make_stand_ins(self, move: Callable[..., Tensor]) -> None:
        """`move(tensor, layout=layout)` makes each."""
        for tensor, layout in self.absent().items():
            self.stand_ins[tensor] = move(tensor, layout=layout)

    @contextmanager
    def using_stand_ins(self) -> Iterator[None]:
        slots = [slot for slot in self.shared if slot.tensor in self.stand_ins]
        previous = [Slot(owner, name, vars(owner)[name]) for owner, name, _ in slots]
        for owner, name, tensor in slots:
            vars(owner)[name] = self.stand_ins[tensor]
        try:
            yield
        finally:
            for owner, name, tensor in previous:
                vars(owner)[name] = tensor


def survey(modules: Sequence[Module]) -> list[Stage]:
    """A stage that has no place of its own works where its neighbour does."""
    stages = [Stage(module) for module in modules]
    users = Counter(tensor for stage in stages for tensor in stage.tensors)
    for stage in stages:
        stage.locate(users)
    home = next((stage.home for stage in stages if stage.home), None)
    for stage in stages:
        home = stage.home = stage.home or home
    return stages


def check_stand_ins_unwritten(op: str, stages: Sequence[Stage]) -> None:
    if any(version_of(copy) for stage in stages for copy in stage.stand_ins.values()):
        raise RuntimeError(
            f"{op}: a stage wrote to a parameter or buffer that it shares with a stage on another "
            "placement, and only its copy would change. Give each stage its own."
        )


@contextmanager
def checks_deferred(stages: Sequence[Stage]) -> Iterator[None]:
    """Checks of indices and labels would stall all stages, so their verdicts are shared once."""
    homes = [stage.home for stage in stages if stage.home is not None]
    if world.size == 1 or all(home.placement is None for home in homes):
        yield
        return
    types = {home.device.type for home in homes}
    on_host = deferred_errors.error_buffer(backend_for(CPU))
    try:
        with override(defers_checks=True):
            yield
    except BaseException:
        on_host.discard()
        raise
    on_host.share()
    if "cuda" in types:
        deferred_errors.error_buffer(backend_for(Device("cuda"))).share()
    on_host.raise_pending()
    if "cpu" in types:
        # Only an optimizer on a GPU holds back its step while an error is pending there.
        deferred_errors.raise_pending()


def move_to_first_users(op: str, modules: Sequence[Module]) -> None:
    """Give each tensor that stages share the place of the first of them."""
    seen: set[Tensor] = set()
    for stage in survey(modules):
        layouts = {tensor: to for tensor, to in stage.absent().items() if tensor not in seen}
        seen.update(stage.tensors)
        if layouts:
            convert_module(op, stage.module, functools.partial(_conversion, op, layouts))


def _conversion(op: str, layouts: dict[Tensor, Layout], name: str, tensor: Tensor) -> Conversion:
    layout = layouts.get(tensor)
    if layout is None:
        return lambda same: same
    return functools.partial(convert, op, layout=zero.storage_layout(tensor._spec, layout))
