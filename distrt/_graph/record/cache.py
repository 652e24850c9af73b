"""The cache of a graph's recordings, keyed by the signature of a call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, EllipsisType, FunctionType
from typing import Any, NamedTuple

from distrt import _transport as transport
from distrt._core.state import override
from distrt._core.tensor import Tensor, pytree
from distrt._graph.passes.pipelining import Ranks
from distrt._graph.record.attributes import Attributes
from distrt._graph.record.bridged import Bridged
from distrt._graph.record.packing import pack, unpack
from distrt._graph.record.python_values import PythonValues
from distrt._graph.record.recording import Recording
from distrt._graph.record.snapshot import IMMUTABLE
from distrt._graph.replay.capture import CapturePools
from distrt._graph.replay.micro_batches import Weighting
from distrt._layout.dtypes import default_float
from distrt._layout.spec import Spec

#: The least recently used recording is evicted beyond this many.
_MOST_RECORDINGS = 64
_COMPARE = transport.CollectiveDescriptor("nn.Graph: comparing the ranks' local inputs")
_PLAIN = (*IMMUTABLE, EllipsisType, pytree.Hole, type, FunctionType, BuiltinFunctionType)
#: A graph warns when this many calls in a row have recorded again for the same tensor inputs.
_REPEATS_WORTH_A_WARNING = 4


class RecordingOptions(NamedTuple):
    """Everything that a recording depends on besides the call's arguments."""

    #: The graph, its modules, and the PyTorch modules behind them.
    holders: Sequence[Any]
    #: The first module that runs PyTorch code, if there is one.
    bridge: Bridged | None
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
        #: Whether `build` writes to an input that is not contiguous, so that its strides matter.
        self._depends_on_strides = False
        self._values = PythonValues()
        #: The latest call's input specs and changed value, and how many calls in a row have had the
        #: same ones and have recorded.
        self._latest: object = None
        self._repeats = 0
        self._has_recorded = False

    def latest(self) -> Recording | None:
        return next(reversed(self._entries.values()))[0] if self._entries else None

    def find(
        self, build: Callable[..., Any], batches: Sequence[Any], options: RecordingOptions
    ) -> list[tuple[Recording, list[Tensor]]]:
        """Return the recording, made now if necessary, and the inputs for each `(args, kwargs)`.

        A replay of a recording gives a pair: what `build` returns, and the values for
        `attributes.write`. Both are packed.
        """
        if self._values.update(options.holders, self.attributes.assigned_ids()):
            self._entries.clear()
        self._has_recorded = False
        runs = [self._find(build, arguments, options) for arguments in batches]
        if any(r.needs_correction for r, _ in runs) and not all(r.samples for r, _ in runs):
            # One correction cannot serve the gradients of other losses too.
            options = options._replace(weighting=Weighting.ROWS)
            runs = [self._find(build, arguments, options) for arguments in batches]
        self._warn_of_repeats([tensor._spec for tensor in runs[0][1]])
        return runs

    def _warn_of_repeats(self, specs: object) -> None:
        previous, self._latest = self._latest, (specs, self._values.changed)
        earlier = self._repeats if previous == self._latest else 0
        self._repeats = earlier + 1 if self._has_recorded else 0
        if self._repeats == _REPEATS_WORTH_A_WARNING:
            cause = self._values.changed or "a plain argument, or a tensor that the graph holds,"
            warnings.warn(
                f"nn.Graph: {cause} changes at every call, so every call records build again, "
                "which is slower than eager mode. Pass the value as a tensor argument, or keep it "
                "in a tensor and write to that in place.",
                stacklevel=5,
            )

    def _find(
        self, build: Callable[..., Any], arguments: Any, options: RecordingOptions
    ) -> tuple[Recording, list[Tensor]]:
        # A replay works on copies of its inputs. If that would hide a write from an alias, such as
        # a buffer, the recording refers to the input itself, as it does to that buffer.
        bound: list[Tensor] = []
        while True:
            assigned = self.attributes.read()
            if assigned and options.bridge is not None:
                assigned = options.bridge._import_tensors(assigned, are_wrapped=True)
                self.attributes.write(assigned)
            tensors, skeleton = pytree.flatten((arguments, pack(assigned)))
            fixed = [x if any(x is each for each in bound) else None for x in tensors]
            inputs = [x for x, given in zip(tensors, fixed, strict=True) if given is None]
            key = self._key(skeleton, fixed, inputs, options)
            # The entry keeps the bound tensors alive, since its key has their ids.
            guards = [*self.attributes.guards(options.holders), *bound]
            recording, seen = self._entries.pop(key, (None, None))
            if recording is None or seen != guards or not recording.is_current():
                recording = None
                self.pools.release()
                run = functools.partial(self._run, build, skeleton, fixed, options.holders)
                recording = self._record(run, inputs, options)
                if recording.depends_on_peer_shapes and not self._depends_on_peer_shapes:
                    self._depends_on_peer_shapes = True
                    key = self._key(skeleton, fixed, inputs, options)
            if not self._depends_on_strides and recording.writes_to_strided(inputs):
                self._depends_on_strides = True
                continue
            if len(self.attributes.assigned) > len(assigned):
                continue
            self._entries[key] = (recording, guards)
            if len(self._entries) > _MOST_RECORDINGS:
                del self._entries[next(iter(self._entries))]
            if not (aliases := recording.hidden_aliases(inputs)):
                return recording, inputs
            bound += aliases

    def _input_specs(self, inputs: Sequence[Tensor]) -> list[Spec]:
        return [x._spec if self._depends_on_strides else x._spec.contiguous() for x in inputs]

    def _record(
        self, run: Callable[..., Any], inputs: list[Tensor], options: RecordingOptions
    ) -> Recording:
        self._has_recorded = True
        try:
            with override(**options.modes):
                recording = Recording(
                    run,
                    inputs,
                    self._input_specs(inputs),
                    self.attributes.scalars(options.holders),
                    options.scales_seeds,
                    options.weighting,
                    options.stages,
                    self.pools,
                )
        finally:
            stored = self._values.accept_changes(self.attributes.assigned_ids())
        if stored is not None:
            warnings.warn(
                f"nn.Graph: build stores a tensor in {stored}, which replays do not repeat. Assign "
                "it to an attribute of a module, write to a buffer in place, or return it.",
                stacklevel=7,
            )
        return recording

    def _key(
        self,
        skeleton: Any,
        fixed: Sequence[Tensor | None],
        inputs: Sequence[Tensor],
        options: RecordingOptions,
    ) -> Hashable:
        others = []
        if self._depends_on_peer_shapes:
            own = tuple(tensor._spec.shape for tensor in inputs)
            others = transport.current.gather_objects(transport.world_group(), _COMPARE, own)
        return (
            pytree.frozen(skeleton, _check_plain),
            tuple(map(id, fixed)),
            tuple(self._input_specs(inputs)),
            tuple(tensor.requires_grad for tensor in inputs),
            tuple(others),
            tuple(getattr(holder, "training", None) for holder in options.holders),
            tuple(options.modes.values()),
            default_float(),
            options.scales_seeds,
            options.weighting,
            options.stages,
            options.module_settings,
            None if options.bridge is None else options.bridge._pytorch_modes(),
            self._values.key,
        )

    def _run(
        self,
        build: Callable[..., Any],
        skeleton: Any,
        fixed: Sequence[Tensor | None],
        holders: Sequence[Any],
        inputs: list[Tensor],
    ) -> Any:
        copies = iter(inputs)
        tensors = [next(copies) if tensor is None else tensor for tensor in fixed]
        (args, kwargs), assigned = pytree.unflatten(skeleton, tensors)
        with self._values.warning_of_draws():
            run = functools.partial(build, *args, **kwargs)
            found = pack(self.attributes.dry_run(holders, unpack(assigned), run))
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
