"""`weight_norm`, which replaces a module's parameter with a magnitude and a direction.

The module gets a subclass in which the weight is a property. So the weight is never out of date,
whatever moves or updates the two parameters, and a call assigns nothing that a Graph must repeat.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from distrt._core.tensor import Tensor
from distrt._ops.normalization.weight_norm import _weight_norm, norm_except_dim
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter

AnyModule = TypeVar("AnyModule", bound=Module)
#: The name and the `dim` of each of a module's normalized weights.
Weights = tuple[tuple[str, int], ...]


def _weight(name: str, dim: int, module: Module) -> Tensor:
    return _weight_norm(getattr(module, f"{name}_v"), getattr(module, f"{name}_g"), dim)


@functools.cache
def _subclass(base: type[Module], weights: Weights) -> type[Module]:
    if not weights:
        return base

    def reduce(module: Module, protocol: int) -> Any:
        return _unpickle, (base, weights), module.__getstate__()

    members = {name: property(functools.partial(_weight, name, dim)) for name, dim in weights}
    return type(
        base.__name__, (base,), {**members, "_weight_norms": weights, "__reduce_ex__": reduce}
    )


def _unpickle(base: type, weights: Weights) -> Module:
    return object.__new__(_subclass(base, weights))


def _parts(module: Module) -> tuple[type, dict[str, int]]:
    """The module's original class, and its normalized weights."""
    weights = dict(getattr(module, "_weight_norms", ()))
    return type(module).__bases__[0] if weights else type(module), weights


def weight_norm(module: AnyModule, name: str = "weight", dim: int | None = 0) -> AnyModule:
    """Train the parameter `name` as a magnitude `name_g` and a direction `name_v`.

    There is one magnitude for each slice along `dim`, or a single one if `dim` is None.

    >>> layer = flow.nn.utils.weight_norm(flow.nn.Linear(3, 2, bias=False))
    >>> {name: tuple(value.shape) for name, value in layer.state_dict().items()}
    {'weight_g': (2, 1), 'weight_v': (2, 3)}
    """
    base, weights = _parts(module)
    if name in weights:
        raise RuntimeError(f"weight_norm: {name!r} of {base.__name__} is already normalized.")
    weight = module.get_parameter(name)
    weights[name] = -1 if dim is None else dim
    magnitude = norm_except_dim(weight.detach(), 2, weights[name])
    module.register_parameter(f"{name}_g", Parameter(magnitude, weight.requires_grad))
    module.register_parameter(f"{name}_v", Parameter(weight, weight.requires_grad))
    delattr(module, name)
    module.__class__ = _subclass(base, tuple(weights.items()))  # type: ignore[assignment]
    return module


def remove_weight_norm(module: AnyModule, name: str = "weight") -> AnyModule:
    """Undo `weight_norm`. The weight keeps its present value.

    >>> layer = flow.nn.utils.weight_norm(flow.nn.Linear(3, 2, bias=False))
    >>> list(flow.nn.utils.remove_weight_norm(layer).state_dict())
    ['weight']
    """
    base, weights = _parts(module)
    if weights.pop(name, None) is None:
        raise ValueError(f"remove_weight_norm: {name!r} of {base.__name__} is not normalized.")
    weight = Parameter(getattr(module, name), getattr(module, f"{name}_v").requires_grad)
    module.__class__ = _subclass(base, tuple(weights.items()))  # type: ignore[assignment]
    delattr(module, f"{name}_g")
    delattr(module, f"{name}_v")
    module.register_parameter(name, weight)
    return module
