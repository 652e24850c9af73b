"""A shared-memory batch: a pickle whose large arrays are in blocks that both processes map.

A worker makes one with `pack`, and the main process unpacks it with `ReceivedBatch`.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.cuda import cuda_backend
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.tensor.host import HostArray
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.layout import HOST
from distrt._layout.spec import make_spec
from distrt._layout.worker_guard import check_reachable
from distrt.utils.data._workers.blocks import SMALLEST_SHARED, Block, BlockAllocator, MappedBlocks

#: Each new block costs a descriptor while it travels, so a batch of many arrays shares one.
_MOST_SEPARATE = 8
_ALIGNMENT = 64


class Span(NamedTuple):
    block: int
    start: int
    stop: int


class SharedBatch(NamedTuple):
    #: The pickle, and then its buffers. They travel in the message if they have no block.
    pieces: list[Span | bytearray]
    #: How many bytes of each block are in use, by its number.
    sizes: dict[int, int]


def allocate(allocator: BlockAllocator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """An array that reaches the main process without being copied, if that pays."""
    size = math.prod(shape) * dtype.itemsize
    should_share = size >= SMALLEST_SHARED and len(allocator.taken) < _MOST_SEPARATE
    block = allocator.take(size) if should_share and not dtype.hasobject else None
    return np.empty(shape, dtype) if block is None else block.bytes().view(dtype).reshape(shape)


def pack(
    make_batch: Callable[[], object], allocator: BlockAllocator
) -> tuple[SharedBatch, list[Block]]:
    """Make a batch, and return it packed along with the blocks that it uses.

    The batch is made here so that the caller holds no reference, which would force a copy.
    """
    arrays = _pickled(make_batch())
    found = [_find(array, allocator) for array in arrays]
    loose = {index: array for index, array in enumerate(arrays) if found[index] is None}
    del arrays
    blocks = {block.number: block for block in allocator.taken}
    pieces: dict[int, Span | bytearray] = {}
    for index, span in enumerate(found):
        if span is None:
            continue
        block = blocks[span.block]
        if block.is_referenced_in_worker:
            # The dataset or the collate function has kept it, and could write to it again.
            loose[index] = block.bytes()[span.start : span.stop]
        else:
            pieces[index] = span

    if len(loose[0]) < SMALLEST_SHARED:
        pieces[0] = bytearray(loose.pop(0).data)
    is_few = len(loose) <= _MOST_SEPARATE
    for group in [{index: array} for index, array in loose.items()] if is_few else [loose]:
        pieces |= _store(group, allocator)
    numbers = {piece.block for piece in pieces.values() if isinstance(piece, Span)}
    lent = [block for block in allocator.taken if block.number in numbers]
    sizes = {block.number: block.used for block in lent}
    return SharedBatch([pieces[index] for index in range(len(pieces))], sizes), lent


def _pickled(batch: object) -> list[HostArray]:
    """The bytes of the pickle, and of each large array that it leaves out."""
    arrays: list[HostArray] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= SMALLEST_SHARED:
            arrays.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < SMALLEST_SHARED

    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=is_in_band).dump(batch)
    return [np.frombuffer(stream.getvalue(), np.uint8), *arrays]


def _find(array: HostArray, allocator: BlockAllocator) -> Span | None:
    for block in allocator.taken:
        start = array.ctypes.data - block.mapping.address
        if 0 <= start <= block.used - len(array):
            return Span(block.number, start, start + len(array))
    return None


def _store(arrays: dict[int, HostArray], allocator: BlockAllocator) -> dict[int, Span | bytearray]:
    """Copy the arrays into one block."""
    starts, size = {}, 0
    for index, array in arrays.items():
        starts[index] = size + -size % _ALIGNMENT
        size = starts[index] + len(array)
    block = allocator.take(size)
    if block is None:
        return {index: bytearray(array.data) for index, array in arrays.items()}
    memory = block.bytes()
    spans: dict[int, Span | bytearray] = {}
    for index, array in arrays.items():
        spans[index] = span = Span(block.number, starts[index], starts[index] + len(array))
        memory[span.start : span.stop] = array
    return spans


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        spec = refresh(value)._spec
        check_reachable("DataLoader", spec.layout)
        if type(value) is not Tensor or value.requires_grad or vars(value):
            return NotImplemented
        strides = spec.dense().strides
        array = np.asarray(value._data).transpose(_memory_order(strides))
        raw = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return _tensor, (pickle.PickleBuffer(raw.data), spec.shape, spec.dtype._name, strides)


def _memory_order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _tensor(
    buffer: Any, shape: tuple[int, ...], name: str, strides: tuple[int, ...], pin: bool = False
) -> Tensor:
    dtype = dtypes.from_name(name)
    raw = np.frombuffer(buffer, np.uint8)
    if pin and len(raw) < SMALLEST_SHARED:
        source, raw = raw, _pinned_like(raw)
        raw[...] = source
    order = _memory_order(strides)
    array = raw.view(dtype._numpy).reshape([shape[dim] for dim in order])
    array = array.transpose([order.index(dim) for dim in range(len(order))])
    tensor = wrap(array, make_spec(shape, dtype, HOST, strides))
    # Other tensors and arrays of the batch may overlap it.
    storage_of(tensor).memory.is_foreign = True
    return tensor


def _pinned_like(raw: HostArray) -> HostArray:
    return cuda_backend(None).pinned_empty(raw.shape, raw.dtype)


class _PinningUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_tensor, pin=True) if found is _tensor else found


class ReceivedBatch:
    """A batch in the main process. Its blocks are returned once it and its arrays are freed."""

    def __init__(self, batch: SharedBatch, mapped: MappedBlocks) -> None:
        blocks = {number: mapped.borrow(number, size) for number, size in batch.sizes.items()}
        self._pickle, *self._buffers = (
            blocks[piece.block][piece.start : piece.stop]
            if isinstance(piece, Span)
            else np.frombuffer(piece, np.uint8)
            for piece in batch.pieces
        )
        self._is_pinned = False
        self._copier: threading.Thread | None = None

    def start_pinning(self) -> None:
        """Copy the large arrays to pinned memory in the background.

        CuPy does not reuse that memory while an upload reads it. It is allocated on this thread,
        since a CUDA call on another could fall into the capture of a graph.
        """
        if self._is_pinned:
            return
        pinned = [_pinned_like(buffer) for buffer in self._buffers]
        if pinned:
            copier = threading.Thread(None, _copy, "distrt", (pinned, self._buffers), daemon=True)
            copier.start()
            self._copier = copier
        self._buffers, self._is_pinned = pinned, True

    def open(self) -> Any:
        if self._copier is not None:
            self._copier.join()
        unpickler = _PinningUnpickler if self._is_pinned else pickle.Unpickler
        return unpickler(io.BytesIO(self._pickle.data), buffers=self._buffers).load()


def _copy(targets: list[HostArray], sources: list[HostArray]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source
