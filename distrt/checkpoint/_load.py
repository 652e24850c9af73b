"""`checkpoint.load`: plan the load, verify the blocks, and only then change the program's state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, TypeVar

from distrt import _transport as transport
from distrt._core.random import default_generator
from distrt._core.tasks import refuse_while_recording
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.sbp import P
from distrt._layout.world import world
from distrt.checkpoint._background import wait_for_background_save
from distrt.checkpoint._collective import collective_step
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._filling import fill_in_place, read_item, require_consistent
from distrt.checkpoint._load_plan import OP, LoadPlan, ObjectLoad
from distrt.checkpoint._per_rank import warn_of_shared_states
from distrt.checkpoint._storage import current_storage

State = TypeVar("State", bound=MutableMapping[Any, Any])


@explicit_transfers("saving or loading brings the values to where they are needed")
def load(path: PathLike, state: State) -> State:
    """Load a checkpoint into `state`. All ranks call it.

    The layouts and the number of ranks may differ from those that saved it. A checkpoint that is
    damaged or does not fit raises on every rank before anything has changed. The random state is
    restored too, if `state` names every saved top-level entry that holds a tensor.

    Args:
        path: The checkpoint's folder, on a file system that all ranks share.
        state: A dict like the one that was saved. Its objects and tensors are filled in place, in
            the layouts that they have now. Saved entries that it lacks are added if they are plain
            values, and skipped if they hold tensors.

    Returns:
        `state`, updated with the saved plain values.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        RuntimeError: If the checkpoint is damaged, if its keys, shapes or dtypes do not fit, or if
            entries that share memory were saved with different values.
        TypeError: If `state` is not a dict.

    Example:
        >>> import tempfile
        >>> w = flow.zeros(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     flow.checkpoint.save(folder, {"w": flow.ones(2), "step": 7})
        ...     flow.checkpoint.load(folder, {"w": w, "step": 0})["step"], w.tolist()
        (7, [1.0, 1.0])
    """
    refuse_while_recording(OP)
    wait_for_background_save()
    with contextlib.ExitStack() as stack:
        with collective_step(OP, "reading the index") as step:
            folder = path_argument(OP, path)
            if not isinstance(state, MutableMapping):
                raise TypeError(
                    f'{OP}: the state must be a dict, such as {{"model": model}}, not '
                    f"{type(state).__name__}."
                )
            if current_storage().load_from_memory(folder, state):
                return state
            reader = stack.enter_context(current_storage().open_folder(OP, folder))
            reader.check_files(range(world.rank, len(reader.index.files), world.size))
            step.report = (reader.index.checksum, str(folder))
        _require_one_checkpoint(step.reports)
        with collective_step(OP, "matching the state"):
            plan = LoadPlan(folder, reader.index, state)
        with collective_step(OP, "verifying the blocks"):
            for item in plan.new:
                if item.target._data is not None:
                    read_item(reader, item, item.target._data)
            for stored, target, _ in plan.existing:
                if target._spec.box is not None and target._spec.layout.is_first(P, world.rank):
                    reader.verify(stored, target._spec.box)
        if reader.reads_values:
            for items in plan.aliases():
                require_consistent(reader, items)

        early = [item for item in plan.object_loads if not item.needs_filled_tensors]
        _load_objects_or_roll_back(sorted(early, key=lambda item: item.before is None))
        with collective_step(OP, "filling the tensors"):
            fill_in_place(reader, plan.existing)
        for pending in plan.object_loads:
            if pending.needs_filled_tensors:
                _load_object(pending)
    if plan.is_whole:
        default_generator._state = reader.index.random.for_rank(world.rank)
    state.update(plan.values)
    plan.parameter_names.remember()
    warn_of_shared_states(OP, plan.shared_states)
    return state


def _require_one_checkpoint(reports: Sequence[tuple[str, str]]) -> None:
    for rank, (found, folder) in enumerate(reports):
        if found != reports[0][0]:
            raise RuntimeError(
                f"{OP}: rank 0 finds one checkpoint in {reports[0][1]} and rank {rank} another in "
                f"{folder}. All ranks must name one folder, on a file system that they share."
            )


def _load_object(item: ObjectLoad) -> None:
    with collective_step(OP, f"loading {item.name!r}"), _naming_object(item.name):
        item.adapter.load_state_dict(item.values)


@contextlib.contextmanager
def _naming_object(name: str) -> Iterator[None]:
    try:
        yield
    except transport.DivergenceError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"{OP}: {name!r} refuses its saved state. {type(error).__name__}: {error}"
        ) from error


def _load_objects_or_roll_back(items: Sequence[ObjectLoad]) -> None:
    """Load each object. If one rejects its state dict, restore it and those before it."""
    for position, item in enumerate(items):
        try:
            _load_object(item)
        except transport.DivergenceError:
            raise
        except RuntimeError:
            for done in reversed(items[: position + 1]):
                if done.before is not None:
                    with contextlib.suppress(RuntimeError):
                        _load_object(done._replace(values=done.before))
            raise
