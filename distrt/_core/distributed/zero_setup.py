"""Converts parameters, with their gradients and optimizer state, to a stage of ZeRO."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distrt._core.distributed import zero
from distrt._core.distributed.zero_gather import split_along
from distrt._core.distributed.zero_prefetch import end_pass
from distrt._core.optimizers import live_optimizers
from distrt._core.state import override
from distrt._core.tensor import Tensor, alias, leaf_of, rebind
from distrt._core.tensor.conversion import convert, convert_member
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.layout import Layout
from distrt._layout.sbp import B, P
from distrt._layout.spec import Spec


class ZeroConfig(NamedTuple):
    """The arguments of `enable_zero`. Optimizers keep them, and so pickle them."""

    #: Stage 0 turns ZeRO off, and leaves the parameters in the sbps that they are stored in.
    stage: int
    #: A negative axis counts from the end.
    mesh_axis: int
    prefetch_bytes: int | None = None

    def check(self, op: str, name: str, parameter: Tensor) -> None:
        """Raise if ZeRO cannot shard `parameter`."""
        spec = parameter._spec
        axes = len(spec.layout.sbp)
        if parameter.is_local:
            raise RuntimeError(
                f"{op}: {name} is a local tensor, and ZeRO shards global ones. Call "
                "flow.distribute(module, placement) first, with no DistributedDataParallel around "
                "it, and give it batches with sbp=flow.sbp.split(0)."
            )
        if not -axes <= self.mesh_axis < axes:
            raise IndexError(
                f"{op}: mesh_axis {self.mesh_axis} is out of range for {name} ({spec}), whose "
                f"placement has {axes} mesh {'axis' if axes == 1 else 'axes'}."
            )
        if spec.layout.sbp[self.mesh_axis] is P:
            raise RuntimeError(
                f"{op}: {name} ({spec}) is a partial sum along mesh axis {self.mesh_axis}, which "
                "ZeRO cannot shard. Make it broadcast there."
            )

    @explicit_transfers("ZeRO gives each rank its shard", "enable_zero")
    def apply(self, op: str, parameters: Sequence[Tensor]) -> None:
        """Convert parameters that have passed `check`, one at a time to keep memory low."""
        optimizers = live_optimizers.with_state_for(parameters)
        with override(grad_enabled=False, autocast=(), default_layout=None):
            for parameter in parameters:
                spec, partition = self._choose(parameter._spec)
                if spec is not parameter._spec or partition != zero.partition_of(parameter):
                    _convert(op, parameter, spec, partition)
                layout = zero.optimizer_spec(parameter).layout
                for state in filter(None, [each.state.get(parameter) for each in optimizers]):
                    for key, value in state.items():
                        if _belongs_to(value, parameter):
                            state[key] = _moved(op, value, layout)
        nbytes = self.prefetch_bytes
        if nbytes is None:
            nbytes = default_prefetch_bytes(zero.gathered_nbytes(p._spec) for p in parameters)
        for parameter in parameters:
            zero.set_prefetch_bytes(parameter, nbytes)
            end_pass(parameter.placement)

    def _choose(self, spec: Spec) -> tuple[Spec, zero.Partition | None]:
        """The spec and the partition that a parameter of `spec` gets at this stage."""
        if self.stage == 0:
            return spec.stored, None
        axis = self.mesh_axis % len(spec.layout.sbp)
        if self.stage == 3 and spec.gather_axis == axis and spec.layout.sbp[axis] is not B:
            return spec, None
        spec = spec.computed
        if spec.layout.sbp[axis] is not B:
            return spec.gathered_along(axis if self.stage == 3 else None), None
        layout = split_along(spec, axis)
        if layout is None:
            return spec, None
        if self.stage == 3:
            return spec.with_layout(layout).gathered_along(axis), None
        dim = layout.sbp[axis]._dim
        assert dim is not None
        return spec, zero.Partition(axis, dim, splits_gradient=self.stage == 2)


#: The name that pickled optimizers of release 36a8304 use.
Zero = ZeroConfig


def default_prefetch_bytes(parameter_bytes: Iterable[int]) -> int:
    """Room for about two blocks of a transformer, and for at most a third of a model over 3 MiB.

    A block has three or four times the bytes of its typical matrix, which is taken to be the
    parameter that holds the median byte.
    """
    sizes = sorted(parameter_bytes) or [0]
    totals = list(itertools.accumulate(sizes))
    typical = sizes[bisect.bisect_left(totals, totals[-1] / 2)]
    return max(min(8 * typical, totals[-1] // 3), 1 << 20)


def _convert(op: str, parameter: Tensor, spec: Spec, partition: zero.Partition | None) -> None:
    # Rebinding tells a graph that has recorded the parameter to record again.
    rebind(parameter, convert_member(op, alias(parameter), layout=spec.layout))
    parameter._spec = parameter._spec.gathered_along(spec.gather_axis)
    zero.set_partition(parameter, partition)
    if parameter.grad is not None:
        parameter.grad = _moved(op, parameter.grad, leaf_of(parameter).specs[0].layout)


def _belongs_to(value: object, parameter: Tensor) -> bool:
    """Whether a value in an optimizer's state has one element for each of the parameter's."""
    if not isinstance(value, Tensor) or not value.ndim or not value.is_global:
        return False
    return (value.shape, value.placement) == (parameter.shape, parameter.placement)


def _moved(op: str, tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if tensor._spec.layout is layout else convert(op, alias(tensor), layout=layout)
