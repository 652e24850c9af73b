"""How a rank leaves the job: at the end of its script, by `sys.exit` or by an exception.

A rank that ends normally waits for the others, and meanwhile tells any rank that waits for it that
it has exited. A rank that fails ends the whole job with a report.
"""

import atexit
import builtins
import contextlib
import dis
import faulthandler
import io
import math
import os
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import Any, NoReturn

import numpy as np

from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.collectives import channels, point_to_point, routing
from distrt._transport.connection import FINISHED, HEADER, IN_TRANSFER, link
from distrt._transport.watchdog.control import control, flush_output
from distrt._transport.watchdog.failure import (
    announce,
    end_job,
    exit_now,
    failure_is_reported,
    report_failure,
)
from distrt._transport.watchdog.status import Status, script_frame, tabulate, user_line
from distrt._transport.watchdog.waiting import pause

#: How long a rank that exits with an error waits for the others to do the same.
_FAILED_EXIT_SECONDS = 1.0
#: A peer that has not exited after this long may be waiting for a collective that this rank left
#: unfinished.
_LATE_PEER_SECONDS = 0.2


class _Exit(SystemExit):
    """A SystemExit that records when it ends the process. Python gives atexit no exit status."""

    #: The instance that is ending the process.
    final: "_Exit | None" = None
    line = ("", "")

    def __getattribute__(self, name: str) -> Any:
        # Only the interpreter itself reads the code with no Python frame left on the stack.
        if name == "code" and sys._getframe().f_back is None:
            _Exit.final = self
            _stop_others_waiting_for_threads(self)
        return super().__getattribute__(name)

    @property
    def status(self) -> int:
        if self.code is None:
            return 0
        return self.code % 256 if isinstance(self.code, int) else 1


def _exit(code: object = None, /) -> NoReturn:
    """Exit by raising SystemExit(code)."""
    request = _Exit() if code is None else _Exit(code)
    request.line = user_line(sys._getframe())
    raise request


def _stop_others_waiting_for_threads(request: _Exit) -> None:
    """Mark this rank as exited now: atexit runs only after all threads end, perhaps never."""
    code = SystemExit.__getattribute__(request, "code")
    if code and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        control.status = Status(f"has exited with {code!r}, but a thread runs on", *request.line)
        control.exited = True


def _exit_at_once(status: int) -> NoReturn:
    """Replaces `os._exit`, after which mpiexec silently kills the other ranks, even on status 0."""
    try:
        if (mpi := link.mpi) is not None:
            ending = Status(f"has called os._exit({status})", *user_line(sys._getframe()))
            is_free = link.refusal is None and threading.current_thread() is threading.main_thread()
            if is_free and _leave(ending, failed=True):
                mpi.Finalize()
            else:
                end_job(_left_early(ending), status % 256 or 1)
    finally:
        exit_now(status)


def _left_early(status: Status) -> str:
    return f"distrt: a rank left the job early.\n{tabulate({world.rank: status})}\n"


def _how_it_ended(script: FrameType | None) -> Status:
    """Tell a normal end from an exception by the last instruction of the script's frame."""
    if script is None or dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
        return Status("has reached the end of its program", *user_line(script))
    return Status("has left through SystemExit or another exception", *user_line(script))


def preserve_output() -> None:
    """Flush output line by line, and print the stack after a crash.

    A rank may be killed at any moment, and its output is merged with the other ranks'.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):
                stream.reconfigure(line_buffering=True, write_through=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)


def report_uncaught_exceptions() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if link.mpi is None and link.report_dir is None:
            previous(kind, error, trace)
            return
        text = "".join(traceback.format_exception(kind, error, trace))
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        end_job(f"distrt: rank {world.rank} raised an exception:\n{text}", status)

    sys.excepthook = hook


def leave_at_exit(*, finalize: bool) -> None:
    """Install the hooks that run `_leave` before MPI ends. `finalize`: distrt must end it."""
    mpi = link.mpi
    sys.exit = _exit
    for name in ("exit", "quit"):
        if hasattr(builtins, name):
            setattr(builtins, name, _exit)
    if link.report_dir is None:
        os._exit = _exit_at_once
    atexit.register(_on_exit, finalize, script_frame(sys._getframe()))
    # MPI_Finalize begins by deleting the attributes of COMM_SELF.
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _on_finalize())
    mpi.COMM_SELF.Set_attr(key, True)


def _on_finalize() -> None:
    if link.mpi is not None:
        _leave(Status("has called MPI.Finalize()", *user_line(sys._getframe())))


def _on_exit(finalize: bool, script: FrameType | None) -> None:
    mpi = link.mpi
    if mpi is None:
        return
    final = _Exit.final
    code = final.status if final else 0
    if final is None:
        status = _how_it_ended(script)
    else:
        status = Status(f"has exited with status {code}", *final.line)
    try:
        left = _leave(status, failed=code != 0)
    except KeyboardInterrupt:
        end_job(f"distrt: rank {world.rank} was interrupted while it waited to exit.", 130)
    except SystemExit:
        end_job(f"distrt: rank {world.rank} was stopped while it waited to exit.")
    if not left:
        _abandon_job(status, code, finalize)
    elif finalize:
        mpi.Finalize()


def _abandon_job(status: Status, code: int, finalize: bool) -> None:
    """End the job once Python has run the other exit handlers and closed its files."""
    from mpi4py.run import set_abort_status

    text = _left_early(status)
    reported = failure_is_reported() or report_failure(text, code)
    if not reported:
        announce(text)
    # Otherwise mpi4py would finalise MPI, which waits for the other ranks.
    if not (reported and finalize):
        set_abort_status(code)
    # Freeing GPU memory would wait for a kernel whose peers are about to be killed.
    routing.close()
    link.mpi, link.refusal = None, FINISHED


def _await_gpu() -> None:
    """Finish this rank's NCCL calls, since the peers' kernels depend on them and their buffers."""
    try:
        routing.await_nccl()
    except RuntimeError as error:
        end_job(f"distrt: the last transfer of rank {world.rank} failed on its GPU: {error}")


def _leave(status: Status, *, failed: bool = False) -> bool:
    """Wait until every rank is exiting, and close the connection. Returns False on giving up.

    There is a time limit only if this rank `failed`, because another rank may work alone for hours.
    """
    if not failed and link.refusal is None:
        _await_gpu()
    control.stop_watchdog()
    channels.stop_thread()
    if failed or link.refusal is not None:
        # This rank will do no more for its unfinished collectives.
        link.background.clear()
    flush_output()
    control.status = status
    # A failed rank does not count as exited yet, so that it reports its own failure before another
    # rank reports a divergence.
    control.exited = not failed
    sent = np.array(link.sent[HEADER], np.int64)
    addressed = np.empty_like(sent)
    request = link.comm.Ialltoall(sent, addressed)
    limit = _FAILED_EXIT_SECONDS if failed else math.inf
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > limit:
            link.abandoned.append((request, sent, addressed))
            return False
        control.serve()
        if link.background and waited > _LATE_PEER_SECONDS:
            channels.progress()
        pause(waited)
    # A rank that was interrupted has requests outstanding, which can be neither freed nor awaited.
    orderly = link.refusal is not IN_TRANSFER
    unread = [
        peer
        for peer in range(world.size)
        if addressed[peer] > link.received[HEADER][peer] or peer in point_to_point.mailbox.announced
    ]
    if unread and orderly and not failed:
        end_job(
            f"distrt: the ranks have diverged: rank {world.rank} exited without receiving what "
            f"{name_ranks(unread)} sent to it. Every flow.comm.send needs a flow.comm.recv."
        )
    control.close()
    channels.close()
    routing.close()
    if orderly:
        for persistent in link.persistent:
            persistent.Free()
    link.mpi, link.refusal = None, FINISHED
    return True
