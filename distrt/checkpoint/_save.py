"""`checkpoint.save`: collect the state, and have it written now or in the background."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distrt._core.dispatch import deferred_errors
from distrt._core.random import default_generator
from distrt._core.tasks import refuse_while_recording
from distrt._core.trace.origins import explicit_transfers
from distrt.checkpoint import _background as background
from distrt.checkpoint._background import SaveHandle
from distrt.checkpoint._collective import collective_step, find_ties, require_same_tensors
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._parameter_names import describe_optimizers
from distrt.checkpoint._per_rank import StateEncoder, warn_of_differences
from distrt.checkpoint._random_state import RandomState
from distrt.checkpoint._save_plan import OP, SavePlan
from distrt.checkpoint._storage import current_storage
from distrt.checkpoint._writer import Writer


@explicit_transfers("saving or loading brings the values to where they are needed")
def save(path: PathLike, state: Mapping[Any, Any], wait: bool = True) -> SaveHandle | None:
    """Save `state` and the random state as a checkpoint. All ranks call it.

    Each rank writes its own shards of global tensors. Local tensors and plain values are taken
    from rank 0, with a warning if they differ on another rank. The states of generators and of
    local loaders are kept for each rank. A checkpoint that is already in the folder stays loadable
    until the new one is complete.

    Args:
        path: A folder on a file system that all ranks share. It is created if it is missing.
        state: A dict of tensors, plain values and objects that have a `state_dict()`, such as
            modules, optimizers and loaders. They may be nested in dicts, lists and tuples.
        wait: If False, return once each rank has copied what it writes into host memory, and write
            in the background. The next save, a load and the end of the job wait for that.

    Returns:
        None, or with `wait=False` a handle, whose `wait()` raises any error in writing.

    Raises:
        TypeError: If `state` is not a dict, or holds a value that cannot be stored.
        RuntimeError: If the ranks pass different tensors or see different folders, if the folder
            holds other files and no checkpoint, or if another job is saving into it.
        OSError: If writing fails on any rank. Like the others, it is raised on every rank.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     flow.checkpoint.save(folder, {"model": flow.nn.Linear(2, 3), "step": 7})
        ...     flow.checkpoint.exists(folder)
        True
    """
    refuse_while_recording(OP)
    deferred_errors.raise_pending()
    background.wait_for_background_save()
    with collective_step(OP, "collecting the state") as step:
        folder = path_argument(OP, path)
        if not isinstance(state, Mapping):
            raise TypeError(
                f'{OP}: the state must be a dict, such as {{"model": model}}, not '
                f"{type(state).__name__}."
            )
        encoder = StateEncoder(OP)
        members = encoder.members("state", dict(state))
        members |= encoder.by_keys("optimizers", describe_optimizers(dict(state)))
        step.report = default_generator._state
    if current_storage().save_in_memory(folder, state):
        return None if wait else SaveHandle()
    folder = current_storage().destination(folder)
    require_same_tensors(OP, encoder.tensors)
    per_rank, differing = encoder.compare_ranks(members["state"])
    ties = find_ties(OP, encoder.tensors)
    members |= per_rank | {"random": RandomState.of(step.reports)._asdict(), "ties": ties}
    plan = SavePlan({name: t for name, t in encoder.tensors.items() if name not in ties})
    blocks, handle = plan.own_blocks(encoder.tensors), None
    if wait:
        Writer(folder, plan, members).run(blocks)
    else:
        # The program may change its working directory meanwhile.
        handle = background.start(Writer(folder.absolute(), plan, members), blocks)
    warn_of_differences(OP, differing)
    return handle
