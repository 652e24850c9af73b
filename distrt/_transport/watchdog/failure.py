"""Ends a failed job with a single report, even if several ranks fail at once.

Under `distrt run` a rank writes its report to a file for the launcher. Under a plain mpiexec the
failing ranks elect one of them to print it.
"""

import contextlib
import json
import os
import time
from typing import NoReturn

from distrt._layout.world import world
from distrt._transport.connection import link
from distrt._transport.watchdog.control import control, flush_output
from distrt._transport.watchdog.status import tabulate

#: How long a rank waits for claims that other ranks made at the same moment.
_ELECTION_SECONDS = 0.15
#: How long the elected rank has to end the job before this one does.
_REPORTER_SECONDS = 10.0
#: mpiexec drops the output that it has not forwarded when the job is aborted.
_FORWARDING_SECONDS = 0.25
#: The original `os._exit`. Under a plain mpiexec, shutdown.py replaces that with one that tells the
#: other ranks.
exit_now = os._exit


def write_report(name: str, text: str) -> bool:
    """Atomically write a file for the launcher. Returns whether that worked."""
    if link.report_dir is None:
        return False
    draft = link.report_dir / f".{name}.draft"
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(link.report_dir / name)
    except OSError:
        return False
    return True


def remove_report(name: str) -> None:
    if link.report_dir is not None:
        with contextlib.suppress(OSError):
            (link.report_dir / name).unlink()


def report_failure(text: str, status: int) -> bool:
    """Tell the launcher why this rank is ending the job. Returns False without a launcher."""
    report = {"rank": world.rank, "time": time.time(), "status": status, "text": text}
    return write_report(_failure_file(), json.dumps(report))


def failure_is_reported() -> bool:
    """Whether the launcher's wrapper of the script has reported an exit status of this rank."""
    return link.report_dir is not None and (link.report_dir / _failure_file()).exists()


def _failure_file() -> str:
    return f"failure-{world.rank}.json"


def say(text: str) -> None:
    """Print to the real standard error, in one piece, whatever has captured `sys.stderr`."""
    flush_output()
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(f"{text.rstrip()}\n".encode(errors="backslashreplace"))


def elect_reporter() -> None:
    """Return promptly on one of the ranks that fail together. The rest wait to be aborted."""
    if not control.is_open or world.rank in control.claims:
        return
    control.serve()
    if not control.claims:
        control.claim()
        control.serve_for(_ELECTION_SECONDS)
    if min(control.claims) != world.rank:
        control.serve_for(_REPORTER_SECONDS)
        control.claims.add(world.rank)


def announce(text: str) -> None:
    """Print the final report, unless another rank prints its own first."""
    elect_reporter()
    say(text)
    time.sleep(_FORWARDING_SECONDS)


def end_job(text: str, status: int = 1) -> NoReturn:
    """Report `text` and end all ranks."""
    flush_output()
    if report_failure(text, status):
        exit_now(status)
    try:
        announce(text)
    finally:
        if link.mpi is not None:
            link.mpi.COMM_WORLD.Abort(status)
        exit_now(status)


def end_stuck_job(headline: str, remedy: str, *, stacks: bool = False) -> NoReturn:
    """End the job with a report of what every rank is doing."""
    elect_reporter()
    end_job(f"distrt: {headline}.\n{tabulate(control.survey(), stacks=stacks)}\n{remedy}\n")
