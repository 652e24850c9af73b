"""Collectives on local tensors, like those of `torch.distributed`.

Results are written into the arguments. Every rank of the job makes the same call, except for `send`
and `recv`, and ranks that make different calls raise `flow.DivergenceError`. Autograd does not
record these calls, and they cannot be used in a Graph's `build`.

Global tensors need none of these functions, and passing one raises a RuntimeError. Use `to_global`
instead.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for, cpu_backend
from distrt._core.tasks import refuse_while_recording, timed
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.mutation import overwrite
from distrt._core.tensor.views import refresh
from distrt._core.trace import events
from distrt._core.trace.origins import tracking
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._layout.layout import local_layout
from distrt._layout.spec import make_spec
from distrt._layout.world import world
from distrt._ops.arguments import checked_rank

__all__ = [
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]


def barrier() -> None:
    """Wait until every rank has called `barrier`.

    Raises:
        DivergenceError: If another rank has reached a different collective.

    Example:
        >>> flow.comm.barrier()
    """
    refuse_while_recording("comm.barrier", "waits for other ranks", "Call it outside build.")
    timed("barrier", transport.current.agree, "waiting")(
        transport.world_group(), _descriptor("comm.barrier")
    )


def all_reduce(tensor: Tensor) -> None:
    """Replace `tensor` with its sum over all ranks.

    Args:
        tensor: The local tensor to sum in place. All ranks get the same bits.

    Raises:
        DivergenceError: If the ranks' tensors differ in shape, dtype or device type.

    Example:
        >>> x = flow.ones(2)
        >>> flow.comm.all_reduce(x)
        >>> x.tolist() == [flow.env.get_world_size()] * 2
        True
    """
    op = "comm.all_reduce"
    _check_local(op, tensor)
    with _timing(op, [tensor]):
        _put(op, tensor, transport.current.all_reduce(*_call(op, tensor), _read(tensor)))


def reduce(tensor: Tensor, dst: int) -> None:
    """Replace `tensor` on rank `dst` with its sum over all ranks.

    Args:
        tensor: The local tensor to sum. It is unchanged on the other ranks.
        dst: The rank that receives the sum.

    Raises:
        ValueError: If `dst` is not a rank.
        DivergenceError: If the ranks' tensors differ in shape, dtype or device type.

    Example:
        >>> flow.comm.reduce(flow.ones(2), dst=0)
    """
    op = "comm.reduce"
    _check_local(op, tensor)
    dst = checked_rank(op, "dst", dst)
    parts = [_backend(tensor).empty((0,), tensor.dtype)] * world.size
    parts[dst] = _read(tensor)
    with _timing(op, [tensor]):
        total = transport.current.reduce_scatter(*_call(f"{op} to rank {dst}", tensor), parts)
    if world.rank == dst:
        _put(op, tensor, total)


def broadcast(tensor: Tensor, src: int) -> None:
    """Replace `tensor` on every rank with that of rank `src`.

    Args:
        tensor: The local tensor to send on `src`, and to overwrite on the other ranks.
        src: The rank that sends.

    Raises:
        ValueError: If `src` is not a rank.
        DivergenceError: If the ranks' tensors differ in shape, dtype or device type.

    Example:
        >>> flow.comm.broadcast(flow.ones(2), src=0)
    """
    op = "comm.broadcast"
    _check_local(op, tensor)
    src = checked_rank(op, "src", src)
    call = _call(f"{op} from rank {src}", tensor)
    with _timing(op, [tensor]):
        if world.rank == src:
            transport.current.broadcast(*call, _read(tensor), src)
        else:
            _receive_into(op, tensor, lambda array: transport.current.broadcast(*call, array, src))


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor) -> None:
    """Fill `tensor_list[i]` on every rank with the `tensor` of rank i.

    Args:
        tensor_list: One output per rank, with the shape of that rank's `tensor`.
        tensor: This rank's input. Its shape may differ between ranks.

    Raises:
        ValueError: If a list does not have one tensor per rank.
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> pieces = [flow.zeros(2) for _ in range(flow.env.get_world_size())]
        >>> flow.comm.all_gather(pieces, flow.ones(2))
        >>> pieces[0].tolist()
        [1.0, 1.0]
    """
    op = "comm.all_gather"
    _check_list(op, "tensor_list", tensor_list, tensor)
    call = _call(op, *tensor_list)
    with _timing(op, tensor_list):
        with _checked_together(call):
            _check_shapes(op, f"tensor_list[{world.rank}]", [tensor_list[world.rank]], tensor)
        counts = [output._spec.numel for output in tensor_list]
        flat = _backend(tensor).empty((sum(counts),), tensor.dtype)
        transport.current.all_gather(*call, _read(tensor), flat, counts)
        for output, stop in zip(tensor_list, itertools.accumulate(counts), strict=True):
            _put(op, output, flat[stop - output._spec.numel : stop])


def gather(tensor: Tensor, gather_list: Sequence[Tensor] | None = None, dst: int = 0) -> None:
    """Fill `gather_list[i]` on rank `dst` with the `tensor` of rank i.

    Args:
        tensor: This rank's input, with the same shape on all ranks.
        gather_list: One output per rank. Only `dst` needs it.
        dst: The rank that receives.

    Raises:
        ValueError: If `dst` is not a rank, or the list does not have one tensor per rank.
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> pieces = [flow.zeros(2) for _ in range(flow.env.get_world_size())]
        >>> flow.comm.gather(flow.ones(2), pieces, dst=0)
    """
    op = "comm.gather"
    _check_local(op, tensor)
    dst = checked_rank(op, "dst", dst)
    call, outputs = _call(f"{op} to rank {dst}", tensor), {}
    with _timing(op, [tensor] * world.size):
        with _checked_together(call):
            if world.rank == dst:
                outputs = dict(enumerate(_check_list(op, "gather_list", gather_list, tensor)))
                _check_shapes(op, "every entry of gather_list", list(outputs.values()), tensor)
        _exchange(op, call, {dst: _read(tensor)}, outputs)


def scatter(tensor: Tensor, scatter_list: Sequence[Tensor] | None = None, src: int = 0) -> None:
    """Fill `tensor` on rank i with `scatter_list[i]` of rank `src`.

    Args:
        tensor: This rank's output, with the same shape on all ranks.
        scatter_list: One input per rank. Only `src` needs it.
        src: The rank that sends.

    Raises:
        ValueError: If `src` is not a rank, or the list does not have one tensor per rank.
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> pieces = [flow.ones(2) for _ in range(flow.env.get_world_size())]
        >>> flow.comm.scatter(flow.zeros(2), pieces, src=0)
    """
    op = "comm.scatter"
    _check_local(op, tensor)
    src = checked_rank(op, "src", src)
    inputs: Sequence[Tensor] = ()
    call = _call(f"{op} from rank {src}", tensor)
    with _timing(op, [tensor] * world.size):
        with _checked_together(call):
            if world.rank == src:
                inputs = _check_list(op, "scatter_list", scatter_list, tensor)
                _check_shapes(op, "every entry of scatter_list", inputs, tensor)
        _exchange(op, call, dict(enumerate(map(_read, inputs))), {src: tensor})


def reduce_scatter(output: Tensor, input_list: Sequence[Tensor]) -> None:
    """Fill `output` on rank i with the sum of `input_list[i]` over all ranks.

    Args:
        output: This rank's output.
        input_list: One input per rank, with the shape of that rank's `output`.

    Raises:
        ValueError: If a list does not have one tensor per rank.
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> pieces = [flow.ones(2) for _ in range(flow.env.get_world_size())]
        >>> flow.comm.reduce_scatter(flow.zeros(2), pieces)
    """
    op = "comm.reduce_scatter"
    _check_list(op, "input_list", input_list, output)
    call = _call(op, *input_list)
    with _timing(op, input_list):
        with _checked_together(call):
            _check_shapes(op, f"input_list[{world.rank}]", [input_list[world.rank]], output)
        _put(op, output, transport.current.reduce_scatter(*call, list(map(_read, input_list))))


def all_to_all(output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor]) -> None:
    """Send `input_tensor_list[j]` of rank i to `output_tensor_list[i]` of rank j.

    Args:
        output_tensor_list: One output per rank, with the shape of what that rank sends.
        input_tensor_list: One input per rank. The shapes may differ.

    Raises:
        ValueError: If a list does not have one tensor per rank.
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> ranks = range(flow.env.get_world_size())
        >>> flow.comm.all_to_all([flow.zeros(2) for _ in ranks], [flow.ones(2) for _ in ranks])
    """
    op = "comm.all_to_all"
    first = _check_list(op, "input_tensor_list", input_tensor_list)[0]
    _check_list(op, "output_tensor_list", output_tensor_list, first)
    group, descriptor = transport.world_group(), _descriptor(f"{op} of {_kind(first)}")
    own = [[t._spec.shape for t in ts] for ts in (input_tensor_list, output_tensor_list)]
    with _timing(op, input_tensor_list) as timing:
        shapes = transport.current.gather_objects(group, descriptor, own)
        for sender, (sent, _) in enumerate(shapes):
            for receiver, (_, expected) in enumerate(shapes):
                if sent[receiver] != expected[sender]:
                    raise RuntimeError(
                        f"{op}: rank {sender} sends shape {sent[receiver]} to rank {receiver}, "
                        f"which expects {expected[sender]}."
                    )
        if timing is not None:
            elements = sum(math.prod(shape) for sent, _ in shapes for shape in sent)
            timing.payload = timing.payload._replace(nbytes=elements * first.dtype.itemsize)
        arrays = dict(enumerate(map(_read, input_tensor_list)))
        _exchange(
            op, (group, descriptor, 0, _backend(first)), arrays, dict(enumerate(output_tensor_list))
        )


def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    """Fill `output_tensor` with all ranks' inputs, in rank order.

    Args:
        output_tensor: Has the shape of the inputs concatenated or stacked along dimension 0.
        input_tensor: This rank's input, with the same shape on all ranks.

    Raises:
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> flow.comm.all_gather_into_tensor(flow.zeros(flow.env.get_world_size(), 2), flow.ones(2))
    """
    op = "comm.all_gather_into_tensor"
    _check_joined(op, output_tensor, input_tensor)
    out = _backend(output_tensor).empty(output_tensor._spec.shape, output_tensor.dtype)
    counts = [input_tensor._spec.numel] * world.size
    with _timing(op, [output_tensor], "all_gather"):
        transport.current.all_gather(*_call(op, input_tensor), _read(input_tensor), out, counts)
    _put(op, output_tensor, out)


def reduce_scatter_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    """Sum `input_tensor` over all ranks, and fill `output_tensor` on rank i with part i.

    Args:
        output_tensor: This rank's output, with the same shape on all ranks.
        input_tensor: Has the shape of the outputs concatenated or stacked along dimension 0.

    Raises:
        RuntimeError: If the shapes, dtypes or devices do not match.

    Example:
        >>> flow.comm.reduce_scatter_tensor(flow.zeros(2), flow.ones(flow.env.get_world_size(), 2))
    """
    op = "comm.reduce_scatter_tensor"
    _check_joined(op, input_tensor, output_tensor)
    parts = list(_read(input_tensor).reshape(world.size, output_tensor._spec.numel))
    with _timing(op, [input_tensor], "reduce_scatter"):
        _put(op, output_tensor, transport.current.reduce_scatter(*_call(op, output_tensor), parts))


def send(input: Tensor, dst: int, send_meta: bool = True) -> None:
    """Send a local tensor to rank `dst`, which calls `recv`.

    Up to 64 KiB this returns at once. For a larger tensor it waits until `dst` calls `recv`.

    Args:
        input: The tensor to send. It may be overwritten once this returns.
        dst: The rank that receives.
        send_meta: If False, the receiver must pass the shape, dtype and device, or `out`.

    Raises:
        ValueError: If `dst` is this rank, or not a rank.

    Example:
        >>> if flow.env.get_rank() == 1:
        ...     flow.comm.send(flow.ones(2), dst=0)
    """
    op = "comm.send"
    _check_local(op, input)
    header = transport.Header(input._spec.shape, input.dtype._name, input.device.type, send_meta)
    dst = _peer(op, "dst", dst)
    with _timing(op, [input], peer=dst):
        transport.current.send(dst, _backend(input), _read(input), header)


def recv(
    src: int,
    shape: Sequence[int] | None = None,
    dtype: DType | None = None,
    device: Device | str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Receive the next tensor that rank `src` sends to this rank.

    Args:
        src: The rank that sends.
        shape: The expected shape. By default, any.
        dtype: The expected dtype. By default, any.
        device: The device of the result. Its type must be the sender's, which is the default.
        out: A local tensor to receive into.

    Returns:
        `out` if it is given, or else a new local tensor.

    Raises:
        ValueError: If `src` is this rank or not a rank, or if the sender used `send_meta=False`
            and the shape, dtype or device is not given.
        RuntimeError: If the tensor does not match the arguments. A later call can still receive it.

    Example:
        >>> if flow.env.get_rank() == 0 and flow.env.get_world_size() > 1:
        ...     x = flow.comm.recv(src=1)
    """
    op = "comm.recv"
    src = _peer(op, "src", src)
    target = None if device is None else Device(device)
    expected = [
        (
            None if shape is None else tuple(map(operator.index, shape)),
            None if dtype is None else dtypes.checked(op, dtype)._name,
            None if target is None else target.type,
        )
    ]
    if out is not None:
        _check_local(op, out)
        expected.append((out._spec.shape, out.dtype._name, out.device.type))

    with _timing(op, [] if out is None else [out], peer=src) as timing:
        header = transport.current.receive_header(src, expected[-1])
        _check_header(op, src, header, expected)
        if out is None:
            backend = backend_for(target or Device(header.device_type))
            layout = local_layout(backend.device)
            spec = make_spec(header.shape, dtypes.from_name(header.dtype), layout)
            out = wrap(backend.empty(spec.shape, spec.dtype), spec)
            if timing is not None:
                timing.payload = events.local_payload("recv", spec.nbytes, timing.payload.ranks)
                timing.backend = backend
        _receive_into(op, out, functools.partial(transport.current.receive, src, _backend(out)))
    return out


def _check_header(
    op: str, src: int, header: transport.Header, expected: Sequence[tuple[object, ...]]
) -> None:
    if not header.is_public and None in expected[-1]:
        raise ValueError(f"{op}: rank {src} used send_meta=False. Pass shape, dtype and device.")
    for fields in expected:
        for name, wanted, sent in zip(("shape", "dtype", "device"), fields, header, strict=False):
            if wanted not in (None, sent):
                raise RuntimeError(f"{op}: expected {name} {wanted}, but rank {src} sent {sent}.")


#: The (group, descriptor, lineage, backend) with which the methods of `Transport` begin.
_Call = tuple[transport.Group, transport.CollectiveDescriptor, int, Backend]
_descriptor = functools.lru_cache(maxsize=1024)(transport.CollectiveDescriptor)


def _call(name: str, *tensors: Tensor) -> _Call:
    """The leading arguments of a collective among all ranks, whose descriptor names `tensors`."""
    refuse_while_recording(name, "moves local tensors", "Use global tensors.")
    shapes = ", ".join(str(tensor._spec.shape) for tensor in tensors)
    descriptor = _descriptor(f"{name} of {_kind(tensors[0])} {shapes}")
    return transport.world_group(), descriptor, 0, _backend(tensors[0])


def _timing(
    op: str, tensors: Sequence[Tensor], kind: str = "", peer: int | None = None
) -> contextlib.AbstractContextManager[events.Timing | None]:
    """Reports the block as one transfer of `tensors`, among all ranks or with `peer`."""
    if not tracking.listeners:
        return events.UNTIMED
    ranks = None if peer is None else tuple(sorted((world.rank, peer)))
    nbytes = sum(tensor._spec.nbytes for tensor in tensors)
    payload = events.local_payload(kind or op.removeprefix("comm."), nbytes, ranks)
    backend = _backend(tensors[0]) if tensors else cpu_backend
    return events.Timing(events.explicit_origin(op, "the program calls it"), payload, backend)


@contextlib.contextmanager
def _checked_together(call: _Call) -> Iterator[None]:
    """Wraps checks that differ between ranks. If one fails, all ranks raise its error."""
    group, descriptor, *_ = call
    error = None
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as caught:
        error = caught
    if transport.current.agree(group, descriptor, flag=error is not None):
        raise next(filter(None, transport.current.gather_objects(group, descriptor, error)))


def _kind(tensor: Tensor) -> str:
    return f"{tensor._spec.layout.device.type} {tensor.dtype._name}"


def _backend(tensor: Tensor) -> Backend:
    return backend_for(tensor._spec.layout.device)


def _read(tensor: Tensor) -> Array:
    refuse_while_recording("comm", "moves local tensors", "Use global tensors.")
    array = refresh(tensor)._data
    return array if array.flags.c_contiguous else _backend(tensor).bind(array.copy)(order="C")


def _put(op: str, tensor: Tensor, array: Array) -> None:
    backend = _backend(tensor)

    def fill(target: Array) -> None:
        backend.assign(target, array.reshape(target.shape))

    overwrite(op, tensor, backend.bind(fill))


def _receive_into(op: str, tensor: Tensor, receive: Callable[[Array], None]) -> None:
    def fill(target: Array) -> None:
        buffer = target if target.flags.c_contiguous else target.copy(order="C")
        receive(buffer)
        if buffer is not target:
            target[...] = buffer

    overwrite(op, tensor, _backend(tensor).bind(fill))


def _exchange(op: str, call: _Call, arrays: dict[int, Array], outputs: dict[int, Tensor]) -> None:
    """Send `arrays` and fill `outputs`, both by rank. Outputs may share memory with inputs."""
    backend = call[-1]
    own = arrays.pop(world.rank, None)
    buffers = {
        rank: backend.empty(tensor._spec.shape, tensor.dtype)
        for rank, tensor in outputs.items()
        if rank != world.rank
    }
    transport.current.exchange(*call, list(arrays.items()), list(buffers.items()))
    if own is not None:
        _put(op, outputs[world.rank], own)
    for rank, buffer in buffers.items():
        _put(op, outputs[rank], buffer)


def _peer(op: str, name: str, rank: int) -> int:
    if checked_rank(op, name, rank) == world.rank:
        raise ValueError(f"{op}: {name} is {rank}, which is this rank. Name another one.")
    return operator.index(rank)


def _check_local(op: str, tensor: object, like: Tensor | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: expected a tensor, not {type_name(type(tensor))}")
    if tensor.is_global:
        raise RuntimeError(
            f"{op}: expected a local tensor, but this one is global. Move it with .to_global(), "
            "or pass its .to_local()."
        )
    if like is not None and (tensor.dtype, tensor.device) != (like.dtype, like.device):
        raise RuntimeError(
            f"{op}: the tensors must have one dtype and device, but there are {like.dtype} on "
            f"{like.device} and {tensor.dtype} on {tensor.device}."
        )


def _check_list(op: str, name: str, tensors: object, like: Tensor | None = None) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{op}: {name} must be a list of tensors, not {type_name(type(tensors))}")
    if len(tensors) != world.size:
        raise ValueError(
            f"{op}: {name} must have one tensor per rank, {world.size}, but has {len(tensors)}."
        )
    first = tensors[0] if like is None else like
    _check_local(op, first)
    for tensor in tensors:
        _check_local(op, tensor, first)
    return list(tensors)


def _check_shapes(op: str, what: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.shape != like.shape:
            raise RuntimeError(
                f"{op}: {what} must have shape {like._spec.shape}, not {tensor._spec.shape}."
            )


def _check_joined(op: str, whole: Tensor, part: Tensor) -> None:
    _check_local(op, part)
    _check_local(op, whole, part)
    shape = part._spec.shape
    allowed = [(world.size, *shape)]
    if shape:
        allowed.append((world.size * shape[0], *shape[1:]))
    if whole._spec.shape not in allowed:
        raise RuntimeError(
            f"{op}: {world.size} parts of shape {shape} make {' or '.join(map(str, allowed))}, "
            f"not {whole._spec.shape}."
        )
