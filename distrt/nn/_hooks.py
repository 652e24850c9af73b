"""The call of a module that has hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from distrt._core.autograd.grad_layout import check_gradient
from distrt._core.autograd.hooks import claimed
from distrt._core.autograd.tape import Gradients, Node, edge_to

# Stored pickles look for `Hook` and `Hooks` in this module.
from distrt._core.hook_tables import Function, Hook, Hooks
from distrt._core.state import state
from distrt._core.tensor import Tensor, alias
from distrt._core.tensor.views import refresh

if TYPE_CHECKING:
    from distrt.nn._module import Module


def call_without_module(hook: Function, module: Module, *args: Any) -> Any:
    return hook(*args)


def call_with_hooks(module: Module, hooks: Hooks, args: Any, kwargs: dict[str, Any]) -> Any:
    output = None
    waiting = hooks.of("forward")

    def call_next() -> Any:
        hook = waiting.pop(0)
        return hook(module, args, *([kwargs] if hook.with_kwargs else []), output)

    try:
        for hook in hooks.of("forward_pre"):
            args, kwargs = _new_arguments(hook, module, args, kwargs)
        backward_hooks = None
        if state.grad_enabled and (hooks.of("backward") or hooks.of("backward_pre")):
            backward_hooks = _BackwardHooks(module, hooks)
            args = backward_hooks.inputs(args)
        output = module.forward(*args, **kwargs)
        while waiting:
            if (replacement := call_next()) is not None:
                output = replacement
    except Exception:
        waiting[:] = [hook for hook in waiting if hook.always_call]
        while waiting:
            call_next()
        raise
    return output if backward_hooks is None else backward_hooks.outputs(output)


def _new_arguments(
    hook: Hook, module: Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    result = hook(module, args, kwargs) if hook.with_kwargs else hook(module, args)
    if result is None:
        return args, kwargs
    if not hook.with_kwargs:
        return (result if isinstance(result, tuple) else (result,)), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(
            f"A forward pre-hook with with_kwargs=True returns None or (args, kwargs), "
            f"not {result!r}."
        )
    return result


class _GradientObserver(Node):
    """An autograd node that passes several values' gradients through `observe` together."""

    __slots__ = ("_count", "_observe", "_positions")

    def __init__(self, values: Sequence[Any], observe: Callable[[Gradients], Gradients]) -> None:
        self._count = len(values)
        self._observe = observe
        self._positions = [
            position
            for position, value in enumerate(values)
            if isinstance(value, Tensor) and refresh(value)._node is not None
        ]
        tensors = [values[position] for position in self._positions]
        super().__init__([edge_to(t) for t in tensors], [t._spec for t in tensors])

    def route(self, values: Sequence[Any]) -> list[Any]:
        """`values`, with each tensor that requires grad replaced by an output of this node."""
        routed = list(values)
        for output, position in enumerate(self._positions):
            tensor = routed[position] = alias(values[position])
            tensor._node, tensor._output = self, output
        return routed

    def name(self) -> str:
        return "module hook"

    def backward(self, gradients: Gradients) -> Gradients:
        spread: list[Tensor | None] = [None] * self._count
        for position, grad in zip(self._positions, gradients, strict=True):
            spread[position] = None if grad is None else claimed(grad)
        observed = self._observe(tuple(spread))
        results = [observed[position] for position in self._positions]
        for grad, spec in zip(results, self.specs, strict=True):
            if grad is not None:
                check_gradient("backward hook", grad, spec)
                claimed(grad)
        return results


class _BackwardHooks:
    """Runs the backward hooks for one call of a module."""

    def __init__(self, module: Module, hooks: Hooks) -> None:
        self._module = module
        self._before, self._after = hooks.of("backward_pre"), hooks.of("backward")
        self._input_count = 0
        self._inputs_need_grad = False
        self._grad_output: Gradients | None = None

    def inputs(self, args: Sequence[Any]) -> tuple[Any, ...]:
        observer = _GradientObserver(args, self._on_grad_input)
        self._input_count, self._inputs_need_grad = len(args), bool(observer.edges)
        return tuple(observer.route(args))

    def outputs(self, output: Any) -> Any:
        values = output if isinstance(output, tuple) else (output,)
        routed = _GradientObserver(values, self._on_grad_output).route(values)
        if not isinstance(output, tuple):
            return routed[0]
        return type(output)(*routed) if hasattr(output, "_fields") else tuple(routed)

    def _on_grad_output(self, grads: Gradients) -> Gradients:
        for hook in self._before:
            grads = _replaced(grads, hook(self._module, grads))
        self._grad_output = grads
        if not self._inputs_need_grad:
            self._on_grad_input((None,) * self._input_count)
        return grads

    def _on_grad_input(self, grads: Gradients) -> Gradients:
        grad_output, self._grad_output = self._grad_output, None
        # A second derivative reaches the inputs without passing the outputs.
        if grad_output is not None:
            for hook in self._after:
                grads = _replaced(grads, hook(self._module, grads, grad_output))
        return grads


def _replaced(grads: Gradients, returned: Any) -> Gradients:
    if returned is None:
        return grads
    returned = (returned,) if isinstance(returned, Tensor) else tuple(returned)
    if len(returned) != len(grads):
        raise RuntimeError(
            f"A backward hook returned {len(returned)} gradients in place of {len(grads)}."
        )
    return returned
