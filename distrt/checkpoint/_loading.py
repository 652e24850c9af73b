"""Filling a program's objects from a checkpoint."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, TypeVar

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._core.random import default_generator
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor.mutation import overwrite
from distrt._layout.sbp import P
from distrt._layout.world import world
from distrt.checkpoint import _pretended as pretended
from distrt.checkpoint._agreement import together
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._matching import OP, Fill, Handover, Match
from distrt.checkpoint._reader import Reader

State = TypeVar("State", bound=MutableMapping[Any, Any])


def load(path: PathLike, state: State) -> State:
    """Fill `state` and the random state from the folder `path`. All ranks call it.

    Objects and tensors are filled in place, in the layouts that they have now. `state` gets the
    saved plain values, and is returned. A checkpoint that is damaged or does not fit raises on
    every rank before anything has changed.

    >>> import tempfile
    >>> w = flow.zeros(2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     flow.checkpoint.save(folder, {"w": flow.ones(2), "step": 7})
    ...     flow.checkpoint.load(folder, {"w": w, "step": 0})["step"], w.tolist()
    (7, [1.0, 1.0])
    """
    refuse_while_recording(OP)
    with contextlib.ExitStack() as stack:
        with together(OP, "reading the index") as step:
            folder = path_argument(OP, path)
            if not isinstance(state, MutableMapping):
                raise TypeError(
                    f'{OP}: the state must be a dict, such as {{"model": model}}, not '
                    f"{type(state).__name__}."
                )
            if world.is_pretended and pretended.load_folder(folder, state):
                return state
            reader = stack.enter_context(Reader(OP, folder))
            reader.check_files(range(world.rank, len(reader.index.files), world.size))
            step.report = (reader.index.checksum, str(folder))
        _require_one_checkpoint(step.reports)
        with together(OP, "matching the state"):
            match = Match(folder, reader.index, state)
        with together(OP, "verifying the blocks"):
            for fill in match.new:
                if fill.target._data is not None:
                    _read(reader, fill, fill.target._data)
            for stored, target in match.existing:
                if target._spec.box is not None and target._spec.layout.is_first(P, world.rank):
                    reader.verify(stored, target._spec.box)

        _hand_over_or_undo([item for item in match.handovers if not item.must_wait])
        with together(OP, "filling the tensors"):
            _fill_in_place(reader, match.existing)
        for item in match.handovers:
            if item.must_wait:
                _hand_over(item)
    default_generator._state = reader.index.random.for_rank(world.rank)
    state.update(match.values)
    return state


def _require_one_checkpoint(reports: Sequence[tuple[str, str]]) -> None:
    for rank, (checksum, folder) in enumerate(reports):
        if checksum != reports[0][0]:
            raise RuntimeError(
                f"{OP}: rank 0 finds one checkpoint in {reports[0][1]} and rank {rank} another in "
                f"{folder}. All ranks must name one folder, on a file system that they share."
            )


def _read(reader: Reader, fill: Fill, shard: Array) -> None:
    spec = fill.target._spec
    assert spec.box is not None
    backend = backend_for(spec.layout.device)
    if spec.layout.is_first(P, world.rank):
        reader.fill(fill.stored, spec.box, backend, shard)
    else:
        backend.bind(shard.fill)(0)


def _fill_in_place(reader: Reader, fills: Sequence[Fill]) -> None:
    """Writing to a view may communicate, so a rank whose read has failed goes through them all."""
    errors: list[Exception] = []
    sources: dict[int, str] = {}

    def read(fill: Fill, shard: Array) -> None:
        if errors or sources.get(id(shard)) == fill.stored.name:
            return
        try:
            _read(reader, fill, shard)
        except (OSError, RuntimeError) as error:
            errors.append(error)
        if fill.target._view is None:
            sources[id(shard)] = fill.stored.name

    for fill in fills:
        overwrite(OP, fill.target, functools.partial(read, fill))
    if errors:
        raise errors[0]


def _hand_over(item: Handover) -> None:
    with together(OP, f"loading {item.name!r}"), _blaming(item.name):
        item.owner.hand_over(item.values)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except transport.DivergenceError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"{OP}: {name!r} refuses its saved state. {type(error).__name__}: {error}"
        ) from error


def _hand_over_or_undo(items: Sequence[Handover]) -> None:
    """Only an object knows whether it accepts a state dict, so its refusal undoes the others."""
    for position, item in enumerate(items):
        try:
            _hand_over(item)
        except transport.DivergenceError:
            raise
        except RuntimeError:
            for done in reversed(items[: position + 1]):
                with contextlib.suppress(RuntimeError):
                    _hand_over(done._replace(values=done.before))
            raise
