"""ZeRO's interface to the rest of distrt: which tensors it manages, and how it lays them out.

ZeRO saves memory in data parallelism by sharding the training state along one mesh axis. It leaves
one of two marks on a parameter:

- Under stages 1 and 2 the parameter stays whole, and its leaf has a `Partition`. Each rank steps
  only its partition, and keeps optimizer state (and under stage 2 the gradient) only for that.
- Under stage 3 the parameter itself is stored split, and its spec has a `gather_axis`. Ops see it
  as broadcast along that axis, and gather it for each use. Its views, copies and gradient carry
  the same mark, and so does a gradient under stage 2.

Other code asks the functions below, and does not interpret the marks. There are two exceptions.
In-place writes, copies and the `*_like` functions test `gather_axis` inline, because they run on
every call and a function call would slow them. The trace reads it to explain a transfer.

The work is done by `zero_setup` (converting parameters), `zero_gather` (stage 3's operands),
`zero_prefetch` (gathering them ahead of their use), `zero_step` (the optimizer's step) and
`zero_collectives` (the bucketed transfers). `Tensor` imports this module, so it imports none of
those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._core.autograd.tape import Leaf, leaf_of
from distrt._layout.layout import Layout
from distrt._layout.sbp import split
from distrt._layout.spec import Spec

if TYPE_CHECKING:
    from distrt._core.tensor import Tensor


class Partition(NamedTuple):
    """How stages 1 and 2 divide a whole parameter among the ranks. Pickles store the fields."""

    #: The mesh axis whose ranks each take one partition.
    axis: int
    #: The tensor dimension that is cut.
    dim: int
    #: True under stage 2.
    splits_gradient: bool

    def of(self, spec: Spec) -> Spec:
        """The spec whose shards are the partitions of a parameter of `spec`."""
        sbp = [split(self.dim) if a == self.axis else s for a, s in enumerate(spec.layout.sbp)]
        return spec.with_layout(spec.layout.with_sbp(sbp))


# Questions about a parameter


def manages(tensor: Tensor) -> bool:
    """Whether any stage of ZeRO applies to `tensor`."""
    leaf = tensor._leaf
    return tensor._spec.gather_axis is not None or (leaf is not None and leaf.partition is not None)


def stage_of(parameter: Tensor) -> int:
    """1, 2 or 3, or 0 if ZeRO does not manage `parameter`."""
    if gathers_on_use(parameter._spec):
        return 3
    partition = partition_of(parameter)
    return 0 if partition is None else 1 + partition.splits_gradient


def partition_of(tensor: Tensor) -> Partition | None:
    return None if tensor._leaf is None else tensor._leaf.partition


def shards_gradient(leaf: Leaf) -> bool:
    """Whether each rank keeps only a shard of the leaf's gradient, as under stages 2 and 3.

    Such a gradient should be reduced as soon as it is complete, so that no rank holds many whole.
    """
    return leaf.specs[0].gather_axis is not None


def optimizer_spec(parameter: Tensor) -> Spec:
    """The spec in which an optimizer steps `parameter` and keeps its state, with ZeRO or not."""
    partition = partition_of(parameter)
    return parameter._spec.stored if partition is None else partition.of(parameter._spec)


def keeps_partition(parameter: Tensor, values: Tensor) -> bool:
    """Whether `parameter` has a partition, and will still have it once it is bound to `values`."""
    return partition_of(parameter) is not None and _is_cut_alike(parameter._spec, values._spec)


def _is_cut_alike(old: Spec, new: Spec) -> bool:
    return (old.shape, old.layout.sbp) == (new.shape, new.layout.sbp)


# Questions about a spec


def gathers_on_use(spec: Spec) -> bool:
    """Whether a tensor of `spec` is only stored split, and is gathered for each op."""
    return spec.gather_axis is not None


def gathered_nbytes(spec: Spec) -> int:
    """A rank's mean bytes of a tensor of `spec` as ops see it. It is the same on all ranks."""
    layout = spec.computed.layout
    return spec.nbytes // math.prod(n for dim in range(spec.ndim) for n in layout.parts(dim))


def inherit(spec: Spec, source: Spec) -> Spec:
    """`spec` for a view, cast or copy of `source`, which is gathered on use if `source` is."""
    return spec.gathered_along(source.gather_axis)


def storage_layout(spec: Spec, wanted: Layout) -> Layout:
    """Where to move a tensor of `spec` so that ops see it in `wanted`. Shards stay shards."""
    if gathers_on_use(spec) and wanted.sbp == spec.computed.layout.sbp:
        return wanted.with_sbp(spec.layout.sbp)
    return wanted


def describe(spec: Spec) -> str | None:
    """A sentence for users about what ZeRO does with a tensor of `spec`, if anything."""
    if spec.gather_axis is None:
        return None
    return f"ZeRO shards: an op gathers them along mesh axis {spec.gather_axis}."


# Keeping the marks when a tensor is changed, copied or pickled


def set_partition(tensor: Tensor, partition: Partition | None) -> None:
    """Set or clear the partition, and update the spec that the tensor's gradient must have."""
    if partition is None and tensor._leaf is None:
        return
    leaf, spec = leaf_of(tensor), tensor._spec
    if partition is not None and partition.splits_gradient:
        spec = partition.of(spec).gathered_along(partition.axis)
    leaf.partition, leaf.specs = partition, (spec,)


def prefetch_bytes_of(tensor: Tensor) -> int:
    return 0 if tensor._leaf is None else tensor._leaf.prefetch_bytes


def set_prefetch_bytes(tensor: Tensor, nbytes: int) -> None:
    if nbytes != prefetch_bytes_of(tensor):
        leaf_of(tensor).prefetch_bytes = nbytes


def copy_settings(source: Tensor, copy: Tensor) -> None:
    set_partition(copy, partition_of(source))
    set_prefetch_bytes(copy, prefetch_bytes_of(source))


def replace_spec(tensor: Tensor, spec: Spec) -> None:
    """Give `tensor` another spec. ZeRO goes on managing it if shape and sbp are unchanged."""
    partition = None
    if _is_cut_alike(tensor._spec, spec):
        partition = partition_of(tensor)
        if gathers_on_use(tensor._spec):
            spec = inherit(spec, tensor._spec)
    tensor._spec = spec
    set_partition(tensor, partition)


def pickled_fields(tensor: Tensor) -> dict[str, Any]:
    """The marks as plain data. The keys are part of the pickle format."""
    fields: dict[str, Any] = {}
    if gathers_on_use(tensor._spec):
        fields["gather_axis"] = tensor._spec.gather_axis
    if (partition := partition_of(tensor)) is not None:
        fields["share"] = tuple(partition)
    if nbytes := prefetch_bytes_of(tensor):
        fields["prefetch_bytes"] = nbytes
    return fields


def restore_pickled(tensor: Tensor, record: Mapping[str, Any]) -> None:
    """Put the marks from `pickled_fields` on a new tensor."""
    tensor._spec = tensor._spec.gathered_along(record.get("gather_axis"))
    set_partition(tensor, Partition(*record["share"]) if "share" in record else None)
    set_prefetch_bytes(tensor, record.get("prefetch_bytes", 0))
