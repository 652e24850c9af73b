"""Converts a module's tensors to another dtype, device or layout.

This is behind `Module.to`, `Module.to_global` and `distribute`. Parameters keep their identity, and
their gradients and optimizer state are converted with them.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt import _transport as transport
from distrt._core.distributed import zero
from distrt._core.distributed.local_global import SbpLike, to_global, to_local
from distrt._core.optimizers import live_optimizers
from distrt._core.state import override
from distrt._core.tensor import Tensor, alias, rebind
from distrt._core.tensor.conversion import convert, convert_member, on_device
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.layout import HOST, parse_layout
from distrt._layout.placement import Placement
from distrt._ops.creation import zeros
from distrt._ops.layout_copies import placed
from distrt.nn._placements import module_placements

if TYPE_CHECKING:
    from distrt.nn._module import Module

#: Converts one parameter or buffer, and each tensor of the same shape that belongs to it.
Conversion = Callable[[Tensor], Tensor]


class _Entry(NamedTuple):
    """A parameter or a buffer, under the first of its names."""

    name: str
    tensor: Tensor
    conversion: Conversion
    #: The optimizers' states for it.
    states: list[MutableMapping[str, Any]]

    def state_tensors(self) -> Iterator[tuple[MutableMapping[str, Any], str]]:
        for state in self.states:
            yield from ((state, key) for key, value in state.items() if isinstance(value, Tensor))

    def describe(self, with_shape: bool) -> str:
        extras = ["grad"] * (self.tensor.grad is not None) + [k for _, k in self.state_tensors()]
        text = f"{self.name} {self.tensor._spec.shape}" if with_shape else self.name
        return f"{text} with {', '.join(extras)}" if extras else text


@explicit_transfers("the program changes a module's layout")
def convert_module(
    op: str,
    module: Module,
    choose: Callable[[str, Tensor], Conversion],
    *,
    makes_global: bool = False,
    are_whole: bool = False,
) -> None:
    """Convert each parameter and buffer by `choose(name, tensor)`, or raise and change nothing.

    With `makes_global`, the ranks first check that they have the same local tensors. With
    `are_whole` they compare shapes too, since the tensors are whole copies and not pieces.
    """
    _warn_of_apply(op, module)
    parameters = {tensor: name for name, tensor in module.named_parameters()}
    names = {tensor: name for name, tensor in module.named_buffers()} | parameters
    optimizers = live_optimizers.with_state_for(list(parameters))
    entries = [
        _Entry(name, t, choose(name, t), [o.state[t] for o in optimizers if o.state.get(t)])
        for t, name in names.items()
    ]
    if makes_global and any(tensor.is_local for tensor in names):
        check_ranks_alike(op, [entry.describe(are_whole) for entry in entries])

    commits: list[Callable[[], None]] = []
    buffers: dict[Tensor, Tensor] = {}
    with override(grad_enabled=False, autocast=(), default_layout=None):
        for entry in entries:
            source = alias(entry.tensor)
            try:
                result = entry.conversion(source)
            except Exception as error:
                error.add_note(f"This was at {entry.name}. The module has not been changed.")
                raise
            if result is source:
                continue
            target = entry.tensor
            if target not in parameters:
                # A buffer is replaced, since the code that registered it may still use it.
                target = buffers[entry.tensor] = alias(result)
                target.requires_grad = entry.tensor.requires_grad
            commits += _commits(op, entry, target, result)
    for commit in commits:
        commit()
    for owner in module.modules():
        for name, buffer in owner._buffers.items():
            owner._buffers[name] = buffers.get(buffer, buffer)


def _warn_of_apply(op: str, module: Module) -> None:
    for kind in dict.fromkeys(map(type, module.modules())):
        if hasattr(kind, "_apply"):
            warnings.warn(
                f"{op}: {kind.__name__} defines _apply, which PyTorch calls to convert a module's "
                "other tensors, and distrt does not. Register them with register_buffer, with "
                "persistent=False to keep them out of the state dict.",
                stacklevel=5,
            )


def _commits(op: str, entry: _Entry, target: Tensor, result: Tensor) -> list[Callable[[], None]]:
    """Convert a tensor's gradient and optimizer state, but do not install anything yet.

    Returns the functions that install the results. They cannot fail.
    """
    old = entry.tensor._spec

    def follow(tensor: Tensor) -> Tensor:
        tensor = alias(tensor)
        if result.is_local and tensor.is_global:
            # Match the parameter's layout first, so that both give the same local piece.
            tensor = convert(op, tensor, layout=old.layout)
        if zero.keeps_partition(entry.tensor, result):
            # State that ZeRO has partitioned keeps its sbp, and is never gathered on the way.
            layout = result._spec.layout.with_sbp(tensor.sbp)
            # A move alone must not round a float32 master copy to its parameter's dtype.
            is_cast = result.dtype is not old.dtype and tensor.dtype.is_floating_point
            return alias(convert(op, tensor, result.dtype if is_cast else None, layout))
        return alias(entry.conversion(tensor))

    grad = None if entry.tensor.grad is None else follow(entry.tensor.grad)
    commits: list[Callable[[], None]] = [
        functools.partial(rebind, target, result),
        functools.partial(setattr, target, "grad", grad),
    ]
    for state, key in entry.state_tensors():
        value = state[key]
        if key == "step":
            value = _moved_step_count(op, value, result)
        elif value._spec.shape == old.shape:
            value = follow(value)
        commits.append(functools.partial(state.__setitem__, key, value))
    return commits


def _moved_step_count(op: str, count: Tensor, parameter: Tensor) -> Tensor:
    if count.is_global and parameter.is_local:
        count = zeros((), dtype=count.dtype) if count._data is None else to_local(count)
    return placed(op, count, parameter._spec.layout.replicated())


def check_ranks_alike(
    op: str,
    descriptions: list[str],
    subject: str = "local tensors",
    advice: str = "pass the same tensors, with the same gradients and optimizer state present",
) -> None:
    """Raise on every rank unless all of them pass the same `descriptions` of their `subject`."""
    descriptor = transport.CollectiveDescriptor(f"{op}: comparing the ranks' {subject}")
    reports = transport.current.gather_objects(transport.world_group(), descriptor, descriptions)
    for rank, report in enumerate(reports):
        for first, other in itertools.zip_longest(reports[0], report, fillvalue="nothing"):
            if first != other:
                raise RuntimeError(
                    f"{op}: rank 0 has {first} where rank {rank} has {other}. Every rank must "
                    f"{advice}."
                )


def cast(module: Module, device: Device | None, dtype: DType | None, everything: bool) -> None:
    """`Module.to`. The dtype applies to floating point tensors, unless `everything` is set."""

    def choose(name: str, tensor: Tensor) -> Conversion:
        wanted = dtype if everything or tensor.dtype.is_floating_point else None
        if wanted is not None and tensor.requires_grad and not wanted.is_floating_point:
            raise RuntimeError(f"to: {name} requires grad, so it cannot become {wanted}.")

        def conversion(source: Tensor) -> Tensor:
            layout = source._spec.layout
            layout = on_device(layout, device) if device else layout
            return convert_member("to", source, wanted, layout)

        return conversion

    convert_module("to", module, choose)
    if device is not None:
        module_placements.record_device_type(module, device.type)


def make_global(module: Module, placement: Placement | None, sbp: SbpLike | None) -> None:
    def choose(name: str, tensor: Tensor) -> Conversion:
        own = tensor._spec.layout if tensor.is_global else HOST
        layout = parse_layout(
            f"to_global of {name}",
            own.placement if placement is None else placement,
            (own.sbp or None) if sbp is None else sbp,
            # A local tensor's shape may differ by rank, so the ranks check it together.
            tensor._spec.shape if tensor.is_global else None,
        )
        # Local pieces would have to tell each other their shapes.
        if tensor.is_meta and (tensor.is_global or layout is layout.replicated()):
            return functools.partial(convert_member, "to_global", layout=layout)
        return functools.partial(to_global, placement=layout.placement, sbp=layout.sbp)

    convert_module("to_global", module, choose, makes_global=True)
    if isinstance(placement, Placement):
        module_placements.record(module, placement)


def make_local(module: Module) -> None:
    convert_module("to_local", module, lambda name, tensor: to_local)
    module_placements.record(module, None)
