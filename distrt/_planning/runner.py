"""Runs the script as each planned rank, in a forked process, so that every run starts afresh."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import psutil

from distrt._core.trace import events
from distrt._planning import fake_world
from distrt._planning.devices import PlanError
from distrt._planning.observer import JobConfig, Observation, Observer

#: How long a script that has been stopped gets for its `finally` blocks and exit handlers.
_GRACE_SECONDS = 5
#: Each run may load the script's data anew, so few work at once.
_MOST_AT_ONCE = 2


class ScriptError(PlanError):
    """The script failed, or did not get through its steps."""


class _Stop(BaseException):
    """Stops the script. It is a BaseException, so that `except Exception` does not catch it."""


class _ExchangeRequest(NamedTuple):
    """A run sends its own value, and waits for the values of the runs of `ranks`."""

    value: Any
    ranks: list[int]


def observe(job: JobConfig, script: Callable[[], None], timeout: float) -> list[Observation]:
    """Return one observation for each group of ranks that rank 0's run finds.

    The script runs again only for a group whose figures cannot be derived from an earlier run. Only
    rank 0's output is shown, all of it on standard error.
    """
    wanted, running, results = [0], list[_RankProcess](), dict[int, Observation]()
    #: The values that the runs have sent, by the number of the exchange and then by rank.
    given: defaultdict[int, dict[int, Any]] = defaultdict(dict)
    try:
        while len(results) < len(wanted):
            busy = [run for run in running if run.awaited is None]
            unstarted = wanted[len(results) + len(running) :]
            for rank in unstarted[: max(_MOST_AT_ONCE - len(busy), 0)]:
                busy.append(_RankProcess(job, script, rank, timeout))
                running.append(busy[-1])
            # A process that the script has forked may keep the pipe open after the script's death.
            wait([run.pipe for run in busy], timeout=0.2)
            for run in filter(_RankProcess.has_message, busy):
                message, needed = run.receive(), list[int]()
                if isinstance(message, _ExchangeRequest):
                    given[run.exchanges][run.rank], needed = message
                else:
                    results[run.rank] = message
                    running.remove(run)
                    run.end()
                    if run.rank == 0:
                        needed = message.grouping.leaders
                    if len(results) == len({*wanted, *needed}):
                        known = _by_rank(results)
                        needed = [g[0] for g in results[0].grouping.groups if g[0] not in known]
                wanted += [rank for rank in needed if rank not in wanted]
            for run in running:
                values = given[run.exchanges]
                if run.awaited is not None and run.awaited <= {*values, *results}:
                    run.reply(list(values.values()))
    finally:
        for run in running:
            run.end()
    known = _by_rank(results)
    return [known[group[0]] for group in results[0].grouping.groups]


def _by_rank(results: dict[int, Observation]) -> dict[int, Observation]:
    return {r: seen for each in results.values() for r, seen in each.followers.items()} | results


class _RankProcess:
    """The planner's handle on one forked run."""

    def __init__(
        self, job: JobConfig, script: Callable[[], None], rank: int, timeout: float
    ) -> None:
        self.rank, self.exchanges, self._has_answered = rank, 0, False
        #: The ranks whose values this run is waiting for, or None if it is not waiting.
        self.awaited: set[int] | None = None
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self.pipe, other_end = Pipe()
        _flush()
        pid = os.fork()
        if pid == 0:
            try:
                self.pipe.close()
                _ScriptRunner(job, rank, other_end).run(script)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        other_end.close()
        self._process = psutil.Process(pid)

    def _is_readable_or_dead(self) -> bool:
        return self._process.status() == psutil.STATUS_ZOMBIE or self.pipe.poll()

    def has_message(self) -> bool:
        return self._is_readable_or_dead() or time.monotonic() > self._deadline

    def receive(self) -> Observation | _ExchangeRequest:
        who = "the script" if self.rank == 0 else f"as rank {self.rank}, the script"
        if not self._is_readable_or_dead():
            raise ScriptError(
                f"{who} neither ended nor made its first optimizer steps within "
                f"{self._timeout:g} s. Step a flow.optim.Optimizer, or raise --timeout."
            )
        try:
            message = self.pipe.recv() if self.pipe.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None:
            raise ScriptError(f"{who} was killed, or left by os._exit or exec, before its steps.")
        if isinstance(message, _ExchangeRequest):
            self.exchanges += 1
            self.awaited = set(message.ranks)
            return message
        self._has_answered = True
        if isinstance(message, str):
            raise ScriptError(f"{who} {message}")
        return message

    def reply(self, values: list[Any]) -> None:
        self.awaited, self._deadline = None, time.monotonic() + self._timeout
        # If the run has died meanwhile, `receive` reports that.
        with contextlib.suppress(OSError):
            self.pipe.send(values)

    def end(self) -> None:
        """End the run and every process that its script has started."""
        processes = [self._process, *self._process.children(recursive=True)]
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS if self._has_answered else 0)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self.pipe.close()


class _ScriptRunner:
    """Runs the script in the forked process, and sends back an observation or an error text."""

    def __init__(self, job: JobConfig, rank: int, pipe: Connection) -> None:
        self._pid, self._pipe, self._has_answered = os.getpid(), pipe, False
        if rank != 0:
            nowhere = os.open(os.devnull, os.O_RDWR)
            os.dup2(nowhere, 0)
            os.dup2(nowhere, 2)
        os.dup2(2, 1)
        # Show lines as they are printed, so that none is lost if the process is killed.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        _end_with(os.getppid())
        # The observer's searches for parameters then see only the script's own objects.
        gc.freeze()
        self._observer = Observer(job, self._stop, self._exchange)
        hardware = job.hardware
        gpu = fake_world.Gpu(hardware.name, hardware.memory_bytes) if hardware.gpu else None
        fake_world.begin(job.ranks, rank, job.gpus_per_node, self._observer, gpu=gpu)
        events.listen(self._observer.transferred)

    def run(self, script: Callable[[], None]) -> NoReturn:
        failure = None
        try:
            script()
        except SystemExit as request:
            if isinstance(request.code, int) and request.code:
                failure = f"exited with status {request.code}."
            elif request.code:
                failure = f"exited: {request.code}"
        except KeyboardInterrupt:
            failure = "was interrupted."
        except BaseException as error:
            failure = f"failed.\n{_traceback(error)}"
        if os.getpid() == self._pid:
            self._answer(failure)
            atexit._run_exitfuncs()
        self._leave()

    def _answer(self, failure: str | None) -> None:
        if not self._has_answered:
            answer = failure or self._observer.observation()
            self._has_answered = True
            _flush()
            self._pipe.send(answer)

    def _exchange(self, value: Any, ranks: list[int]) -> list[Any]:
        self._pipe.send(_ExchangeRequest(value, ranks))
        return self._pipe.recv()

    def _stop(self) -> None:
        if self._has_answered or os.getpid() != self._pid:
            # The script has caught the stop, computes on its way out, or has forked.
            self._leave()
        self._answer(None)
        raise _Stop

    def _leave(self) -> NoReturn:
        _flush()
        os._exit(0)


def _end_with(parent: int) -> None:
    """Exit when `parent` does, so that an endless script cannot outlive a killed planner."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _traceback(error: BaseException) -> str:
    """Format the traceback, starting at the script's first frame."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is not vars(sys.modules["__main__"]):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
