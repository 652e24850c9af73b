"""Finds the values of a model's tensors in safetensors files, and reads any part of one.

transformers may convert stored tensors as it loads them. Most conversions only stack and
concatenate, as for the experts of a mixture. Running one on meta tensors shows where each stored
tensor ends up, so a rank still reads only its part. Any other runs on whole tensors, one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from distrt._core.tensor import host
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box, box_shape, overlap, whole_box, within
from distrt._layout.dtypes import DType
from distrt._torch.transformers_api import Conversion
from distrt._torch.wrapper import TORCH_DTYPES, distrt_dtype, share_with_distrt
from distrt.checkpoint._safetensors import Entry
from distrt.checkpoint._tensor_files import TensorFiles


class _Piece(NamedTuple):
    """A stored tensor, and where it lies in a tensor of the model."""

    entry: Entry
    box: Box
    #: Whether each dimension of `box` is one of the entry's. Stacking has added the others.
    is_stored: tuple[bool, ...]

    def stacked(self, dim: int) -> _Piece:
        box, kept = list(self.box), list(self.is_stored)
        box.insert(dim, range(1))
        kept.insert(dim, False)
        return _Piece(self.entry, tuple(box), tuple(kept))

    def shifted(self, dim: int, start: int) -> _Piece:
        box = list(self.box)
        box[dim] = range(box[dim].start + start, box[dim].stop + start)
        return self._replace(box=tuple(box))

    def read(self, files: TensorFiles, part: Box) -> HostArray:
        box = tuple(
            range(wanted.start - own.start, wanted.stop - own.start)
            for wanted, own, is_stored in zip(part, self.box, self.is_stored, strict=True)
            if is_stored
        )
        return files.read_part(self.entry, box).reshape(box_shape(part))


class _JoinTracer(TorchFunctionMode):
    """Follows stored tensors through `torch.stack` and `torch.cat`."""

    def __init__(self) -> None:
        self.pieces: dict[torch.Tensor, list[_Piece]] = {}

    def stand_in(self, entry: Entry) -> torch.Tensor:
        tensor = torch.empty(entry.shape, dtype=TORCH_DTYPES[entry.dtype], device="meta")
        self.pieces[tensor] = [_Piece(entry, whole_box(entry.shape), (True,) * tensor.ndim)]
        return tensor

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.stack, torch.cat):
            self._join(function is torch.stack, result, *args, **(kwargs or {}))
        return result

    def _join(self, stacks: bool, result: torch.Tensor, tensors: Any, dim: int = 0) -> None:
        if not all(each in self.pieces for each in tensors):
            return
        dim, start, pieces = dim % result.ndim, 0, []
        for tensor in tensors:
            for piece in self.pieces[tensor]:
                pieces.append((piece.stacked(dim) if stacks else piece).shifted(dim, start))
            start += 1 if stacks else tensor.shape[dim]
        self.pieces[result] = pieces


class StoredValue(NamedTuple):
    """The values that the files have for the model's tensor `name`."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    files: TensorFiles
    conversion: Conversion
    #: None if the conversion does more than join.
    pieces: list[_Piece] | None

    def parts(self, box: Box) -> Iterator[tuple[Box, HostArray]]:
        """Boxes that together make up `box`, each with its values."""
        if self.pieces is None:
            yield box, self._converted()[within(box, whole_box(self.shape))]
        for piece in self.pieces or ():
            if (part := overlap(piece.box, box)) is not None:
                yield part, piece.read(self.files, part)

    def _converted(self) -> HostArray:
        entries = [self.files.header.entries[key] for key in self.conversion.keys]
        sources = (_as_pytorch(self.files.read(entry), entry.dtype) for entry in entries)
        result = self.conversion.run(sources)[self.name]
        return host.whole_value("load_pretrained", share_with_distrt(result))


def _as_pytorch(array: HostArray, dtype: DType) -> torch.Tensor:
    # PyTorch does not know NumPy's bfloat16, so the array goes as integers of its width.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(TORCH_DTYPES[dtype])


def stored_values(files: TensorFiles, conversion: Conversion) -> list[StoredValue]:
    """What `conversion` makes of the files. This reads no values."""
    tracer = _JoinTracer()
    sources = [tracer.stand_in(files.header.entries[key]) for key in conversion.keys]
    with tracer:
        results = conversion.run(sources)
    return [
        StoredValue(
            name, tuple(t.shape), distrt_dtype(t.dtype), files, conversion, tracer.pieces.get(t)
        )
        for name, t in results.items()
    ]
