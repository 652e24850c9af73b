"""Loss scaling, which keeps float16 gradients from rounding to zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distrt._backends import backend_for
from distrt._core.optimizers import BuiltInOptimizerBase, OptimizerBase, global_hooks, is_built_in
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.mutation import update
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.layout import HOST, local_layout
from distrt._layout.spec import make_spec
from distrt._ops.creation.filled import filled
from distrt._ops.layout_copies import Copies
from distrt._ops.optimizer_steps import UpdateScale
from distrt._ops.total_norm import rescale_gradients, total_norm


@dataclass
class _Verdict:
    """One optimizer's overflow check since the last `update`, and whether it has stepped."""

    #: A local 0-d bool that is the same on every rank.
    overflowed: Tensor
    has_stepped: bool = False


class GradScaler:
    """Scales the loss up and the gradients down again, and skips the steps that overflow.

    All ranks call `unscale_` and `step`, even for local parameters. If a gradient overflows on any
    rank, every rank skips the step, so all ranks keep the same scale.

    Args:
        device: Has no effect, since one scaler serves every device.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.
        enabled: With False, nothing is scaled and `step` just calls the optimizer's.

    Raises:
        TypeError: The first argument is not a device.
        ValueError: `init_scale` is not positive and finite, `growth_factor` is not above 1,
            `backoff_factor` is not between 0 and 1, or `growth_interval` is less than 1.

    Example:
        >>> w = flow.ones(1, requires_grad=True)
        >>> optimizer, scaler = flow.optim.SGD([w], lr=0.25), flow.amp.GradScaler(init_scale=1024)
        >>> for slope in (float("inf"), 1.0):
        ...     optimizer.zero_grad()
        ...     scaler.scale((w * slope).sum()).backward()
        ...     scaler.step(optimizer)
        ...     scaler.update()
        >>> w.item(), scaler.get_scale()
        (0.75, 512.0)
    """

    def __init__(
        self,
        device: str | Device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | Device):
            raise TypeError(
                f"GradScaler: the first argument is a device, not {device!r}. Use init_scale=."
            )
        Device(device)
        self._enabled = enabled
        self._verdicts: dict[OptimizerBase, _Verdict] = {}
        # The scale and the count of steps without overflow are local, and the same on every rank.
        self._scale = filled(make_spec((), dtypes.float32, HOST), _checked_scale(init_scale))
        self._streak = filled(make_spec((), dtypes.int32, HOST), 0)
        self._configure(growth_factor, backoff_factor, growth_interval)

    def _configure(self, growth: float, backoff: float, interval: int) -> None:
        if self._enabled and not (growth > 1 and 0 < backoff < 1 and interval >= 1):
            raise ValueError(
                "GradScaler: growth_factor must be above 1, backoff_factor between 0 and 1 and "
                f"growth_interval at least 1, but they are {growth}, {backoff} and {interval}."
            )
        self._growth, self._backoff, self._interval = float(growth), float(backoff), int(interval)

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of a sequence of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            layout = outputs._spec.layout
            if outputs.is_cuda and not self._scale.is_cuda and layout.includes_this_rank:
                # With both on the GPU, a step need not wait for the device.
                gpu = local_layout(backend_for(layout.device).device)
                self._scale = convert("scale", self._scale, layout=gpu)
                self._streak = convert("scale", self._streak, layout=gpu)
            return outputs * Copies("scale", self._scale)[layout]
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError(f"scale: expected tensors, not {type(outputs).__name__}.")
        scaled = [self.scale(output) for output in outputs]
        return tuple(scaled) if isinstance(outputs, tuple) else scaled

    @explicit_transfers("the ranks agree on whether any overflowed")
    def unscale_(self, optimizer: OptimizerBase) -> None:
        """Divide the gradients by the scale now, as clipping needs, rather than in `step`."""
        if not self._enabled:
            return
        if optimizer in self._verdicts:
            done = "step()" if self._verdicts[optimizer].has_stepped else "unscale_()"
            raise RuntimeError(
                f"unscale_: {done} has already been called on this optimizer since the last "
                "update()."
            )
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(p.requires_grad for p in parameters if p._spec.dtype is dtypes.float16):
            raise ValueError(
                "unscale_: float16 gradients would round to zero again. Keep the parameters in "
                "float32, and compute in float16 with flow.autocast."
            )
        with override(grad_enabled=False, autocast=()):
            rescale_gradients(parameters, Copies("unscale_", 1 / self._scale))
            largest = total_norm("unscale_", parameters, math.inf, always_agree=True).value
            overflowed = convert("unscale_", ~largest.isfinite(), layout=self._scale._spec.layout)
        self._verdicts[optimizer] = _Verdict(overflowed)

    def step(self, optimizer: OptimizerBase, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, and call `optimizer.step` unless there is an overflow."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("step: a closure cannot be used with a GradScaler that is enabled.")
        if optimizer not in self._verdicts:
            self.unscale_(optimizer)
        verdict = self._verdicts[optimizer]
        if verdict.has_stepped:
            raise RuntimeError("step: step() has already been called since the last update().")
        verdict.has_stepped = True
        for hook in global_hooks.of("scaled_step"):
            hook(optimizer, verdict.overflowed)
        is_plain_call = not args and not kwargs and is_built_in(optimizer, "step")
        if is_plain_call and isinstance(optimizer, BuiltInOptimizerBase):
            optimizer._scaled_step(Copies("step", verdict.overflowed))
            return None
        # A custom `step` cannot skip itself, so the flag is read here, which waits for the device.
        return None if verdict.overflowed.item() else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration: adjust the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale.fill_(_checked_scale(new_scale))
        elif self._verdicts:
            flags = [verdict.overflowed for verdict in self._verdicts.values()]
            overflowed = functools.reduce(Tensor.logical_or, flags)
            settings = (self._growth, self._backoff, self._interval)
            update(UpdateScale, (self._scale, self._streak), overflowed, *settings)
        else:
            raise RuntimeError("update: no gradients have been checked. Call step() first.")
        self._verdicts.clear()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """The current scale, or 1 if the scaler is disabled. Never communicates."""
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth

    def get_backoff_factor(self) -> float:
        return self._backoff

    def get_growth_interval(self) -> int:
        return self._interval

    def set_growth_factor(self, new_factor: float) -> None:
        self._configure(new_factor, self._backoff, self._interval)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._configure(self._growth, new_factor, self._interval)

    def set_growth_interval(self, new_interval: int) -> None:
        self._configure(self._growth, self._backoff, new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, under PyTorch's keys. It is empty if the scaler is disabled."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth,
            "backoff_factor": self._backoff,
            "growth_interval": self._interval,
            "_growth_tracker": int(self._streak),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("load_state_dict: the dict is empty, as a disabled scaler's is.")
        scale, streak = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
        self._configure(
            state_dict["growth_factor"], state_dict["backoff_factor"], state_dict["growth_interval"]
        )
        self._scale.fill_(scale)
        self._streak.fill_(streak)


class StaticGradScaler(GradScaler):
    """A `GradScaler` whose scale never changes by itself. A step that overflows is still skipped.

    Args:
        scale_factor: The scale.

    Raises:
        ValueError: `scale_factor` is not positive and finite.

    Example:
        >>> flow.amp.StaticGradScaler(128).get_scale()
        128.0
    """

    def __init__(self, scale_factor: float) -> None:
        super().__init__(init_scale=scale_factor)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if new_scale is None:
            self._verdicts.clear()
        else:
            super().update(new_scale)


def _checked_scale(scale: float | Tensor) -> float:
    value = float(scale)
    if not 0 < value < math.inf:
        raise ValueError(f"GradScaler: the scale must be positive and finite, not {value}.")
    return value
