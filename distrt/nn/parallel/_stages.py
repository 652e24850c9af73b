"""Finds where a pipeline's stages run, and the layouts in which they take their inputs."""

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
from distrt._layout.layout import Layout, broadcast_layout
from distrt._layout.sbp import B, split
from distrt._layout.world import world
from distrt.nn._conversion import Conversion, convert_module
from distrt.nn._module import Module
from distrt.nn._placements import module_placements, own_tensors

BETWEEN_STAGES = (
    "a pipeline moves batches, results, gradients and shared parameters between its stages"
)


class _Attribute(NamedTuple):
    """A module's attribute that holds a parameter or a buffer."""

    owner: Module
    name: str
    tensor: Tensor


class Stage:
    """One stage of a pipeline, as its module is at the start of a step.

    A parameter that several stages share, such as a tied embedding, lives on one placement. A stage
    on another placement computes with a copy of it.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self._attributes = [
            _Attribute(owner, name, tensor)
            for owner in module.modules()
            for name, tensor in own_tensors(owner)
        ]
        self.tensors = dict.fromkeys(each.tensor for each in self._attributes)
        #: Where the stage runs: a device, or broadcast on a placement. None if no stage has one.
        self.home: Layout | None = None
        #: The attributes whose tensors other stages use too.
        self.shared: list[_Attribute] = []
        #: The stage's copy of each shared tensor that lives elsewhere.
        self.copies: dict[Tensor, Tensor] = {}

    def locate(self, users: Counter[Tensor]) -> None:
        """Find `home` and `shared`. `users` counts the stages that use each tensor."""
        self.shared = [each for each in self._attributes if users[each.tensor] > 1]
        own = (tensor._spec.layout for tensor in self.tensors if users[tensor] == 1)
        if layout := next(own, None):
            self.home = layout.replicated()
        elif recorded := next(
            filter(None, map(module_placements.get, self.module.modules())), None
        ):
            self.home = broadcast_layout(recorded.placement)
        elif self.shared:
            self.home = self.shared[0].tensor._spec.layout.replicated()

    def _is_remote(self, layout: Layout) -> bool:
        """Whether a tensor in `layout` must move to reach this stage.

        A local tensor is never made global here, nor the reverse. The op that mixes them raises.
        """
        home = self.home
        if home is None or (home.placement is None) != (layout.placement is None):
            return False
        return layout.replicated() is not home

    def remote_tensors(self) -> dict[Tensor, Layout]:
        """The shared tensors that live elsewhere, and the layouts that they would have here."""
        layouts: dict[Tensor, Layout] = {}
        for owner, name, tensor in self.shared:
            layout = tensor._spec.computed.layout
            if self.home is None or not self._is_remote(layout):
                continue
            sbp, recorded = layout.sbp, module_placements.get(owner)
            if recorded and recorded.placement == self.home.placement:
                sbp = recorded.sbps.get(name, sbp)
            fits = len(sbp) == len(self.home.sbp)
            layouts.setdefault(tensor, self.home.with_sbp(sbp) if fits else self.home)
        return layouts

    @functools.cached_property
    def _is_tensor_parallel(self) -> list[bool]:
        """For each mesh axis, whether any of the stage's tensors is split or partial along it."""
        assert self.home is not None
        layouts = {self.copies.get(each, each)._spec.computed.layout for each in self.tensors}
        here = [layout for layout in layouts if layout.placement == self.home.placement]
        return [any(each.sbp[axis] is not B for each in here) for axis in range(len(self.home.sbp))]

    def input_layout(self, tensor: Tensor, rows: int) -> Layout:
        """The layout in which the stage takes `tensor`, which belongs to a batch of `rows`.

        A split is kept if both meshes have the same shape. Along the other mesh axes the rows are
        split, unless the axis is used for tensor parallelism.
        """
        source, home = tensor._spec.layout, self.home
        if home is None or not self._is_remote(source):
            return source
        kept = source.reduced().sbp if source.mesh_shape == home.mesh_shape else home.sbp
        has_rows = tensor._spec.shape[:1] == (rows,)
        axes = zip(kept, home.mesh_shape, self._is_tensor_parallel, strict=True)
        return home.with_sbp(
            [
                split(0)
                if entry is B and has_rows and size > 1 and not is_tensor_parallel
                else entry
                for entry, size, is_tensor_parallel in axes
            ]
        )

    @explicit_transfers(BETWEEN_STAGES)
    def receive(self, op: str, value: Any) -> Any:
        """Move the tensors in `value` to this stage. The first one gives the batch size."""
        tensors, skeleton = pytree.flatten(value)
        rows = next((tensor.shape[0] for tensor in tensors if tensor.ndim), 0)
        moved = [convert(op, tensor, layout=self.input_layout(tensor, rows)) for tensor in tensors]
        # Rebuilding copies the containers, and the module may want to fill in the caller's.
        if all(new is old for new, old in zip(moved, tensors, strict=True)):
            return value
        return pytree.unflatten(skeleton, moved)

    @explicit_transfers(BETWEEN_STAGES)
    def make_copies(self, move: Callable[..., Tensor]) -> None:
        """Copy each remote tensor to this stage with `move(tensor, layout=layout)`."""
        for tensor, layout in self.remote_tensors().items():
            self.copies[tensor] = move(tensor, layout=layout)

    @contextmanager
    def using_copies(self) -> Iterator[None]:
        """Inside the block, the module's attributes hold the copies of its remote tensors."""
        attributes = [each for each in self.shared if each.tensor in self.copies]
        previous = [_Attribute(owner, name, vars(owner)[name]) for owner, name, _ in attributes]
        for owner, name, tensor in attributes:
            vars(owner)[name] = self.copies[tensor]
        try:
            yield
        finally:
            for owner, name, tensor in previous:
                vars(owner)[name] = tensor


def locate_stages(modules: Sequence[Module]) -> list[Stage]:
    """Make a `Stage` of each module. One with no placement runs where its neighbour does."""
    stages = [Stage(module) for module in modules]
    users = Counter(tensor for stage in stages for tensor in stage.tensors)
    for stage in stages:
        stage.locate(users)
    home = next((stage.home for stage in stages if stage.home), None)
    for stage in stages:
        home = stage.home = stage.home or home
    return stages


def check_copies_unwritten(op: str, stages: Sequence[Stage]) -> None:
    if any(version_of(copy) for stage in stages for copy in stage.copies.values()):
        raise RuntimeError(
            f"{op}: a stage wrote to a parameter or buffer that it shares with a stage on another "
            "placement, and only its copy would change. Give each stage its own."
        )


@contextmanager
def checks_deferred(stages: Sequence[Stage]) -> Iterator[None]:
    """Defer the checks of indices and labels to the end of the block.

    Agreeing on each check's result at once would stall all stages.
    """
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
    """Move each tensor that stages share to the first stage that uses it."""
    seen: set[Tensor] = set()
    for stage in locate_stages(modules):
        layouts = {
            tensor: to for tensor, to in stage.remote_tensors().items() if tensor not in seen
        }
        seen.update(stage.tensors)
        if layouts:
            convert_module(op, stage.module, functools.partial(_conversion, op, layouts))


def _conversion(op: str, layouts: dict[Tensor, Layout], name: str, tensor: Tensor) -> Conversion:
    layout = layouts.get(tensor)
    if layout is None:
        return lambda same: same
    return functools.partial(convert, op, layout=zero.storage_layout(tensor._spec, layout))
