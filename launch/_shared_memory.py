"""Removes the files that a rank's communication libraries leave in /dev/shm.

A library removes its files only when it shuts down in good order, and their names do not say which
job made them. So the files that a rank has mapped are noted while it runs. A file that the script
itself keeps in /dev/shm, such as a dataset, is never among them.
"""

import contextlib
import os
import re
import time
from pathlib import Path

# In the report folder. `import distrt` copies its memory map there as soon as MPI has started.
_NOTES = "mapped.txt"
_LIBRARY_FILE = re.compile(
    rb"/dev/shm/(?:mpich_(?:shm|vci|shar)_|Intel_MPI_|(?:vader|sm)_segment\.|osc_(?:sm|rdma)\."
    rb"|open_mpi\.|ucx_shm_|psm[23]_shm|nccl-)[^/\s]+$",
    re.MULTILINE,
)


def has_changed_lately() -> bool:
    """Whether a rank may have mapped a new file. This costs far less than `note`."""
    try:
        return time.time() - os.stat("/dev/shm").st_mtime < 5
    except OSError:
        return False


def note(pid: int, reports: Path) -> None:
    """Note the libraries' files that this process has mapped now."""
    new = _named_in(Path(f"/proc/{pid}/maps")) - _named_in(reports / _NOTES)
    with contextlib.suppress(OSError), open(reports / _NOTES, "ab") as notes:
        notes.writelines(path + b"\n" for path in new)


def remove_noted(reports: Path) -> None:
    for path in _named_in(reports / _NOTES):
        with contextlib.suppress(OSError):  # the ranks of a host share most of them
            os.unlink(path)


def _named_in(file: Path) -> set[bytes]:
    try:
        return set(_LIBRARY_FILE.findall(file.read_bytes()))
    except OSError:
        return set()
