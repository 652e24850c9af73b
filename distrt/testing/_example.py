"""Runs a custom op forward and backward on host arrays, and compares results within rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, from_whole, whole_value
from distrt._layout import dtypes
from distrt._layout.layout import local_layout
from distrt._ops.backward import grad
from distrt._ops.custom.body import NoGradientError
from distrt._ops.custom.call import Call

_OP = "check_op"
#: The largest difference that counts as rounding, as a fraction of a result's largest value.
_TOLERANCES = {
    dtypes.float64: 1e-9,
    dtypes.float32: 1e-4,
    dtypes.float16: 4e-3,
    dtypes.bfloat16: 3e-2,
}


class Total(NamedTuple):
    """A result that has been put together from shards."""

    #: In float64, if it is floating point.
    values: HostArray
    #: The largest finite magnitude in any shard or addend. Rounding errors are relative to it.
    scale: float

    @classmethod
    def of(cls, array: HostArray) -> Total:
        wide = array.astype(np.float64)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        return cls(wide if dtypes.from_numpy(array.dtype).is_floating_point else array, scale)

    @classmethod
    def concatenate(cls, shards: Sequence[Total], dim: int) -> Total:
        values, scales = zip(*shards, strict=True)
        return cls(np.concatenate(values, dim), max(scales))

    @classmethod
    def add(cls, addends: Sequence[Total]) -> Total:
        values, scales = zip(*addends, strict=True)
        return cls(functools.reduce(np.add, values), max(scales))


class Example:
    """One call of an op, with backward, as a function from `inputs` to results.

    The inputs are the operands, followed by random gradients for the floating point outputs. The
    results are the outputs, followed by the gradients of the operands that have one.
    """

    def __init__(self, call: Call, operands: Sequence[Tensor]) -> None:
        self._call = call
        self.schema = schema = call.schema(operands)
        self._layouts = [local_layout(operand.device) for operand in operands]
        self._float_outputs = [i for i, r in enumerate(schema.results) if r.dtype.is_floating_point]
        generator = np.random.default_rng(1)
        self.inputs = [whole_value(_OP, operand) for operand in operands] + [
            generator.standard_normal(result.shape).astype(result.dtype._numpy)
            for result in map(schema.results.__getitem__, self._float_outputs)
        ]
        self._needed = [i for i, x in enumerate(operands) if self._has_gradient(i, x)]

        self.input_factors = [*schema.operands, *(schema.outputs[i] for i in self._float_outputs)]
        self.result_factors = [*schema.outputs, *(schema.operands[i] for i in self._needed)]
        #: For each result, the operand whose gradient it is, or None for an output.
        self.result_operands = [*[None] * len(schema.outputs), *self._needed]
        #: The size of each factor that may be split.
        self.sizes = {
            factor: size
            for factors, operand in zip(schema.operands, operands, strict=True)
            for factor, size in zip(factors, operand.shape, strict=True)
            if factor is not None
        }
        self._expected = self.evaluate(self.inputs)
        #: For each result, the magnitude that its rounding errors are relative to.
        self._scales = [total.scale for total in self._expected]
        used = [each.dtype for each in operands] + [each.dtype for each in schema.results]
        self._tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in used + call.returned_dtypes)

    def _has_gradient(self, index: int, operand: Tensor) -> bool:
        """Whether to compare an operand's gradient. One that requires grad has to have one."""
        if not (self._float_outputs and operand.dtype.is_floating_point):
            return False
        try:
            self._run(self.inputs, [index])
        # The other two come from DLPack, and from a Function that has no backward.
        except (NoGradientError, BufferError, NotImplementedError):
            if operand.requires_grad:
                raise
            return False
        return True

    def evaluate(self, inputs: Sequence[HostArray]) -> list[Total]:
        return [Total.of(whole_value(_OP, result)) for result in self._run(inputs, self._needed)]

    def _run(self, inputs: Sequence[HostArray], needed: Sequence[int]) -> list[Tensor]:
        arrays, count = list(map(np.asarray, inputs)), len(self._layouts)
        operands = list(map(from_whole, arrays, self._layouts))
        leaves = [operands[index].requires_grad_() for index in needed]
        results = list(self._call.run(operands))
        if leaves:
            outputs = [results[index] for index in self._float_outputs]
            seeds = [from_whole(array, outputs[0]._spec.layout) for array in arrays[count:]]
            results += [each for each in grad(outputs, leaves, seeds) if each is not None]
        for index, operand in enumerate(operands):
            # An array on a GPU cannot be made read-only, so only this check sees such a write.
            if whole_value(_OP, operand).tobytes() != arrays[index].tobytes():
                raise AssertionError(f"{_OP}: the function writes to operand {index}.")
        return results

    def calibrate(self, compute: Callable[[], Sequence[Total]]) -> None:
        """If `compute`'s results are right, allow for the rounding of their addends from now on."""
        compute = functools.cache(compute)
        if not self.difference(compute):
            self._scales = list(map(max, self._scales, (total.scale for total in compute())))

    def difference(self, compute: Callable[[], Sequence[Total | None]]) -> str | None:
        """Say how `compute`'s results differ from the example's, if they do. None is skipped."""
        try:
            totals = compute()
        except Exception as error:
            return f"it raises {type(error).__name__}: {error}"
        for number, (found, expected) in enumerate(zip(totals, self._expected, strict=True)):
            if found is None:
                continue
            got, wanted = np.asarray(found.values), expected.values
            is_close = got == wanted
            if wanted.dtype.kind == "f":
                tolerance = self._tolerance * max(found.scale, self._scales[number])
                is_close = np.isclose(got, wanted, 0, tolerance, equal_nan=True)
            if not is_close.all():
                operand = self.result_operands[number]
                name = (
                    f"output {number}" if operand is None else f"the gradient of operand {operand}"
                )
                index = tuple(np.argwhere(~is_close)[0].tolist())
                return f"{name} has {got[index]:.6g} in place of {wanted[index]:.6g} at {index}."
        return None
