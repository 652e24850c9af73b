"""The cache of a graph's recordings, keyed by the signature of a call."""

from __future__ import annotations

import enum
import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np

from distrt import _transport as transport
from distrt._core.state import override
from distrt._core.tensor import Tensor, pytree
from distrt._graph.passes.pipelining import Ranks
from distrt._graph.record.attributes import Attributes
from distrt._graph.record.recording import Recording
from distrt._graph.replay.capture import CapturePools
from distrt._graph.replay.micro_batches import Weighting
from distrt._layout.device import Device
from distrt._layout.dtypes import DType, default_float
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp

#: The least recently used recording is evicted beyond this many.
_MOST_RECORDINGS = 64
_COMPARE = transport.CollectiveDescriptor("nn.Graph: comparing the ranks' local inputs")
_PLAIN = (
    *(
        NoneType,
        EllipsisType,
        numbers.Number,
        np.generic,
        str,
        bytes,
        range,
        enum.Enum,
        pytree.Hole,
    ),
    *(DType, Device, Placement, Sbp, type, FunctionType, BuiltinFunctionType),
)


class RecordingOptions(NamedTuple):
    """Everything that a recording depends on besides the call's arguments."""

    #: The graph and its modules.
    holders: Sequence[Any]
    #: The fields of the thread's state while `build` runs.
    modes: dict[str, Any]
    scales_seeds: bool
    weighting: Weighting
    #: The ranks of a pipeline's stages, if micro-batches are to overlap.
    stages: tuple[Ranks, ...]
    #: The graph's settings for single modules.
    module_settings: Hashable


class RecordingCache:
    """Holds one graph's recordings, and records again when a guard fails."""

    def __init__(self) -> None:
        self.attributes = Attributes()
        self.pools = CapturePools()
        self._entries: dict[Hashable, tuple[Recording, list[object]]] = {}
        #: Whether `build` makes global tensors of local ones, so that all ranks' shapes matter.
        self._depends_on_peer_shapes = False

    def latest(self) -> Recording | None:
        return next(reversed(self._entries.values()))[0] if self._entries else None

    def find(
        self, build: Callable[..., Any], arguments: Any, options: RecordingOptions
    ) -> tuple[Recording, list[Tensor]]:
        """Return the recording for `(args, kwargs)`, made now if necessary, and its inputs.

        A replay of the recording gives a pair: what `build` returns, and the values for
        `attributes.write`.
        """
        while True:
            assigned = self.attributes.read()
            inputs, skeleton = pytree.flatten((arguments, assigned))
            key = self._key(skeleton, inputs, options)
            guards = self.attributes.guards(options.holders)
            recording, seen = self._entries.pop(key, (None, None))
            if recording is None or seen != guards or not recording.is_current():
                recording = None
                self.pools.release()
                run = functools.partial(self._run, build, skeleton, options.holders)
                with override(**options.modes):
                    recording = Recording(
                        run,
                        inputs,
                        self.attributes.scalars(options.holders),
                        options.scales_seeds,
                        options.weighting,
                        options.stages,
                        self.pools,
                    )
                if len(self.attributes.assigned) > len(assigned):
                    continue
                if recording.depends_on_peer_shapes and not self._depends_on_peer_shapes:
                    self._depends_on_peer_shapes = True
                    key = self._key(skeleton, inputs, options)
            self._entries[key] = (recording, guards)
            if len(self._entries) > _MOST_RECORDINGS:
                del self._entries[next(iter(self._entries))]
            return recording, inputs

    def _key(self, skeleton: Any, inputs: Sequence[Tensor], options: RecordingOptions) -> Hashable:
        others = []
        if self._depends_on_peer_shapes:
            own = tuple(tensor._spec.shape for tensor in inputs)
            others = transport.current.gather_objects(transport.world_group(), _COMPARE, own)
        return (
            pytree.frozen(skeleton, _check_plain),
            tuple((tensor._spec.contiguous(), tensor.requires_grad) for tensor in inputs),
            tuple(others),
            tuple(getattr(holder, "training", None) for holder in options.holders),
            tuple(options.modes.values()),
            default_float(),
            options.scales_seeds,
            options.weighting,
            options.stages,
            options.module_settings,
        )

    def _run(
        self, build: Callable[..., Any], skeleton: Any, holders: Sequence[Any], inputs: list[Tensor]
    ) -> Any:
        (args, kwargs), assigned = pytree.unflatten(skeleton, inputs)
        found = self.attributes.dry_run(holders, assigned, lambda: build(*args, **kwargs))
        pytree.frozen(pytree.flatten(found)[1], _check_plain)
        return found


def _check_plain(value: object) -> None:
    """Reject objects that could change, or hold tensors, without the graph noticing."""
    if not isinstance(value, _PLAIN):
        raise TypeError(
            f"nn.Graph: build cannot take or return a {type(value).__name__}. Use tensors and "
            "plain values, also inside lists, tuples, dicts and dataclasses. Assign modules to the "
            "graph."
        )
