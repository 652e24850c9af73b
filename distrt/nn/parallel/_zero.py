"""`enable_zero`: data parallelism in which each rank keeps only a shard of the training state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._core.distributed.zero_setup import ZeroConfig
from distrt._core.optimizers import OptimizerBase
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, alias, rebind
from distrt._core.tensor.conversion import convert_member
from distrt._core.trace.origins import explicit_transfers
from distrt.nn._module import Module

_OP = "enable_zero"


@explicit_transfers("ZeRO gives each rank its shard", "enable_zero")
def enable_zero(
    module: Module,
    optimizer: OptimizerBase | Sequence[OptimizerBase] | None,
    stage: int = 2,
    mesh_axis: int = 0,
    *,
    prefetch_bytes: int | None = None,
) -> None:
    """Shard a global module's training state with ZeRO, in place. All ranks call it.

    The training loop stays as it is. Existing gradients and optimizer state are converted, and a
    second call changes the stage.

    Under stage 3 a parameter is gathered for each use, forward and backward. From the second step
    on, parameters are gathered together and ahead of their use, in the order of the step before. A
    parameter that is already split along `mesh_axis` keeps its shards, so a model that was created
    split is never whole. Splits along the other axes are tensor parallelism, and do not change.

    Args:
        module: A module with global parameters, such as `flow.distribute` returns.
        optimizer: Its optimizer, a list of them, or None for a module that is not trained.
        stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too.
        mesh_axis: The axis of the parameters' placements along which the batch is split.
        prefetch_bytes: The most memory that a rank uses for parameters that are gathered ahead
            under stage 3, and again for gradients that are being summed in the background under
            stages 2 and 3. A tensor that is too large for it travels alone. The default is about
            two blocks of a transformer. With 0, these transfers are blocking.

    Raises:
        TypeError: `module`, `optimizer`, `mesh_axis` or `prefetch_bytes` has the wrong type.
        ValueError: `stage` is not 1, 2 or 3, or `prefetch_bytes` is negative.
        IndexError: A parameter's placement has no axis `mesh_axis`.
        RuntimeError: A parameter is local, or is a partial sum along `mesh_axis`.

    Example:
        >>> model = flow.distribute(flow.nn.Linear(2, 4), flow.placement.all("cpu"))
        >>> optimizer = flow.optim.AdamW(model.parameters())
        >>> flow.nn.parallel.enable_zero(model, optimizer, stage=3)
        >>> model.weight.sbp
        (distrt.sbp.split(dim=0),)
    """
    refuse_while_recording(_OP, "changes the parameters' layouts", "Use config.enable_zero.")
    if not isinstance(module, Module):
        raise TypeError(f"{_OP}: expected a module, not {type(module).__name__}.")
    optimizers = checked_optimizers(_OP, optimizer)
    config = checked_config(stage, mesh_axis, prefetch_bytes)

    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for each in optimizers:
        for number, parameter in enumerate(each._all_parameters()):
            names.setdefault(parameter, f"parameter {number} of {type(each).__name__}")
    for parameter, name in names.items():
        config.check(_OP, name, parameter)

    if stage == 3 and any(_was_created_split(parameter, mesh_axis) for parameter in names):
        _gather_buffers(module, mesh_axis)
    config.apply(_OP, list(names))
    for each in optimizers:
        each._zero_setting = config


def checked_config(stage: object, mesh_axis: object, prefetch_bytes: object) -> ZeroConfig:
    if type(stage) is not int or stage not in (1, 2, 3):
        raise ValueError(f"{_OP}: stage must be 1, 2 or 3, not {stage!r}.")
    if type(mesh_axis) is not int:
        raise TypeError(f"{_OP}: mesh_axis must be an integer, not {mesh_axis!r}.")
    if prefetch_bytes is not None and type(prefetch_bytes) is not int:
        raise TypeError(
            f"{_OP}: prefetch_bytes must be an integer or None, not {prefetch_bytes!r}."
        )
    if prefetch_bytes is not None and prefetch_bytes < 0:
        raise ValueError(f"{_OP}: prefetch_bytes must not be negative, but is {prefetch_bytes}.")
    return ZeroConfig(stage, mesh_axis, prefetch_bytes)


def checked_optimizers(op: str, given: object) -> list[OptimizerBase]:
    if given is None:
        return []
    found: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for each in found:
        if not isinstance(each, OptimizerBase):
            raise TypeError(
                f"{op}: optimizer must be a flow.optim.Optimizer, a list of them or None, not "
                f"{type(each).__name__}."
            )
    return found


def _was_created_split(tensor: Tensor, axis: int) -> bool:
    sbp = tensor._spec.computed.layout.sbp
    return -len(sbp) <= axis < len(sbp) and sbp[axis]._dim is not None


def _gather_buffers(module: Module, axis: int) -> None:
    """Gather the buffers that were created split along with the parameters.

    ZeRO does not manage buffers, so ops would split the activations to match them.
    """
    with override(grad_enabled=False):
        for buffer in module.buffers():
            if _was_created_split(buffer, axis):
                layout = buffer._spec.layout.whole_along(axis % len(buffer.sbp))
                rebind(buffer, convert_member(_OP, alias(buffer), layout=layout))
