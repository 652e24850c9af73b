"""Runs the script as one rank of one of the runs that are compared."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from distrt._core import tasks
from distrt._core.trace import calls
from distrt._layout.world import world
from distrt._transport.watchdog.control import flush_output
from distrt._verification.observer import Observer
from distrt._verification.perturbation import Errors, Perturbation
from distrt._verification.records import Record, Writer
from distrt._verification.seeds import fix_seeds
from distrt._verification.steps import Steps
from distrt.checkpoint._storage import ScratchStorage, use_storage
from distrt.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class _Stop(BaseException):
    """Stops the script. It is a BaseException, so that `except Exception` does not catch it."""


def run(
    script: Callable[[], None], folder: Path, steps: int, perturbation: Perturbation | None
) -> None:
    """Run `script` for at most `steps` steps, and write the records and its saves into `folder`."""
    writer, has_stopped = Writer(folder, world.rank), False

    def write(record: Record) -> None:
        writer.write(record)
        if perturbation is not None and writer.count >= perturbation.most_records:
            _leave()

    def step_ended(number: int, is_last: bool) -> None:
        nonlocal has_stopped
        if has_stopped:
            # The script has caught the stop, and gone on.
            _leave()
        writer.write(number)
        if is_last:
            has_stopped = True
            writer.close()
            raise _Stop

    observer = Observer(write, Steps(steps, step_ended))
    register_optimizer_step_pre_hook(observer.before_step)
    register_optimizer_step_post_hook(observer.after_step)
    fix_seeds(world.rank)
    use_storage(ScratchStorage(folder))
    if perturbation is not None:
        tasks.replacement.kernel_for = Errors(perturbation).kernel_for
    # A forked process, such as a loader's worker, is no rank.
    os.register_at_fork(after_in_child=calls.stop_listening)
    os.register_at_fork(after_in_child=writer.close)
    calls.listen(observer.began)
    try:
        script()
    finally:
        calls.stop_listening()
        if has_stopped:
            _leave()


def _leave() -> NoReturn:
    """End the rank as usual, but without waiting for the script's threads."""
    atexit._run_exitfuncs()
    flush_output()
    os._exit(0)
