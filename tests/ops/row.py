"""What a row of the op table is, and the inputs that rows use."""

import importlib
import os
import pkgutil
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np


class Row:
    """`function(m, *inputs)` must give the same for `m = distrt` and `m = torch`.

    `name` is the public name of the op, with `:variant` after it if it has several rows. `inputs`
    are NumPy arrays or the makers below; each becomes a tensor, in every layout. The function
    returns a tensor or a sequence of them. Gradients are compared for the floating point inputs.

    constant:  the positions of floating point inputs that take no gradient, or True for all
    autocast:  the class on PyTorch's CUDA lists, "low" or "float32"; None if the scope changes
               nothing; False if the row mixes classes, and so is compared loosely in values only
    twice:     whether second derivatives are compared too
    covers:    other public names that the function exercises
    """

    def __init__(
        self,
        name,
        function,
        *inputs,
        constant=(),
        autocast=None,
        twice=True,
        tolerance=1e-5,
        covers=(),
    ):
        self.name, self.function, self.autocast = name, function, autocast
        self.twice, self.tolerance = twice, tolerance
        self.covers = {name.partition(":")[0], *covers}
        self._inputs, self._constant = inputs, constant

    def arrays(self):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [np.asarray(each(rng) if callable(each) else each) for each in self._inputs]

    def differentiated(self, arrays):
        if self._constant is True:
            return [False] * len(arrays)
        return [a.dtype.kind in "fV" and i not in self._constant for i, a in enumerate(arrays)]

    def __repr__(self):
        return self.name


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32) -> Callable:
    """Multiples of 1/1024 strictly between the bounds, distinct as far as there are enough."""

    def draw(rng):
        grid = np.arange(int(low * 1024) + 1, int(high * 1024))
        grid = grid[grid != 0]
        return (rng.choice(grid, shape, replace=np.prod(shape) > grid.size) / 1024).astype(dtype)

    return draw


def positive(*shape, dtype=np.float32):
    return floats(*shape, low=0.25, high=2.0, dtype=dtype)


def ints(*shape, low=-5, high=6, dtype=np.int64):
    """Integers from `low` up to, and not including, `high`."""
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def bools(*shape):
    return lambda rng: rng.random(shape) < 0.5


def all_rows():
    """The `ROWS` of every module in rows/, or of those that DISTRT_TEST_FAMILIES names."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent / "rows")])
    names = sorted(module.name for module in modules)
    if chosen := os.environ.get("DISTRT_TEST_FAMILIES"):
        names = chosen.split(",")
    return [row for name in names for row in importlib.import_module(f"tests.ops.rows.{name}").ROWS]
