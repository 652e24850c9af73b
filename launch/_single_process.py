"""Helpers for the commands that import distrt in one process, instead of starting ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: The variables by which distrt would take this process for a rank of a job.
_JOB_VARIABLES = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_",
    "SLURM_STEP_",
    "DISTRT_OWNER",
    "DISTRT_REPORT_DIR",
    "WORLD_SIZE",
)


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Hide the job's variables, so that distrt imported here has one rank and loads no MPI."""
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_JOB_VARIABLES)
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def print_result(text: str) -> None:
    """Print `text`, whatever stdout's encoding is, and ignore a closed pipe."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
