"""`flow.save` and `flow.load`, which keep whole tensors in a single safetensors file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from distrt._backends import backend_for, named_device
from distrt._core.dispatch import deferred_errors
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.host import HostArray
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.boxes import whole_box
from distrt._layout.device import Device
from distrt._layout.digest import digest
from distrt._layout.layout import Layout, broadcast_layout, local_layout
from distrt._layout.placement import Placement
from distrt._layout.spec import make_spec
from distrt._layout.world import world
from distrt._ops.arguments import checked_rank
from distrt.checkpoint import _safetensors as safetensors
from distrt.checkpoint._collective import (
    Step,
    collective_step,
    consume_all,
    find_ties,
    require_same_tensors,
)
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._grid import make_grid, packed, part_of
from distrt.checkpoint._safetensors import Entry, Header
from distrt.checkpoint._storage import current_storage
from distrt.checkpoint._values import Encoder, Reference, leaves, mapped


def _step(op: str, name: str, is_collective: bool) -> contextlib.AbstractContextManager[Step]:
    return collective_step(op, name) if is_collective else contextlib.nullcontext(Step())


@explicit_transfers("saving or loading brings the values to where they are needed")
def save(obj: Any, path: PathLike, global_dst_rank: int | None = None) -> None:
    """Save tensors and plain values as one safetensors file.

    If `obj` has global tensors or `global_dst_rank` is given, all ranks call it, and one rank
    writes the whole values. For large distributed models, use `flow.checkpoint.save`.

    Args:
        obj: A tensor or a plain value, or nested dicts, lists and tuples of them.
        path: The file to write. An existing file is replaced only once the new one is complete.
        global_dst_rank: The rank that writes. The default is rank 0 if `obj` has global tensors,
            and otherwise the calling rank.

    Raises:
        TypeError: If `obj` holds a value that cannot be stored, such as a module. Save its
            `state_dict()` instead.
        RuntimeError: If the ranks pass different global tensors.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     flow.save({"w": flow.ones(2), "step": 7}, f"{folder}/state.safetensors")
        ...     flow.load(f"{folder}/state.safetensors")["step"]
        7
    """
    op = "save"
    refuse_while_recording(op)
    deferred_errors.raise_pending()
    is_collective = global_dst_rank is not None or any(
        isinstance(leaf, Tensor) and leaf.is_global for leaf in leaves(obj)
    )
    writer = 0 if is_collective else world.rank
    if global_dst_rank is not None:
        writer = checked_rank(op, "global_dst_rank", global_dst_rank)
    with _step(op, f"collecting the values for rank {writer}", is_collective):
        encoder = Encoder(op)
        members = encoder.members("value", obj)
        if world.rank == writer:
            # A bad path raises on all ranks before any tensor is gathered.
            path_argument(op, path)
    tensors = encoder.tensors
    global_tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_global}
    ties = find_ties(None, {name: t for name, t in tensors.items() if t.is_local})
    if is_collective:
        require_same_tensors(op, global_tensors)
        ties |= find_ties(op, global_tensors)
    entries = safetensors.in_file_order(
        Entry(n, t.dtype, t._spec.shape) for n, t in tensors.items()
    )

    def write(wholes: Iterator[Tensor]) -> None:
        storage = current_storage()
        if storage.acts_for(writer):
            storage.write_file(op, path, members, entries, ties, lambda _: _parts(next(wholes)))

    with _step(op, "writing the file", is_collective), override(grad_enabled=False):
        consume_all((_whole_on(writer, tensors[entry.name]) for entry in entries), write)


def _whole_on(rank: int, tensor: Tensor) -> Tensor:
    layout = tensor._spec.layout
    if layout.is_everywhere:
        return tensor
    return convert("save", tensor, layout=broadcast_layout(Placement("cpu", rank)))


def _parts(whole: Tensor) -> Iterator[HostArray]:
    backend, shape = backend_for(whole._spec.layout.device), whole._spec.shape
    for _, block in make_grid(shape, whole.dtype.itemsize).blocks():
        yield packed(backend, part_of(whole._data, whole_box(shape), block))


@explicit_transfers("saving or loading brings the values to where they are needed")
def load(
    path: PathLike,
    global_src_rank: int | None = None,
    map_location: str | Device | Placement | None = None,
) -> Any:
    """Load a file that `flow.save` wrote, or any other safetensors file.

    By default the tensors are local, on the type of device that they were saved from. With
    `global_src_rank`, or a placement as `map_location`, they are global and all ranks call it.

    Args:
        path: The file to read. For a model in several files, this is their index, such as
            `model.safetensors.index.json`.
        global_src_rank: If given, only this rank reads the file. The tensors are broadcast on a
            placement of this rank alone, unless `map_location` is another placement.
        map_location: The device for the tensors, or a placement on which they are broadcast.

    Returns:
        The saved object. A safetensors file from another program gives a flat dict of tensors.

    Raises:
        RuntimeError: If the file is damaged or is a pickle, if the ranks find different files, or
            if a tensor was saved on a GPU and there is neither a GPU nor a `map_location`.
        OSError: If the file cannot be read.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     flow.save(flow.ones(2), f"{folder}/w.safetensors")
        ...     flow.load(f"{folder}/w.safetensors", map_location=flow.placement.all("cpu")).sbp
        (distrt.sbp.broadcast,)
    """
    op = "load"
    refuse_while_recording(op)
    source = global_src_rank
    if source is not None:
        source = checked_rank(op, "global_src_rank", source)
    if not isinstance(map_location, str | Device | Placement | None):
        raise TypeError(f"{op}: map_location is a device or a placement, not {map_location!r}.")
    location = Device(map_location) if isinstance(map_location, str) else map_location
    is_collective = source is not None or isinstance(location, Placement)

    with contextlib.ExitStack() as stack:
        with _step(op, f"reading the header, source rank {source}", is_collective) as step:
            storage = current_storage()
            if source is None or storage.acts_for(source):
                header, read = storage.open_file(op, path_argument(op, path), stack)
                if is_collective:
                    step.report = digest(ascii(header.entries)) if source is None else header
        if source is not None:
            header = step.reports[source]
        elif is_collective and len(set(step.reports)) > 1:
            raise RuntimeError(
                f"{op}: the ranks find different files, and a broadcast tensor has one value. "
                "Name one file, or pass global_src_rank."
            )

        tensors: dict[str, Tensor] = {}
        with _step(op, "reading the tensors", is_collective):
            for name, reference in _references(header).items():
                entry, layout = header.entries[name], _first_layout(reference, source, location)
                shard = None
                if layout.includes_this_rank:
                    shard = read(entry, backend_for(layout.device))
                tensors[name] = wrap(shard, make_spec(entry.shape, entry.dtype, layout))

    for name, reference in _references(header).items():
        if isinstance(location, Placement):
            tensors[name] = convert(op, tensors[name], layout=broadcast_layout(location))
        tensors[name] = reference.with_saved_flags(tensors[name])
    return mapped(
        header.value,
        lambda leaf: tensors[header.entries[leaf.name].name] if type(leaf) is Reference else leaf,
    )


def _references(header: Header) -> dict[str, Reference]:
    """One reference per stored tensor. Among tied ones, parameters and `requires_grad` win."""
    found = [leaf for leaf in leaves(header.value) if isinstance(leaf, Reference)]
    found.sort(key=lambda reference: (reference.is_parameter, reference.requires_grad))
    return {header.entries[reference.name].name: reference for reference in found}


def _first_layout(
    reference: Reference, source: int | None, location: Device | Placement | None
) -> Layout:
    """Where a tensor is once it has been read, before anything is sent."""
    if isinstance(location, Placement):
        return broadcast_layout(location if source is None else Placement("cpu", source))
    try:
        named = location or Device(reference.device)
        device = named_device(named) if source is None else backend_for(named).device
    except RuntimeError as error:
        if location is not None:
            raise
        raise RuntimeError(
            f'load: {reference.name!r} was saved on a GPU. Pass map_location="cpu", since {error}'
        ) from None
    if source is None:
        return local_layout(device)
    if world.rank == source and device != backend_for(Device(device.type)).device:
        raise RuntimeError(
            f"load: a rank keeps a global tensor on its own GPU, and {device} is not rank "
            f'{source}\'s. Use map_location="cuda".'
        )
    return broadcast_layout(Placement(device.type, source))
