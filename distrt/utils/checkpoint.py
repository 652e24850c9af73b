"""Activation checkpointing, which saves memory by computing activations again in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from distrt._core.autograd.recomputation import run_recomputed
from distrt._core.state import state
from distrt.nn._forward_wrappers import Forward, callables, recomputed, without_ddp
from distrt.nn._module import Module

__all__ = ["checkpoint", "checkpoint_modules", "checkpoint_sequential"]

_Result = TypeVar("_Result")


def checkpoint(
    function: Callable[..., _Result],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> _Result:
    """Call `function` without keeping its activations, and call it again in backward.

    The second call runs in the same autocast scope, and does not update running statistics. The
    gradients are those of a plain call.

    Args:
        function: A function or a module.
        *args: Its positional arguments, which are kept until backward.
        use_reentrant: Accepted for compatibility with PyTorch. It has no effect.
        preserve_rng_state: Whether the second call draws the same random numbers as the first.
        **kwargs: Its keyword arguments.

    Returns:
        `function(*args, **kwargs)`.

    Raises:
        TypeError: If `function` is not callable.
        NotImplementedError: For PyTorch's `context_fn`, `determinism_check` and `early_stop`.

    Example:
        >>> x = flow.zeros(2, requires_grad=True)
        >>> flow.utils.checkpoint.checkpoint(lambda t: t.exp().square(), x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 2.0]
    """
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function or a module, not {function!r}.")
    if unknown := sorted(kwargs.keys() & {"context_fn", "determinism_check", "early_stop"}):
        raise NotImplementedError(f"checkpoint: the argument {unknown[0]!r} is not supported.")
    return run_recomputed(function, (args, kwargs), preserve_rng_state)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Call `functions` in order, in `segments` groups, and checkpoint every group but the last.

    Args:
        functions: An `nn.Sequential`, or any iterable of functions of one argument.
        segments: The number of groups.
        input: The argument of the first function.
        use_reentrant: Accepted for compatibility with PyTorch. It has no effect.
        preserve_rng_state: As in `checkpoint`.

    Returns:
        The result of the last function.

    Raises:
        ValueError: If `segments` is not from 1 to the number of functions.

    Example:
        >>> layers = flow.nn.Sequential(*[flow.nn.Linear(2, 2) for _ in range(4)])
        >>> flow.utils.checkpoint.checkpoint_sequential(layers, 2, flow.ones(2)).requires_grad
        True
    """
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(
            f"checkpoint_sequential: segments must be from 1 to {len(steps)}, not {segments}."
        )

    def run(value: Any, start: int, stop: int | None) -> Any:
        for step in steps[start:stop]:
            value = step(value)
        return value

    size = len(steps) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run, input, start, start + size, preserve_rng_state=preserve_rng_state)
    return run(input, size * (segments - 1), None)


def checkpoint_modules(model: Module, names: Iterable[str]) -> None:
    """From now on, run these submodules as `checkpoint` does, without changing the model's code.

    Args:
        model: The module that contains them.
        names: Their names in `model.named_modules()`. A `ModuleList` stands for its members. Those
            that an earlier call named, and this one does not, are no longer recomputed.

    Raises:
        TypeError: If `model` is not a module, or `names` is one string.
        AttributeError: If a name is not that of a submodule. Nothing is changed then.

    Example:
        >>> model = flow.models.GPT(vocab_size=11, context_length=8, width=6, layers=2, heads=2)
        >>> flow.utils.checkpoint.checkpoint_modules(model, ["blocks.0", "blocks.1.mlp"])
        >>> model(flow.tensor([[3, 1, 4]])).sum().backward()
    """
    if not isinstance(model, Module) or isinstance(names, str):
        raise TypeError(
            "checkpoint_modules: expected a module and a list of its submodules' names."
        )
    chosen = [without_ddp(each) for name in names for each in callables(model.get_submodule(name))]
    for module in model.modules():
        if isinstance(wrapper := vars(module).get("forward"), _Checkpointed):
            del vars(module)["forward"]
            if wrapper.was_own:
                vars(module)["forward"] = wrapper.__wrapped__
    for module in {id(each): each for each in chosen}.values():
        vars(module)["forward"] = _Checkpointed(module.forward, "forward" in vars(module))


class _Checkpointed:
    """Takes the place of a module's `forward`. Pickles of such modules name this class."""

    def __init__(self, forward: Forward, was_own: bool) -> None:
        self.__wrapped__, self.was_own = forward, was_own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not state.grad_enabled:
            return self.__wrapped__(*args, **kwargs)
        return recomputed(self.__wrapped__, args, kwargs)
