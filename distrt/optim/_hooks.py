"""Registers optimizers' hooks, and calls those around `state_dict` and `load_state_dict`.

The step hooks are called in `_core/optimizers.py`, because the gradient scaler needs them too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from distrt._core.autograd.hooks import RemovableHandle
from distrt._core.hook_tables import Function, Hook, Hooks
from distrt._core.optimizers import OptimizerBase, global_hooks


class HookMethods(OptimizerBase):
    """The methods of `Optimizer` that register hooks."""

    def __getstate__(self) -> dict[str, Any]:
        # As in PyTorch, a copy or a pickle has no hooks.
        left_out = ("_optimizer_hooks", "_is_in_hooked_step")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def _add_hook(self, event: str, hook: Function, prepend: bool = False) -> RemovableHandle:
        if self._optimizer_hooks is None:
            self._optimizer_hooks = Hooks()
        return self._optimizer_hooks.add(event, Hook(hook), prepend)

    def register_step_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return a new pair."""
        return self._add_hook("step_pre", hook)

    def register_step_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._add_hook("step_post", hook)

    def register_state_dict_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._add_hook("state_dict_pre", hook, prepend)

    def register_state_dict_post_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on the result, which it may change or replace."""
        return self._add_hook("state_dict_post", hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on a shallow copy, which it may change or replace."""
        return self._add_hook("load_pre", hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return self._add_hook("load_post", hook, prepend)


def register_optimizer_step_pre_hook(hook: Function) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` before every optimizer's step and its own pre-hooks.

    >>> from distrt.optim.optimizer import register_optimizer_step_pre_hook
    >>> with register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: print("before")):
    ...     flow.optim.SGD([flow.ones(1)]).step()
    before
    """
    return global_hooks.add("step_pre", Hook(hook))


def register_optimizer_step_post_hook(hook: Function) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` after every optimizer's step and its own post-hooks.

    >>> from distrt.optim.optimizer import register_optimizer_step_post_hook
    >>> with register_optimizer_step_post_hook(lambda optimizer, args, kwargs: print("after")):
    ...     flow.optim.SGD([flow.ones(1)]).step()
    after
    """
    return global_hooks.add("step_post", Hook(hook))


def _passed_through(optimizer: OptimizerBase, event: str, state: dict[str, Any]) -> dict[str, Any]:
    for hook in optimizer._hooks_of(event):
        if (replacement := hook(optimizer, state)) is not None:
            state = replacement
    return state


def with_state_dict_hooks(
    method: Callable[[Any], dict[str, Any]],
) -> Callable[[Any], dict[str, Any]]:
    @functools.wraps(method)
    def hooked(self: OptimizerBase) -> dict[str, Any]:
        for hook in self._hooks_of("state_dict_pre"):
            hook(self)
        return _passed_through(self, "state_dict_post", method(self))

    return hooked


def with_load_hooks(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def hooked(self: OptimizerBase, state_dict: Mapping[str, Any]) -> None:
        method(self, _passed_through(self, "load_pre", dict(state_dict)))
        for hook in self._hooks_of("load_post"):
            hook(self)

    return hooked
