"""A thin wrapper around NCCL. Calls are queued on the current stream, and none waits for it."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda.events import is_complete

#: The first version with bfloat16, as NCCL numbers it.
_OLDEST = 21000
_CLOSING_SECONDS = 10.0
#: The dtypes that NCCL sums, with its names for the type and the operation. It has no int16.
_SUMS = {
    "float16": ("NCCL_FLOAT16", "NCCL_SUM"),
    "bfloat16": ("NCCL_BFLOAT16", "NCCL_SUM"),
    "float32": ("NCCL_FLOAT32", "NCCL_SUM"),
    "float64": ("NCCL_FLOAT64", "NCCL_SUM"),
    "int8": ("NCCL_INT8", "NCCL_SUM"),
    "uint8": ("NCCL_UINT8", "NCCL_SUM"),
    "int32": ("NCCL_INT32", "NCCL_SUM"),
    "int64": ("NCCL_INT64", "NCCL_SUM"),
    "bool": ("NCCL_UINT8", "NCCL_MAX"),
}


class _Communicators:
    """This process's NCCL state."""

    def __init__(self) -> None:
        #: CuPy's communicator objects, which `close` aborts.
        self.open: list[Any] = []
        #: By GPU: the communicator and the stream of the latest call, and an event after it.
        self.latest: dict[int, tuple[Communicator, int, Any]] = {}


_state = _Communicators()


def load() -> Any:
    """CuPy's NCCL module. Raises ImportError, with the reason, if it cannot be used."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = importlib.import_module("cupy.cuda.nccl")
        version = module.get_version() if module.available else None
    except (RuntimeError, OSError) as error:
        raise ImportError(str(error)) from error
    if version is None:
        raise ImportError("CuPy finds no libnccl: install nvidia-nccl-cu12 or nvidia-nccl-cu13")
    if version < _OLDEST:
        raise ImportError(f"its version, {version}, has no bfloat16")
    return module


def gpu_name(xp: Any, index: int) -> str:
    """A name for a GPU that is the same in every process, whatever CUDA_VISIBLE_DEVICES says.

    The MIG instances of one GPU have one name, since NCCL cannot join them either.
    """
    return f"{os.uname().nodename} {xp.cuda.Device(index).pci_bus_id}"


class Communicator:
    """An NCCL communicator. Creating one blocks until all `size` members have done so.

    Peers and roots are given as positions in the group.
    """

    def __init__(self, xp: Any, size: int, unique_id: bytes, position: int) -> None:
        self._xp, self._cuda, self._nccl = xp, xp.cuda, load()
        self._gpu = xp.cuda.runtime.getDevice()
        self._comm = self._nccl.NcclCommunicator(size, unique_id, position)
        # Its destructor waits for kernels and for other ranks, so it must never run: neither when
        # a failed rank ends, nor in a forked child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))
        _state.open.append(self._comm)
        self._byte = self._nccl.NCCL_UINT8
        self._sums = {
            np.dtype(dtype): [getattr(self._nccl, name) for name in names]
            for dtype, names in _SUMS.items()
        }

    def connect(self) -> None:
        """Run a tiny all-reduce. NCCL connects lazily, so it exposes a bad network or /dev/shm."""
        byte = self._xp.zeros(1, np.uint8)
        self.all_reduce(byte, byte)

    def abandon(self) -> None:
        """Stop the kernel of a `connect` that has failed on some member."""
        _state.open.remove(self._comm)
        if self._gpu in _state.latest and _state.latest[self._gpu][0] is self:
            del _state.latest[self._gpu]
        self._comm.abort()

    def can_sum(self, array: Array) -> bool:
        return array.dtype in self._sums

    def all_reduce(self, array: Array, out: Array) -> None:
        kind, operation = self._sums[array.dtype]
        self._call(self._comm.allReduce, array.data.ptr, out.data.ptr, array.size, kind, operation)

    def reduce_scatter(self, first: Array, out: Array) -> None:
        """`first` is the part for member 0. The other members' parts follow it in memory."""
        kind, operation = self._sums[out.dtype]
        self._call(
            self._comm.reduceScatter, first.data.ptr, out.data.ptr, out.size, kind, operation
        )

    def all_gather(self, piece: Array, out: Array) -> None:
        self._call(self._comm.allGather, piece.data.ptr, out.data.ptr, piece.nbytes, self._byte)

    def broadcast(self, array: Array, root: int) -> None:
        pointer = array.data.ptr
        self._call(self._comm.broadcast, pointer, pointer, array.nbytes, self._byte, root)

    def exchange(
        self, sends: Sequence[tuple[int, Array]], receives: Sequence[tuple[int, Array]]
    ) -> None:
        def grouped(stream: int) -> None:
            self._nccl.groupStart()
            try:
                for post, transfers in ((self._comm.send, sends), (self._comm.recv, receives)):
                    for peer, array in transfers:
                        post(array.data.ptr, array.nbytes, self._byte, peer, stream)
            finally:
                self._nccl.groupEnd()

        self._call(grouped)

    def _call(self, function: Any, *arguments: int) -> None:
        """Run after this GPU's previous call, whatever its stream and its communicator.

        NCCL's kernels wait for their peers. Two GPUs that began them in different orders might have
        no room left for the kernel that the other one is waiting for.
        """
        stream = self._cuda.get_current_stream()
        if (latest := _state.latest.get(self._gpu)) is None:
            event = self._cuda.Event(disable_timing=True)
        else:
            _, previous_stream, event = latest
            if previous_stream != stream.ptr:
                stream.wait_event(event)
        function(*arguments, stream.ptr)
        event.record(stream)
        _state.latest[self._gpu] = (self, stream.ptr, event)


def is_idle() -> bool:
    """Whether every call has ended on its GPU. Raises if NCCL has lost a peer."""
    for communicator, _, event in _state.latest.values():
        if not is_complete(communicator._cuda, event):
            communicator._comm.check_async_error()
            return False
    return True


def close() -> None:
    """Stop the kernels that are left and free the communicators, or give up on that in time."""

    def abort_all(communicators: list[Any]) -> None:
        for communicator in communicators:
            communicator.abort()

    communicators, _state.open[:] = list(_state.open), []
    _state.latest.clear()
    thread = threading.Thread(target=abort_all, args=(communicators,), daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # Some versions of Python start no thread in an exit handler.
        abort_all(communicators)
    else:
        thread.join(_CLOSING_SECONDS)
