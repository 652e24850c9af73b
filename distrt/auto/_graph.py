"""The search behind a graph's `config.enable_auto_parallel`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from distrt._core.optimizers import OptimizerBase, live_optimizers
from distrt._core.tensor import Tensor, pytree
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp
from distrt.auto._job import agreed_strategy
from distrt.auto._problem import Problem
from distrt.nn._module import Module

_OP = "enable_auto_parallel"


def lay_out(
    model: Module,
    optimizers: Sequence[OptimizerBase],
    build: Callable[..., Any],
    arguments: tuple[Any, dict[str, Any]],
    micro_batches: int,
    zero: tuple[int, int] | None,
) -> tuple[Placement, tuple[Sbp, ...]] | None:
    """Search, and apply the strategy to `model`. Returns the layout for the graph's inputs.

    `arguments` are those of one micro-batch. The result is None if there is nothing to choose: the
    parameters are local, or the graph only evaluates a model that is being trained.
    """
    parameters = list(model.parameters())
    meshes = list(dict.fromkeys(each._spec.layout.placement for each in parameters))
    if len(meshes) > 1:
        raise RuntimeError(
            f"{_OP}: the search needs all parameters on one placement, and so does not lay out "
            "pipeline stages. Put the modules on one mesh with flow.distribute."
        )
    mesh = meshes[0] if meshes else None
    if mesh is None or (not optimizers and live_optimizers.stepping(parameters)):
        return None
    tensors, skeleton = pytree.flatten(arguments)
    batch = [each for each in tensors if each._spec.layout.placement == mesh]

    def forward(*given: Tensor) -> Any:
        replaced = dict(zip(map(id, batch), given, strict=True))
        args, kwargs = pytree.unflatten(skeleton, [replaced.get(id(t), t) for t in tensors])
        return build(*args, **kwargs)

    if zero is not None:
        if not -len(mesh._shape) <= zero[1] < len(mesh._shape):
            raise IndexError(f"enable_zero: {mesh._describe()} has no mesh axis {zero[1]}.")
        zero = zero[0], zero[1] % len(mesh._shape)
    # The second micro-batch already meets the gradients of the first, as all later ones do.
    passes = min(micro_batches, 2)
    problem = Problem(model, forward, batch, mesh, False, bool(optimizers), passes, True, zero)
    strategy = agreed_strategy(_OP, problem, None)
    strategy.apply(model, optimizers)
    return mesh, strategy.batch_sbp
