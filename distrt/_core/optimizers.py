"""What modules, graphs, ZeRO and the gradient scaler know of optimizers.

`distrt.optim` implements these interfaces and `distrt.nn` and `distrt.amp` use them, so that
`nn` and `optim` need not import each other.
"""

from __future__ import annotations

import functools
import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from distrt._core.hook_tables import Hook, Hooks
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, alias
from distrt._layout.layout import HOST

if TYPE_CHECKING:
    from distrt._core.distributed.zero_setup import ZeroConfig
    from distrt._ops.layout_copies import Copies

#: The step hooks that apply to all optimizers. Those of "scaled_step" are given the optimizer and
#: the overflow flag before a gradient scaler's step, so that `distrt verify` sees a skipped one.
global_hooks = Hooks()


class OptimizerBase:
    """The part of `optim.Optimizer` that other packages rely on."""

    param_groups: list[dict[str, Any]]
    state: defaultdict[Tensor, dict[str, Any]]
    #: Set by `enable_zero`, and applied to the parameter groups that are added later.
    _zero_setting: ZeroConfig | None = None
    _optimizer_hooks: Hooks | None = None
    #: Whether a step with hooks is running, so that `super().step()` must not call them again.
    _is_in_hooked_step = False

    def _all_parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _hooks_of(self, event: str) -> list[Hook]:
        return [] if self._optimizer_hooks is None else self._optimizer_hooks.of(event)

    def _has_step_hooks(self) -> bool:
        return any(self._hooks_of(e) or global_hooks.of(e) for e in ("step_pre", "step_post"))

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._all_parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` recomputes the loss first, and that is returned."""
        raise NotImplementedError(f'{type(self).__name__} does not define "step".')


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Call the hooks around a `step` method. As in PyTorch, their `args` start with self."""

    @functools.wraps(step)
    def hooked(self: OptimizerBase, /, *args: Any, **kwargs: Any) -> Any:
        args = (self, *args)
        if self._is_in_hooked_step or not self._has_step_hooks():
            return step(*args, **kwargs)
        self._is_in_hooked_step = True
        try:
            for hook in global_hooks.of("step_pre") + self._hooks_of("step_pre"):
                match hook(self, args, kwargs):
                    case None:
                        pass
                    case (new_args, new_kwargs):
                        args, kwargs = new_args, new_kwargs
                    case other:
                        raise RuntimeError(
                            f"step: a pre-hook returns None or (args, kwargs), not {other!r}."
                        )
            result = step(*args, **kwargs)
            for hook in self._hooks_of("step_post") + global_hooks.of("step_post"):
                hook(self, args, kwargs)
            return result
        finally:
            del self._is_in_hooked_step

    return hooked


class BuiltInOptimizerBase(OptimizerBase):
    """An optimizer whose step a flag on the device can skip, and a graph can record."""

    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _built_in_step(self, closure)

    def _scaled_step(self, overflowed: Copies) -> None:
        """The step that a gradient scaler takes. One that is skipped calls no hooks.

        It makes the same transfers with hooks and without, since one rank alone may have some.
        """
        if self._has_step_hooks() and not overflowed[HOST].item():
            with_step_hooks(functools.partial(_built_in_step, skip=overflowed))(self)
        else:
            self._step_unless(overflowed)

    def _step_unless(self, skip: Copies | None, rules: Sequence[Any] | None = None) -> None:
        """Take a step that leaves parameters, state and step counts unchanged if `skip` is true.

        A graph that records the step passes `rules`, one for each parameter group.
        """
        raise NotImplementedError


def _built_in_step(
    optimizer: BuiltInOptimizerBase,
    closure: Callable[[], Any] | None = None,
    *,
    skip: Copies | None = None,
) -> Any:
    loss = evaluate_closure(closure)
    optimizer._step_unless(skip)
    return loss


def evaluate_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with override(grad_enabled=True):
        return closure()


class Scheduler(Protocol):
    """The part of `optim.lr_scheduler.LRScheduler` that a graph relies on."""

    @property
    def optimizer(self) -> OptimizerBase: ...

    def step(self) -> None: ...


def is_built_in(optimizer: object, method: str) -> bool:
    """Whether a method is distrt's own, and neither a subclass nor the user has replaced it."""
    function = getattr(getattr(optimizer, method), "__func__", None)
    return function is getattr(BuiltInOptimizerBase, method)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """`zero_grad` for both modules and optimizers."""
    refuse_while_recording("zero_grad", "clears gradients", "Call it outside build.")
    for parameter in parameters:
        leaf = parameter._leaf
        if leaf is None or (grad := leaf.grad) is None:
            continue
        if set_to_none:
            leaf.grad = None
        else:
            parameter.grad = (alias(grad) if grad.requires_grad else grad).zero_()


class _LiveOptimizers:
    """Weak references to all optimizers, so that their state can follow a converted parameter."""

    def __init__(self) -> None:
        # Keyed by order of creation, which all ranks share.
        self._optimizers = weakref.WeakValueDictionary[int, OptimizerBase]()
        self._serials = itertools.count()

    def add(self, optimizer: OptimizerBase) -> None:
        self._optimizers[next(self._serials)] = optimizer

    def with_state_for(self, parameters: Sequence[Tensor]) -> list[OptimizerBase]:
        """The optimizers that have state for any of `parameters`, oldest first."""
        return self._matching(lambda o: any(o.state.get(p) for p in parameters))

    def stepping(self, parameters: Sequence[Tensor]) -> list[OptimizerBase]:
        """The optimizers that step any of `parameters`, oldest first."""
        ids = set(map(id, parameters))
        return self._matching(lambda o: not ids.isdisjoint(map(id, o._all_parameters())))

    def _matching(self, holds: Callable[[OptimizerBase], bool]) -> list[OptimizerBase]:
        def find() -> list[OptimizerBase]:
            return list(filter(holds, self._optimizers.values()))

        if find():
            # Otherwise ranks could disagree on whether an abandoned optimizer still exists.
            gc.collect()
        return find()


live_optimizers = _LiveOptimizers()
