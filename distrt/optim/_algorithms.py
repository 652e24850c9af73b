"""The elementwise optimizers.

`foreach`, `fused`, `capturable` and OneFlow's `contiguous_params` are hints about speed, which
change no value and are not needed here.
"""

from __future__ import annotations

from distrt._core.tensor import Tensor
from distrt._ops.optimizer_steps import AdagradStep, AdamStep, RmspropStep, SgdStep
from distrt.optim._optimizer import Group, Params
from distrt.optim._primitive import PrimitiveOptimizer, UpdateRule


def _flags(group: Group, **others: object) -> dict[str, bool]:
    flags = {"maximize": group["maximize"], "penalizes": group["weight_decay"]} | others
    return {name: bool(value) for name, value in flags.items()}


class SGD(PrimitiveOptimizer):
    """Stochastic gradient descent, with momentum if that is given.

    >>> w = flow.ones(1, requires_grad=True)
    >>> w.sum().backward()
    >>> flow.optim.SGD([w], lr=0.25).step()
    >>> w.item()
    0.75
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("SGD: nesterov=True needs a momentum above 0 and no dampening.")

    def _choose_rule(self, group: Group) -> UpdateRule:
        return UpdateRule(
            SgdStep,
            {"momentum_buffer": 0.0} if group["momentum"] else {},
            [group[key] for key in ("weight_decay", "lr", "momentum", "dampening")],
            _flags(group, nesterov=group["nesterov"]),
            counts_steps=bool(group["momentum"] and group["dampening"]),
        )


class Adam(PrimitiveOptimizer):
    """Steps by the running mean of the gradient over the root of its running mean square.

    Both means start at 0, and are scaled up to make up for that unless OneFlow's
    `do_bias_correction` is False.

    >>> w = flow.ones(1, requires_grad=True)
    >>> (100 * w).sum().backward()
    >>> flow.optim.Adam([w], lr=0.25).step()
    >>> round(w.item(), 4)
    0.75
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        if not do_bias_correction:
            # Otherwise a group has PyTorch's keys and no more.
            defaults["do_bias_correction"] = False
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        betas = group["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"{type(self).__name__}: betas must be two numbers from 0 to below 1, not {betas}."
            )

    def _choose_rule(self, group: Group) -> UpdateRule:
        decay, is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
        return UpdateRule(
            AdamStep,
            dict.fromkeys(names, 0.0),
            [decay, group["lr"], *group["betas"], group["eps"]],
            _flags(group, penalizes=decay and not is_decoupled, shrinks=decay and is_decoupled),
            corrects_bias=bool(group.get("do_bias_correction", True)),
        )


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the parameters instead of adding to their gradients.

    >>> w = flow.ones(1, requires_grad=True)
    >>> w.grad = flow.zeros(1)
    >>> flow.optim.AdamW([w], lr=0.5, weight_decay=0.5).step()
    >>> w.item()
    0.75
    """

    # A state dict that came from Adam must not change the algorithm.
    _keys_kept_on_load = ("params", "decoupled_weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            do_bias_correction=do_bias_correction,
        )


class RMSprop(PrimitiveOptimizer):
    """Steps by the gradient over the root of its running mean square, or variance if `centered`.

    >>> w = flow.ones(1, requires_grad=True)
    >>> w.sum().backward()
    >>> flow.optim.RMSprop([w], lr=0.125, alpha=0.75).step()
    >>> w.item()
    0.75
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        contiguous_params: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _choose_rule(self, group: Group) -> UpdateRule:
        needed = {
            "square_avg": True,
            "grad_avg": group["centered"],
            "momentum_buffer": group["momentum"],
        }
        return UpdateRule(
            RmspropStep,
            {name: 0.0 for name, is_needed in needed.items() if is_needed},
            [group[key] for key in ("weight_decay", "lr", "alpha", "eps", "momentum")],
            _flags(group, centered=group["centered"]),
        )


class Adagrad(PrimitiveOptimizer):
    """Steps by the gradient over the root of the sum of all its squares so far.

    >>> w = flow.ones(1, requires_grad=True)
    >>> (100 * w).sum().backward()
    >>> flow.optim.Adagrad([w], lr=0.25).step()
    >>> w.item()
    0.75
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _choose_rule(self, group: Group) -> UpdateRule:
        return UpdateRule(
            AdagradStep,
            {"sum": float(group["initial_accumulator_value"])},
            [group[key] for key in ("weight_decay", "lr", "lr_decay", "eps")],
            _flags(group),
        )
