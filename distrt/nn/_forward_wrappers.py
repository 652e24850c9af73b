"""Puts a wrapper around one module's `forward`, such as the one that has it recomputed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from distrt._core.autograd.recomputation import run_recomputed
from distrt._graph.record.packing import pack, tensor_ids, unpack
from distrt.nn._module import Module
from distrt.nn.parallel._ddp import DistributedDataParallel

Forward = Callable[..., Any]


def callables(module: Module) -> list[Module]:
    """Return `module`, or its members if it is a container without a `forward`."""
    if getattr(module.forward, "__func__", None) is not Module._forward:
        return [module]
    return [each for child in module.children() for each in callables(child)]


def without_ddp(module: Module) -> Module:
    """The module that does the work. A data-parallel wrapper shares its attributes with it."""
    return module.module if isinstance(module, DistributedDataParallel) else module


@contextmanager
def wrapped(module: Module, wrapper: Callable[[Forward, Any, Any], Any]) -> Iterator[None]:
    """`wrapper(forward, args, kwargs)` takes the place of the module's `forward`."""
    module = without_ddp(module)
    attributes, forward = vars(module), module.forward
    was_own = "forward" in attributes

    @functools.wraps(forward)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(forward, args, kwargs)

    attributes["forward"] = replacement
    try:
        yield
    finally:
        if was_own:
            attributes["forward"] = forward
        else:
            del attributes["forward"]


def recomputed(forward: Forward, args: Any, kwargs: Any) -> Any:
    before, has_run = pack((args, kwargs)), False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if has_run and tensor_ids((args, kwargs)) != tensor_ids(before):
            # An argument such as a cache has taken in tensors since, so the second run gets a copy
            # of what the first one saw.
            args, kwargs = unpack(before)
        has_run = True
        return forward(*args, **kwargs)

    return run_recomputed(run, (args, kwargs), same_draws=True)
