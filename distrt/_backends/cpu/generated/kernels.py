"""Running generated code on this rank's threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.generated.jit import compiled
from distrt._backends.cpu.tuned import parallel
from distrt._backends.fusion.formulas import EXACT
from distrt._backends.fusion.groups import Group
from distrt._backends.fusion.kernels import GeneratedKernel, Launcher
from distrt._backends.fusion.loops import Launch
from distrt._backends.fusion.primitives import LONGEST_ROW

#: The work of a function such as `exp`, in loads and stores.
_FUNCTION_COST = 4


class CpuKernel(GeneratedKernel):
    def __init__(self, group: Group, reused: Mapping[int, int]) -> None:
        super().__init__(np, group, reused)

    def rows_per_part(self, rows: int) -> int:
        return 32

    def launcher(self, launch: Launch, rows_per_part: int, inputs: Sequence[Array]) -> Launcher:
        nest, tiles = launch.nest, -(-launch.width // LONGEST_ROW)
        function, table = compiled(nest), launch.table(rows_per_part, tiles)
        count = -(-launch.rows // rows_per_part) * tiles
        work = 0
        for loop, columns in zip(nest.loops, launch.columns, strict=True):
            names = [nest.nodes[node].name for node in loop.body]
            loads, functions = names.count("load"), sum(name not in EXACT for name in names)
            cost = len(loop.stores + loop.sums) + loads + _FUNCTION_COST * (functions - loads)
            work += launch.rows * len(columns) * cost
        # Copying an element takes a load and a store.
        return lambda arrays: parallel.run(function, count, work // 2, table, *arrays)

    def add_parts(self, partial_sums: Array, divisor: int) -> Array:
        total = partial_sums.sum(axis=0, dtype=np.float64).astype(np.float32)
        return total if divisor == 1 else total / divisor
