"""The state of one call from distrt into PyTorch code."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from distrt._core.state import override, state
from distrt._core.tensor import Tensor, host, storage_of, wrap
from distrt._layout.layout import Layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B
from distrt._layout.spec import make_spec
from distrt._torch import private_api
from distrt._torch.generators import distrt_as_default, generator_for
from distrt._torch.wrapper import (
    TORCH_DTYPES,
    WrapperTensor,
    distrt_dtype,
    share_with_distrt,
)

#: PyTorch's autocast dtype for each device type in `Scope.device_types`, or None where it is off.
_Autocast = list[torch.dtype | None]


class _Copy(NamedTuple):
    """The distrt tensor that stands for an ordinary PyTorch tensor during a call."""

    original: weakref.ref[torch.Tensor]
    tensor: Tensor


class _Thread(threading.local):
    #: The innermost scope, while PyTorch code is running for distrt.
    scope: Scope | None = None


thread = _Thread()


class Scope:
    """Keeps the two libraries' modes in step, and brings ordinary PyTorch tensors into distrt."""

    def __init__(self, layout: Layout) -> None:
        #: Where tensors that the PyTorch code makes go: a device, or broadcast on a placement.
        self.layout = layout
        #: A model sees every tensor on the "cpu", but may also name "cuda" outright.
        self.device_types = sorted({"cpu", layout.device.type})
        #: By the id of the PyTorch tensor.
        self._copies: dict[int, _Copy] = {}
        #: What an operator last raised. TorchScript's interpreter drops the message.
        self.operator_error: Exception | None = None

    # Grad mode and autocast

    @contextlib.contextmanager
    def entered(self, obeys_pytorch: bool) -> Iterator[None]:
        """Give PyTorch the grad mode and the autocast scope that distrt has, for a block.

        With `obeys_pytorch`, a `torch.no_grad` or `torch.autocast` that is already open counts too.
        """
        outer = self._pytorch_autocast()
        low = dict(state.autocast).get(self.layout.device.type)
        self._at_entry: _Autocast = [None if low is None else TORCH_DTYPES[low]] * len(outer)
        self._seen = self._at_entry
        records = state.grad_enabled and (torch.is_grad_enabled() or not obeys_pytorch)
        previous, thread.scope = thread.scope, self
        try:
            with (
                override(default_layout=self.layout, grad_enabled=records, autocast=state.autocast),
                torch.set_grad_enabled(records),
                private_api.compiling(state.executor.is_dry_run),
                private_api.without_compilers(),
                # TorchScript's fused kernels would read the memory that wrappers do not have.
                torch.jit.optimized_execution(False),
                distrt_as_default(),
            ):
                self._set_pytorch_autocast(outer if obeys_pytorch and any(outer) else self._seen)
                yield
                self._write_back()
        except RuntimeError as error:
            if self.operator_error and "TorchScript interpreter" in str(error):
                raise self.operator_error from error
            raise
        finally:
            thread.scope = previous
            self._set_pytorch_autocast(outer)

    def follow_pytorch(self) -> None:
        """Give distrt the modes that the PyTorch code has set. This comes before every function."""
        state.grad_enabled = torch.is_grad_enabled()
        if (now := self._pytorch_autocast()) != self._seen:
            self._seen = now
            low = next((each for each in now if each != self._at_entry[0]), now[0])
            scope = dict(state.autocast)
            scope.pop(self.layout.device.type, None)
            if low is not None:
                scope[self.layout.device.type] = distrt_dtype(low)
            state.autocast = tuple(sorted(scope.items()))

    def _pytorch_autocast(self) -> _Autocast:
        return [
            torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None
            for each in self.device_types
        ]

    def _set_pytorch_autocast(self, dtypes: _Autocast) -> None:
        for device_type, dtype in zip(self.device_types, dtypes, strict=True):
            torch.set_autocast_enabled(device_type, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device_type, dtype)

    # Tensors

    def unwrap(self, value: Any) -> Any:
        """An argument of a PyTorch function, as distrt's function takes it."""
        kind = type(value)
        if kind is WrapperTensor:
            return value.wrapped
        if kind is tuple or kind is list:
            return kind([self.unwrap(each) for each in value])
        if kind is slice:
            return slice(*self.unwrap((value.start, value.stop, value.step)))
        if kind is torch.dtype:
            return distrt_dtype(value)
        if isinstance(value, tuple):
            return self.unwrap(tuple(value))
        if issubclass(kind, torch.Generator):
            return generator_for(value)
        return self.copy_of(value) if isinstance(value, torch.Tensor) else value

    def copy_of(
        self, original: torch.Tensor, *, compares_ranks: bool = False, is_kept: bool = True
    ) -> Tensor:
        """The distrt tensor for an ordinary PyTorch tensor, which all ranks must hold alike.

        If it `is_kept`, it is one copy for the whole call, so that writes to it last. The ranks
        compare their values at once with `compares_ranks`, and otherwise when a result next moves.
        """
        if isinstance(original, WrapperTensor):
            return original.wrapped
        known = self._copies.get(id(original))
        if known is not None and known.original() is original:
            return known.tensor
        with private_api.no_torch_function():
            if original.requires_grad and state.grad_enabled:
                raise RuntimeError(
                    f"A PyTorch tensor of shape {tuple(original.shape)} requires grad, but "
                    "distrt's backward cannot reach it. Register it as a parameter of the module "
                    "before flow.from_torch, or pass a distrt tensor."
                )
            source = original if is_kept else original.clone()
        tensor = _replicated(share_with_distrt(source), self.layout, compares_ranks)
        if is_kept:
            self._copies[id(original)] = _Copy(weakref.ref(original), tensor)
        return tensor

    def _write_back(self) -> None:
        """Pass writes to the copies on to the PyTorch tensors that outlive the call."""
        for reference, tensor in self._copies.values():
            if (original := reference()) is not None and storage_of(tensor).memory.writes:
                values = tensor.detach()
                if values.is_global:
                    values = values.to_global(Placement.all("cpu"), B).to_local()
                share_with_distrt(original).copy_(values.cpu())


def _replicated(local: Tensor, layout: Layout, compares_ranks: bool) -> Tensor:
    """A copy in `layout` of a local tensor on the CPU, which all ranks hold alike."""
    if state.executor.is_dry_run:
        # These ops are recorded, so each replay reads the values that the memory has by then.
        spec = make_spec(local.shape, local.dtype, layout)
        if spec.box is None:
            return wrap(None, spec)
        return wrap(local.to(layout.device, copy=True).contiguous()._data, spec)
    values = host.whole_value("from_torch", local)
    lineage = 0
    if layout.placement is not None:
        lineage = host.agreed_digest(_GIVEN, values) if compares_ranks else host.digest(values)
    return host.from_whole(values, layout, lineage)


_GIVEN = "A PyTorch tensor that is passed to a global module"
