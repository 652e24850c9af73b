"""Turns the tensor-parallel or expert-parallel plan that a model publishes into sbps."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from distrt._core.tensor import Tensor
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp, split
from distrt.nn._module import Module

_OP = "sbp_from_tp_plan"
#: The dimensions of the weight and of the bias that a style splits, by a part of the style's name.
#: The first match counts. Other styles only say how activations move, which distrt works out.
_STYLES: dict[str, tuple[int, int | None]] = {
    "embedding_rowwise": (0, None),
    "embedding_colwise": (1, None),
    "colwise": (-2, -1),
    "rowwise": (-1, None),
    "grouped_gemm": (0, 0),
}


def sbp_from_tp_plan(
    module: Module,
    placement: Placement,
    plan: Mapping[str, str] | None = None,
    *,
    mesh_axis: int = -1,
    experts: bool = False,
) -> dict[str, tuple[Sbp, ...]]:
    """The sbps for `flow.distribute` that a model's own tensor-parallel plan asks for.

    A plan maps the names of layers or parameters to styles such as "colwise" and "rowwise", and `*`
    in a name stands for a number. The models of transformers publish one as `tp_plan`.

    Args:
        module: The model. Its plan is also found inside a wrapper, such as peft's.
        placement: The placement that it will be distributed on.
        plan: A plan to use in place of the model's own.
        mesh_axis: The axis of the placement that splits the weights. The others broadcast them.
        experts: Whether to use the model's `ep_plan` instead, which splits a mixture of experts by
            expert.

    Returns:
        The sbp of each parameter that is split, by name.

    Raises:
        ValueError: There is no plan, or it splits none of the parameters.
        IndexError: The placement has no axis `mesh_axis`.

    Example:
        >>> model = flow.nn.Sequential(flow.nn.Linear(2, 4), flow.nn.Linear(4, 2))
        >>> world, plan = flow.placement.all("cpu"), {"0": "colwise", "1": "rowwise"}
        >>> list(flow.nn.parallel.sbp_from_tp_plan(model, world, plan))
        ['0.weight', '0.bias', '1.weight']
    """
    axes = len(placement._shape)
    if not -axes <= mesh_axis < axes:
        raise IndexError(f"{_OP}: the placement has {axes} axes, so it has no axis {mesh_axis}.")
    attribute, kind = ("ep_plan", "expert") if experts else ("tp_plan", "tensor")
    owners = [(each, getattr(each, attribute, None)) for each in module.modules()]
    dims: dict[Tensor, int] = {}
    for owner, found in owners if plan is None else [(module, plan)]:
        for parameter, dim in _split_dims(owner, found) if found else ():
            dims.setdefault(parameter, dim % parameter.ndim)
    if not dims:
        example = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}
        if experts:
            example = {"layers.*.experts.weight": "grouped_gemm"}
        raise ValueError(
            f"{_OP}: this {type(module).__name__} has no {kind}-parallel plan that splits a "
            f"parameter. Pass one, such as {example}."
        )
    return {
        name: tuple(split(dims[each]) if axis == mesh_axis % axes else B for axis in range(axes))
        for name, each in module.named_parameters()
        if each in dims
    }


def _split_dims(owner: Module, plan: Mapping[str, str]) -> Iterator[tuple[Tensor, int]]:
    members = [*owner.named_modules(), *owner.named_parameters(remove_duplicate=False)]
    for name, member in members:
        style = plan.get(name) or plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), "")
        dims = next((dims for part, dims in _STYLES.items() if part in style), None)
        if dims is None:
            continue
        if isinstance(member, Tensor):
            pairs = [(member, dims[name.endswith("bias")])]
        else:
            pairs = [(getattr(member, "weight", None), dims[0])]
            pairs.append((getattr(member, "bias", None), dims[1]))
        yield from ((t, dim) for t, dim in pairs if isinstance(t, Tensor) and dim is not None)
