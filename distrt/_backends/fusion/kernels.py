"""Running a group: allocating its results, and launching a back end's code."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from distrt._backends.base import Array
from distrt._backends.fusion.groups import Group, Output
from distrt._backends.fusion.loops import Launch, launches
from distrt._backends.fusion.primitives import Shape
from distrt._backends.orders import Allocation, element_strides, memory_order
from distrt._layout.strides import dense

#: Takes the inputs and then the outputs.
Launcher = Callable[[Sequence[Array]], None]


class _Plan(NamedTuple):
    launchers: Sequence[Launcher]
    #: For each output, the number of the input that it is written over, or how to allocate it.
    places: Sequence[int | Allocation]


class GeneratedKernel(abc.ABC):
    """Takes a group's inputs, and returns a list of its outputs.

    It is planned, and compiled if necessary, on its first call with each set of input strides.
    """

    def __init__(self, xp: Any, group: Group, reused: Mapping[int, int]) -> None:
        """`reused` maps an output's index to that of an input which it may overwrite."""
        self.xp, self.group, self._reused = xp, group, reused
        self._plans: dict[Hashable, _Plan] = {}
        self._unfinished = [
            (number, output)
            for number, output in enumerate(group.outputs)
            if output.divisor is not None or output.shape != output.operand.shape
        ]

    @abc.abstractmethod
    def rows_per_part(self, rows: int) -> int:
        """How many rows go into one partial column sum. It must depend on `rows` alone."""

    @abc.abstractmethod
    def launcher(self, launch: Launch, rows_per_part: int, inputs: Sequence[Array]) -> Launcher:
        """A function that runs `launch` on any inputs with the same `key` as these."""

    @abc.abstractmethod
    def add_parts(self, partial_sums: Array, divisor: int) -> Array:
        """The sum of a matrix's rows, divided by `divisor`."""

    def key(self, inputs: Sequence[Array]) -> Hashable:
        return tuple([array.strides for array in inputs])

    def __call__(self, *arrays: Array) -> list[Array]:
        inputs, given = arrays[: len(self.group.inputs)], arrays[len(self.group.inputs) :]
        key = self.key(inputs)
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(inputs))
        outputs = []
        for output, place, out in zip_longest(self.group.outputs, plan.places, given):
            if out is not None:
                outputs.append(out.reshape(output.shape))
            else:
                outputs.append(inputs[place] if isinstance(place, int) else place.new(self.xp))
        for launcher in plan.launchers:
            launcher((*inputs, *outputs))
        for number, (operand, _, _, divisor, _) in self._unfinished:
            found = outputs[number] if divisor is None else self.add_parts(outputs[number], divisor)
            outputs[number] = found.reshape(operand.shape)
        return outputs

    def _plan(self, inputs: Sequence[Array]) -> _Plan:
        strides = [element_strides(each.shape, each.strides, each.itemsize) for each in inputs]
        places: list[int | Allocation] = []
        rows_per_part = 1
        for number, output in enumerate(self.group.outputs):
            dtype, order = output.operand.dtype._numpy, self._order(output, strides[: len(inputs)])
            strides.append(element_strides(output.shape, dense(output.shape, order), 1))
            if output.divisor is not None:
                rows = math.prod(output.shape[:-1])
                rows_per_part = self.rows_per_part(rows)
                places.append(Allocation((-(-rows // rows_per_part), output.shape[-1]), dtype))
            elif number in self._reused and strides[self._reused[number]] == strides[-1]:
                places.append(self._reused[number])
            else:
                places.append(Allocation.ordered(output.shape, dtype, order))
        found = launches(self.group, strides)
        return _Plan([self.launcher(each, rows_per_part, inputs) for each in found], places)

    def _order(self, output: Output, strides: Sequence[Shape]) -> Shape:
        shape = output.shape
        if output.divisor is not None or shape != output.operand.shape:
            return tuple(range(len(shape)))
        if output.operand.order is not None:
            return output.operand.order
        pairs = zip(self.group.inputs, strides, strict=True)
        return memory_order(shape, [steps for input, steps in pairs if input.shape == shape])
