"""A stand-in for `cupy.cuda.nccl`, which moves the bytes behind raw pointers over MPI.

It is stricter than NCCL: a call blocks until its peers make theirs, and each message names its
communicator and call. So calls that two ranks issue in different orders fail here, where on GPUs
they might only hang now and then. Results are written when the stream gets to them.
"""

import collections
import ctypes
import functools
import itertools
import pickle
import sys
import time
import types

import ml_dtypes
import numpy as np

from distrt._layout.world import world
from tests.cupy_standin import devices

NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 0, 1, 2, 4, 7, 8
NCCL_FLOAT16, NCCL_BFLOAT16 = 6, 9
NCCL_SUM, NCCL_MAX = 0, 2

_DTYPES = {
    NCCL_INT8: np.int8,
    NCCL_UINT8: np.uint8,
    NCCL_INT32: np.int32,
    NCCL_INT64: np.int64,
    NCCL_FLOAT16: np.float16,
    NCCL_BFLOAT16: ml_dtypes.bfloat16,
    NCCL_FLOAT32: np.float32,
    NCCL_FLOAT64: np.float64,
}
_OPERATIONS = {NCCL_SUM: np.add, NCCL_MAX: np.maximum}
_SECONDS = 30
_CALL, _JOIN = range(2)

_serials = itertools.count()
#: The sends and receives since `groupStart`, or None outside a group.
_grouped = None
#: The name and the stream of each call.
calls = []
#: Every communicator that has been made.
communicators = []


class NcclError(RuntimeError):
    def __init__(self, status):
        self.status = status
        names = {2: "SYSTEM_ERROR", 4: "INVALID_ARGUMENT", 5: "INVALID_USAGE", 6: "REMOTE_ERROR"}
        super().__init__(f"NCCL_ERROR_{names[status]}")


@functools.cache
def _mpi():
    from mpi4py import MPI

    return MPI.COMM_WORLD.Dup()


def _swap(outgoing, sources, tag=_CALL):
    """Send each (world rank, object), and return one object from each of `sources`."""
    requests = [_mpi().isend(content, rank, tag) for rank, content in outgoing]
    deadline, found = time.monotonic() + _SECONDS, []

    def until(ready):
        while not (result := ready()):
            assert time.monotonic() < deadline, "An NCCL call has no counterpart on a peer."
            time.sleep(0.0001)
        return result

    for source in sources:
        found.append(until(functools.partial(_mpi().improbe, source, tag)).recv())
    for request in requests:
        until(request.Test)
    return found


def _memory(pointer, count, datatype):
    dtype = np.dtype(_DTYPES[datatype])
    if not (type(pointer) is int and pointer and type(count) is int):
        raise NcclError(4)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)


def _add(addends, op):
    # NCCL promises no order, and rounds after every addend.
    return functools.reduce(_OPERATIONS[op], reversed(addends))


def get_version():
    return 22809


def get_unique_id():
    return pickle.dumps((world.rank, next(_serials))).ljust(128, b"\0")


def groupStart():
    global _grouped
    assert _grouped is None
    _grouped = []


def groupEnd():
    global _grouped
    operations, _grouped = _grouped, None
    ((communicator, stream),) = {operation[:2] for operation in operations}
    communicator._send_and_receive([operation[2:] for operation in operations], stream)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        from mpi4py import MPI

        assert type(commId) is bytes and len(commId) == 128
        root, _ = self._id = pickle.loads(commId)
        self._device, self._rank, self.is_aborted = devices.get_device(), rank, False
        members = [(rank, world.rank, devices.Device().pci_bus_id, ndev, self._id)]
        if world.rank == root:
            members = sorted(members + _swap([], [MPI.ANY_SOURCE] * (ndev - 1), _JOIN))
            _swap([(member[1], members) for member in members if member[1] != root], [], _JOIN)
        else:
            (members,) = _swap([(root, members[0])], [root], _JOIN)
        ranks, self._members, gpus, sizes, ids = zip(*members, strict=True)
        assert (ranks, set(sizes), set(ids)) == (tuple(range(ndev)), {ndev}, {self._id})
        if len(set(gpus)) < ndev:
            raise NcclError(5)
        self._others = [member for member in self._members if member != world.rank]
        communicators.append(self)

    def _begin(self, name, stream, used):
        """Let the stream catch up, so that the inputs can be read, and return its queue."""
        queue = devices.queue_of(stream)
        assert not self.is_aborted and queue.capture is None
        assert queue.device == self._device == devices.get_device()
        for array in used:
            devices.check_ordered(array.ctypes.data, array.nbytes, queue)
        queue.run_until(queue.tick)
        calls.append((name, stream))
        return queue

    def _collective(self, name, stream, source, target, combine, *settings):
        assert _grouped is None
        queue = self._begin(name, stream, [source, target])
        own = ((self._id, name, source.size, source.dtype, *settings), source.copy())
        heard = _swap([(member, own) for member in self._others], self._others)
        heard.insert(self._rank, own)
        assert {call for call, _ in heard} == {own[0]}, "The members made different NCCL calls."
        with np.errstate(all="ignore"):
            result = combine([values for _, values in heard])
        queue.put(functools.partial(np.copyto, target, result), [target])

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        source, target = _memory(sendbuf, count, datatype), _memory(recvbuf, count, datatype)
        self._collective("allReduce", stream, source, target, lambda each: _add(each, op), op)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        source = _memory(sendbuf, recvcount * len(self._members), datatype)
        target = _memory(recvbuf, recvcount, datatype)
        self._check_in_place(target, source)

        def own_part(addends):
            return _add(addends, op).reshape(-1, recvcount)[self._rank]

        self._collective("reduceScatter", stream, source, target, own_part, op)

    def _check_in_place(self, part, whole):
        """The buffers may overlap only as NCCL defines its in-place calls."""
        if np.shares_memory(part, whole):
            assert part.ctypes.data == whole.ctypes.data + self._rank * part.nbytes

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        source = _memory(sendbuf, count, datatype)
        target = _memory(recvbuf, count * len(self._members), datatype)
        self._check_in_place(source, target)
        self._collective("allGather", stream, source, target, np.concatenate)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        source, target = _memory(sendbuff, count, datatype), _memory(recvbuff, count, datatype)
        self._collective("broadcast", stream, source, target, lambda each: each[root], root)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._post("send", _memory(sendbuf, count, datatype), peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._post("recv", _memory(recvbuf, count, datatype), peer, stream)

    def _post(self, kind, array, peer, stream):
        if peer not in range(len(self._members)):
            raise NcclError(4)
        if _grouped is None:
            self._send_and_receive([(kind, array, self._members[peer])], stream)
        else:
            _grouped.append((self, stream, kind, array, self._members[peer]))

    def _send_and_receive(self, operations, stream):
        queue = self._begin("group", stream, [array for _, array, _ in operations])
        by_kind = collections.defaultdict(list)
        for kind, array, member in operations:
            by_kind[kind].append((member, array))

        def call(array):
            return self._id, "send", array.size, array.dtype

        outgoing = [(member, (call(array), array.copy())) for member, array in by_kind["send"]]
        heard = _swap(outgoing, [member for member, _ in by_kind["recv"]])
        for (_, target), (sent, values) in zip(by_kind["recv"], heard, strict=True):
            assert sent == call(target), "A receive does not match its send."
            queue.put(functools.partial(np.copyto, target, values), [target])

    def check_async_error(self):
        pass

    def abort(self):
        self.is_aborted = True


def build():
    module = types.ModuleType("cupy.cuda.nccl")
    members = (NcclCommunicator, NcclError, get_unique_id, get_version, groupStart, groupEnd)
    vars(module).update({member.__name__: member for member in members}, available=True)
    vars(module).update({name: value for name, value in globals().items() if name[:5] == "NCCL_"})
    return module


def install(monkeypatch):
    """All ranks make their first call together."""
    if world.size > 1:
        _mpi()
    calls.clear()
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", build())
