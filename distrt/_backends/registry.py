"""The registry of tuned kernels: hand-written replacements for an op's plain formula.

A kernel is registered against the exact class of its op, so neither a subclass nor an unrelated op
of the same name inherits it. `distrt/_ops/tuned_kernels.py` fills the registry, because the back
ends cannot import the ops. It names each factory by its path, so that Numba and CuPy are imported
only when a kernel is first needed.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distrt._backends.base import Kernel

#: The op class of a dtype conversion in a fusion pattern. The op of such a `Stage` is None.
CAST = type(None)


@dataclass(frozen=True)
class Factory:
    """A function that builds a kernel, or returns None to decline. It is imported when called."""

    device_type: str
    #: "module.function", within `distrt._backends.<device_type>.tuned`.
    path: str

    @property
    def family(self) -> str:
        """The module's name. On a GPU it is also the switch in DISTRT_CUDA_OFF."""
        return self.path.partition(".")[0]

    def __call__(self, *arguments: Any) -> Kernel | None:
        module, _, name = self.path.rpartition(".")
        package = f"distrt._backends.{self.device_type}.tuned"
        return getattr(importlib.import_module(f"{package}.{module}"), name)(*arguments)


class Pattern(NamedTuple):
    """A registered `Fusion`, with a `Factory` as its `build`. The fields are as there."""

    ops: tuple[type, ...]
    build: Factory
    siblings: tuple[type, ...]
    may_delay: bool


class KernelRegistry:
    """Finds the factories for an op on a type of device. Each keyword below is such a type."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, type], Factory] = {}
        self._foreach_kernels: dict[tuple[str, type], Factory] = {}
        self._patterns: dict[str, list[Pattern]] = {}

    def register(self, *op_classes: type, **paths: str) -> None:
        """Add factories `(op, ctx) -> kernel | None`, for `Backend.tuned_kernel`."""
        _add(self._kernels, op_classes, paths)

    def register_foreach(self, *op_classes: type, **paths: str) -> None:
        """Add factories `(op, contexts, columns) -> kernel | None`, for many tensors at once."""
        _add(self._foreach_kernels, op_classes, paths)

    def register_fusion(
        self, *op_classes: type, siblings: Sequence[type] = (), may_delay: bool = True, **paths: str
    ) -> None:
        """Add factories `(stages) -> kernel | None` for a chain of ops. Earlier ones go first."""
        for device_type, path in paths.items():
            pattern = Pattern(op_classes, Factory(device_type, path), tuple(siblings), may_delay)
            self._patterns.setdefault(device_type, []).append(pattern)

    def kernel(self, device_type: str, op: Any) -> Factory | None:
        return self._kernels.get((device_type, type(op)))

    def foreach_kernel(self, device_type: str, op: Any) -> Factory | None:
        return self._foreach_kernels.get((device_type, type(op)))

    def patterns(self, device_type: str) -> Sequence[Pattern]:
        return self._patterns.get(device_type, ())


def _add(
    table: dict[tuple[str, type], Factory], op_classes: Sequence[type], paths: dict[str, str]
) -> None:
    for device_type, path in paths.items():
        for op_class in op_classes:
            if (device_type, op_class) in table:
                raise ValueError(f"{op_class.__name__} already has a {device_type} kernel.")
            table[device_type, op_class] = Factory(device_type, path)


registry = KernelRegistry()
