"""Runs the script as one rank of one of the runs that are compared."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from distrt._core import tasks
from distrt._core.hook_tables import Hook
from distrt._core.optimizers import global_hooks
from distrt._core.trace import calls
from distrt._layout.world import world
from distrt._transport.watchdog.control import flush_output
from distrt._transport.watchdog.handshake import DivergenceError
from distrt._verification.files import redirect_saves
from distrt._verification.observer import Observer
from distrt._verification.perturbation import Errors, Perturbation
from distrt._verification.records import Divergence, Record, StepEnd, Writer
from distrt._verification.seeds import fix_seeds
from distrt._verification.steps import Steps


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

    def step_ended(end: StepEnd, is_last: bool) -> None:
        nonlocal has_stopped
        if has_stopped:
            # The script has caught the stop, and gone on.
            _leave()
        writer.write(end)
        if is_last:
            has_stopped = True
            writer.close()
            raise _Stop

    counter = Steps(steps, step_ended)
    observer = Observer(write, counter)
    hooks = [
        global_hooks.add("step_pre", Hook(observer.before_step)),
        global_hooks.add("step_post", Hook(observer.after_step)),
        global_hooks.add("scaled_step", Hook(counter.scaler_will_step)),
    ]

    def detach() -> None:
        """A forked process, such as a loader's worker or a trial of `auto.search`, is no rank."""
        calls.stop_listening()
        writer.close()
        tasks.replacement.kernel_for = None
        for hook in hooks:
            hook.remove()

    os.register_at_fork(after_in_child=detach)
    fix_seeds(world.rank)
    redirect_saves(folder)
    if perturbation is not None:
        tasks.replacement.kernel_for = Errors(perturbation).kernel_for
    calls.listen(observer.began)
    try:
        script()
    except DivergenceError:
        writer.write(Divergence())
        raise
    finally:
        calls.stop_listening()
        if has_stopped:
            _leave()


def _leave() -> NoReturn:
    """End the rank as usual, but without waiting for the script's threads."""
    atexit._run_exitfuncs()
    flush_output()
    os._exit(0)
