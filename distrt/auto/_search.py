"""`flow.auto.search`: checks the arguments, and has one rank search on behalf of all."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

from distrt._core.tensor import Tensor, pytree
from distrt._graph.record.bridged import Bridged
from distrt._layout.formatting import type_name
from distrt._layout.placement import Placement
from distrt.auto._strategy import Strategy
from distrt.nn._module import Module
from distrt.nn.parallel._ddp import DistributedDataParallel

_OP = "auto.search"


def search(
    model: Module,
    loss_fn: Callable[..., Tensor],
    batch: Sequence[Any],
    placement: Placement,
    *,
    memory: float | None = None,
) -> Strategy:
    """Choose the layouts with the shortest planned training step that fits in memory.

    It chooses the mesh, the sbps of the batch and of each parameter, the stage of ZeRO and the
    modules to recompute. Each candidate is priced by running an eager step of Adam without data, as
    `distrt plan` does. Nothing is changed or computed. All ranks call it, and get the same result.

    Args:
        model: A module, also one from `flow.from_torch`. Its parameters may be local, global or on
            the meta device.
        loss_fn: `loss_fn(model, *batch)` returns the loss. If you train under autocast, open the
            scope inside it.
        batch: A tuple with one whole batch, as all ranks together see it. Only the shapes and
            dtypes of its tensors matter.
        placement: The ranks and the type of device. Their arrangement does not matter.
        memory: The bytes that each rank may use. The default is 90% of the GPU's memory, or of the
            rank's share of its host's. Under `distrt plan` it is all of the planned device's.

    Returns:
        A `Strategy`. Call its `apply`, and give each batch its `placement` and `batch_sbp`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `memory` is not positive, or the model has no parameter to train.
        RuntimeError: If nothing fits in `memory`, or if `loss_fn` fails.

    Example:
        >>> model = flow.nn.Sequential(flow.nn.Linear(8, 32), flow.nn.Linear(32, 1))
        >>> def loss_fn(model, x):
        ...     return model(x).square().mean()
        >>> x = flow.randn(16, 8)
        >>> strategy = flow.auto.search(model, loss_fn, (x,), flow.placement.all("cpu"))
        >>> model = strategy.apply(model)
        >>> loss_fn(model, flow.distribute(x, strategy.placement, strategy.batch_sbp)).backward()
    """
    # Imported here, since the planner and SciPy would slow every `import distrt`.
    from distrt.auto._job import agreed_strategy
    from distrt.auto._problem import Problem

    if isinstance(model, Module):
        # A model from `from_torch` takes PyTorch's tensors too.
        bridge = next((each for each in model.modules() if isinstance(each, Bridged)), None)
        batch = batch if bridge is None else bridge._import_tensors(batch)
    _check(model, loss_fn, batch, placement, memory)

    def forward(*batch: Any) -> Tensor:
        loss = loss_fn(model, *batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"{loss._spec}." if isinstance(loss, Tensor) else type_name(type(loss))
            raise TypeError(f"loss_fn must return the loss as a tensor of one element, not {found}")
        return loss

    ranks = Placement(placement.type, placement.ranks.ravel())
    problem = Problem(model, forward, tuple(batch), ranks, calls_backward=True)
    limit = None if memory is None else math.ceil(min(memory, sys.maxsize))
    return agreed_strategy(_OP, problem, limit)


def _check(model: object, loss_fn: object, batch: object, ranks: object, memory: object) -> None:
    if not isinstance(model, Module):
        advice = " Convert it with flow.from_torch." if hasattr(model, "named_parameters") else ""
        raise TypeError(f"{_OP}: model must be a flow.nn.Module, not {type(model)}.{advice}")
    if any(isinstance(each, DistributedDataParallel) for each in (model, *model.modules())):
        raise TypeError(
            f"{_OP}: DistributedDataParallel only takes local tensors. Pass the module without "
            "it: the search considers data parallelism itself."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{_OP}: the model has no parameter that requires grad.")
    if not callable(loss_fn):
        raise TypeError(f"{_OP}: loss_fn must be a function of (model, *batch), not {loss_fn!r}.")
    if not isinstance(batch, tuple | list):
        raise TypeError(f"{_OP}: batch must be a tuple such as (x,), not {type(batch).__name__}.")
    for item in batch:
        if hasattr(item, "__dlpack__") and not isinstance(item, Tensor):
            found = type_name(type(item), "Convert it with flow.tensor.")
            raise TypeError(f"{_OP}: batch must hold tensors, not {found}")
    if not pytree.flatten(batch)[0]:
        raise ValueError(f"{_OP}: batch holds no tensor. Pass the whole batch as in (x, y).")
    if not isinstance(ranks, Placement):
        raise TypeError(f"{_OP}: placement must be a flow.placement, not {ranks!r}.")
    if memory is not None:
        if not isinstance(memory, numbers.Real) or isinstance(memory, bool):
            raise TypeError(f"{_OP}: memory is a number of bytes, such as 2**30, not {memory!r}.")
        if not cast(float, memory) > 0:
            raise ValueError(f"{_OP}: memory must be above 0, not {memory}.")
