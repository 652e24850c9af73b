"""Bad values that a check has noted on a device, to be raised when a value is next read."""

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

_explanations: dict[int, Explanation] = {}
_SHARE = transport.CollectiveDescriptor("sharing the verdicts of index and label checks")
_LATE = "This check ran earlier, without waiting for its verdict. No optimizer has stepped since."


def register(description: str, explanation: Explanation) -> int:
    """A check's code: never zero, and the same on all ranks."""
    code = digest(description) | 1
    _explanations[code] = explanation
    return code


class ErrorBuffer:
    """One device's rows of (code, least, greatest), each from the first check that failed there.

    There is a row for each rank, which `share` hands round, and a last one that stays private.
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
        """Every rank of the world calls this. It does not wait for the device."""
        if world.size > 1:
            perform(self._share, self._rows, lineage)

    def _gather(self, rows: Array, lineage: int) -> None:
        # A rank that alone has caught an error goes on to step, so it must not pass unnoticed.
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
        error = _explanations[alike[0][0]](min(r[1] for r in alike), max(r[2] for r in alike))
        error.add_note(_LATE)
        raise error


_on_device: dict[Device, ErrorBuffer] = {}


def error_buffer(backend: Backend) -> ErrorBuffer:
    if backend.device not in _on_device:
        _on_device[backend.device] = ErrorBuffer(backend)
    return _on_device[backend.device]


def raise_pending() -> None:
    """Raise what has been noted on this rank's GPUs. It waits for them, and never communicates."""
    if state.defers_checks:
        # The other ranks have yet to hear of it.
        return
    for device, buffer in _on_device.items():
        if device.type != "cpu":
            buffer.raise_pending()


def skip_flag(device: Device) -> Tensor | None:
    """A local 0-d bool on `device`: whether a check has failed and is yet to be raised.

    It is None for the host, which values from a GPU reach only through a read.
    """
    return None if device.type == "cpu" else error_buffer(backend_for(device)).flag()
