"""Muon, the optimizer that steps each matrix by its orthogonalised momentum.

Momentum and the update are elementwise, so they run on shards in any layout. Orthogonalisation
needs a whole matrix. Each rank of a placement therefore receives a different one, all compute at
the same time, and the results go back into the parameters' layouts.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distrt._core.optimizers import evaluate_closure
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.layout import Layout, broadcast_layout
from distrt._layout.placement import Placement
from distrt._ops.creation.filled import filled
from distrt.optim._optimizer import Group, Optimizer, Params, wrap_custom_step
from distrt.optim._settings import check_built_in_settings, refuse_unsupported

#: For each `adjust_lr_fn`, the learning rate's factor for a matrix of this many rows and columns.
_LR_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(Optimizer):
    """Steps by the momentum, with its singular values brought near 1 by Newton-Schulz iteration.

    It takes only matrices. Give biases, norms and embeddings to another optimizer, such as `AdamW`.

    >>> w = flow.zeros(2, 2, requires_grad=True)
    >>> w.grad = flow.tensor([[9.0, 0.0], [0.0, 0.5]])
    >>> flow.optim.Muon([w], lr=1.0).step()
    >>> w.round().tolist()
    [[-1.0, 0.0], [0.0, -1.0]]
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        check_built_in_settings(self, group)
        _check_algorithm(group)

    @wrap_custom_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate_closure(closure)
        refuse_while_recording("step", "changes the optimizer's state", "Use add_optimizer.")
        # A group may have changed since it was added.
        for group in self.param_groups:
            refuse_unsupported(self, group)
            _check_algorithm(group)
        with override(grad_enabled=False, autocast=(), default_layout=None):
            for group in self.param_groups:
                self._step_group(group)
        return loss

    @explicit_transfers("Muon orthogonalises each matrix whole, on one rank", "step")
    def _step_group(self, group: Group) -> None:
        lr, factor = float(group["lr"]), _LR_FACTORS[group["adjust_lr_fn"] or "original"]
        for batch in _batches([p for p in group["params"] if p.grad is not None]):
            # All the matrices arrive before any rank computes, or the ranks would take turns.
            wholes = [convert("step", self._direction(p, group), layout=at) for p, at in batch]
            updates = [_orthogonalized(whole, group) for whole in wholes]
            for (parameter, _), update in zip(batch, updates, strict=True):
                update = convert("step", update, layout=parameter._spec.layout.reduced())
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.add_(update.to(parameter.dtype), alpha=-lr * factor(*parameter.shape))

    def _direction(self, parameter: Tensor, group: Group) -> Tensor:
        """Add the gradient to the momentum, and return the matrix to orthogonalise."""
        state, grad, momentum = self.state[parameter], parameter.grad, group["momentum"]
        assert grad is not None
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = filled(parameter._spec.contiguous(), 0)
        buffer = state["momentum_buffer"].lerp_(grad, 1 - momentum)
        direction = grad.lerp(buffer, momentum) if group["nesterov"] else buffer
        return convert("step", direction, dtypes.bfloat16)


def _check_algorithm(group: Group) -> None:
    for parameter in group["params"]:
        if parameter.ndim != 2:
            raise ValueError(
                f"Muon: takes only 2D parameters, not one of shape {parameter._spec.shape}. "
                "Give it to another optimizer, such as AdamW."
            )
    steps, coefficients, name = group["ns_steps"], group["ns_coefficients"], group["adjust_lr_fn"]
    if not isinstance(steps, numbers.Integral) or not 0 <= int(steps) < 100:
        raise ValueError(f"Muon: ns_steps must be an integer from 0 to 99, not {steps!r}.")
    if len(coefficients) != 3:
        raise ValueError(f"Muon: ns_coefficients must be three numbers, not {coefficients}.")
    if name is not None and name not in _LR_FACTORS:
        raise ValueError(f"Muon: adjust_lr_fn must be one of {[None, *_LR_FACTORS]}, not {name!r}.")


def _batches(parameters: Sequence[Tensor]) -> Iterator[list[tuple[Tensor, Layout]]]:
    """The parameters to step together, each with the layout in which it is orthogonalised.

    A batch has at most one matrix for each rank, which bounds memory. They are of similar size, so
    the ranks finish at about the same time.
    """
    by_placement: dict[Placement | None, list[Tensor]] = {}
    for parameter in sorted(parameters, key=lambda each: -each._spec.numel):
        by_placement.setdefault(parameter._spec.layout.placement, []).append(parameter)
    for placement, members in by_placement.items():
        if placement is None:
            yield from ([(member, member._spec.layout)] for member in members)
            continue
        owners = [broadcast_layout(Placement(placement.type, rank)) for rank in placement._ranks]
        for start in range(0, len(members), len(owners)):
            yield list(zip(members[start : start + len(owners)], owners, strict=False))


def _orthogonalized(x: Tensor, group: Group) -> Tensor:
    """Apply the polynomial `a s + b s^3 + c s^5` repeatedly to the singular values of `x`."""
    a, b, c = group["ns_coefficients"]
    # The iteration multiplies by the Gram matrix of the rows, so there should be few rows.
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    x = x / x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = _addmm(x, _addmm(gram, gram, gram, b, c), x, a, 1)
    return x.T if is_tall else x


def _addmm(addend: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    # A CPU multiplies in float32 anyway, so there the result is rounded only once, as PyTorch's is.
    if addend.is_cpu:
        addend, left, right = addend.float(), left.float(), right.float()
    return addend.addmm(left, right, beta=beta, alpha=alpha).bfloat16()
