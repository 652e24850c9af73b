"""Errors of bounds checks that are recorded on the device, and raised when a value is next read.

Reading the result of a check at once would make the host wait for the GPU, or one pipeline stage
for the others. Optimizers skip their step while an error is pending (`skip_flag`).
"""

from __future__ import annotations

from collections.abc import Callable

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, wrap
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.digest import digest
from distrt._layout.layout import local_layout
from distrt._layout.spec import make_spec
from distrt._layout.world import world

#: Makes a check's error from the least and the greatest value that it refused.
Explanation = Callable[[int, int], Exception]

_SHARE = transport.CollectiveDescriptor("sharing the verdicts of index and label checks")
_LATE = "This check ran earlier, without waiting for its verdict. No optimizer has stepped since."


class _Registry:
    """The checks and the error buffers of this process."""

    def __init__(self) -> None:
        #: By the code that `register` gave the check.
        self.explanations: dict[int, Explanation] = {}
        self.buffers: dict[Device, ErrorBuffer] = {}


_registry = _Registry()


def register(description: str, explanation: Explanation) -> int:
    """Register a check, and return its code, which is never zero and is the same on all ranks."""
    code = digest(description) | 1
    _registry.explanations[code] = explanation
    return code


def forget_buffers() -> object:
    """Start afresh, in a fork. Returns what was dropped, which the fork must not free."""
    dropped, _registry.buffers = _registry.buffers, {}
    return dropped


class ErrorBuffer:
    """The failed checks of one device, as rows of (code, least bad value, greatest bad value).

    Each rank has a row, which `share` gathers on all ranks. A last row is for checks of values that
    need no sharing. A row keeps only its first failure.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rows = backend.empty((world.size + 1, 3), dtypes.int64)
        self._clear = backend.bind(lambda: self._rows.fill(0))
        self._clear()
        self.shared_row, self.private_row = self._rows[world.rank], self._rows[-1]
        self._raised = 0
        self._share = Task("share checks", backend.bind(self._gather), Effect.ALWAYS)
        self._any = Task("any check failed", backend.bind(lambda rows: rows.any()))

    def share(self, lineage: int = 0) -> None:
        """All-gather the ranks' rows. Every rank calls this. It does not wait for the device."""
        if world.size > 1:
            perform(self._share, self._rows, lineage)

    def _gather(self, rows: Array, lineage: int) -> None:
        # A rank that has raised an error alone has cleared it, and would not skip its step as the
        # others do. Counting the errors into the lineage reports that as a divergence.
        lineage = hash((lineage, self._raised))
        group, counts = transport.world_group(), [3] * world.size
        own = self.shared_row.copy()
        transport.current.all_gather(group, _SHARE, lineage, self._backend, own, rows[:-1], counts)

    def flag(self) -> Tensor:
        spec = make_spec((), dtypes.bool_, local_layout(self._backend.device))
        return wrap(perform(self._any, self._rows), spec)

    def discard(self) -> None:
        self._clear()

    def raise_pending(self) -> None:
        if not self._backend.has_values(self._rows):
            return
        rows = self._backend.to_host(self._rows).tolist()
        failed = [row for row in rows if row[0]]
        if not failed:
            return
        self._clear()
        self._raised += any(row[0] for row in rows[:-1])
        alike = [row for row in failed if row[0] == failed[0][0]]
        error = _registry.explanations[alike[0][0]](
            min(r[1] for r in alike), max(r[2] for r in alike)
        )
        error.add_note(_LATE)
        raise error


def error_buffer(backend: Backend) -> ErrorBuffer:
    if backend.device not in _registry.buffers:
        _registry.buffers[backend.device] = ErrorBuffer(backend)
    return _registry.buffers[backend.device]


def raise_pending() -> None:
    """Raise any error recorded on this rank's GPUs. It waits for them, and never communicates."""
    if state.defers_checks:
        # The rows have not been shared yet, so this rank would raise alone.
        return
    for device, buffer in _registry.buffers.items():
        if device.type != "cpu":
            buffer.raise_pending()


def skip_flag(device: Device) -> Tensor | None:
    """Return a local 0-d bool on `device` that says whether an error is pending there.

    Returns None for the CPU: values from a GPU reach it only through a read, which raises.
    """
    return None if device.type == "cpu" else error_buffer(backend_for(device)).flag()
