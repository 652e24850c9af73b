"""Runs one function on the CPU and on the GPU, and compares the results and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import distrt as flow
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType

#: A shape stands for normal random values that get a gradient. An array is passed as it is, except
#: that floats take the dtype under test.
Input = tuple[int, ...] | np.ndarray[Any, Any]
Function = Callable[..., Tensor | Sequence[Tensor]]

#: The largest error, relative to the result's largest value. It allows for the rounding inside
#: flash attention and Winograd convolutions, since a false alarm would cost a user a fast path.
TOLERANCES = {flow.float32: 5e-4, flow.float16: 2**-8, flow.bfloat16: 2**-5}
#: A Graph runs kernel by kernel, is then captured, and is then replayed.
_GRAPH_CALLS = 3


class MismatchError(Exception):
    """The GPU has computed something else than the CPU."""


@dataclass(frozen=True)
class Comparison:
    """A function of tensors whose results and gradients must be the same on both devices."""

    function: Function
    #: The name in DISTRT_CUDA_OFF of the path that it checks.
    path: str
    inputs: Sequence[Input]
    dtypes: Sequence[DType] = (flow.float32, flow.bfloat16)
    #: Whether the GPU runs forward and backward as an `nn.Graph`.
    as_graph: bool = False
    #: A factor for the tolerance, for results in which errors add up.
    slack: float = 1.0

    @property
    def name(self) -> str:
        return self.function.__name__

    def check(self, dtype: DType) -> None:
        """Raises `MismatchError` if the devices disagree."""
        expected, found = self._results("cpu", dtype), self._results("cuda", dtype)
        for label, values in expected.items():
            _assert_close(label, found.get(label), values, TOLERANCES[dtype] * self.slack)

    def _results(self, device: str, dtype: DType) -> dict[str, np.ndarray[Any, Any]]:
        flow.manual_seed(0)
        random = np.random.default_rng(0)
        run: Callable[..., list[Tensor]] = functools.partial(_forward_and_backward, self.function)
        if self.as_graph and device == "cuda":
            run = _Recorded(run)
        results = {}
        for call in range(1, _GRAPH_CALLS + 1 if self.as_graph else 2):
            inputs = [_tensor(each, random, device, dtype) for each in self.inputs]
            outputs = {f"result {n}": each for n, each in enumerate(run(*inputs))}
            grads = {f"the gradient of input {n}": each.grad for n, each in enumerate(inputs)}
            where = f" in call {call} of the Graph" if self.as_graph else ""
            for label, tensor in (outputs | grads).items():
                if tensor is not None:
                    results[label + where] = tensor.detach().numpy().astype(np.float64)
        return results


class _Recorded(flow.nn.Graph):
    def __init__(self, build: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.build = build


def _tensor(given: Input, random: np.random.Generator, device: str, dtype: DType) -> Tensor:
    is_shape = isinstance(given, tuple)
    values = random.standard_normal(given, np.float32) if isinstance(given, tuple) else given
    if values.dtype.kind == "f":
        values = values.astype(dtype._numpy)
    return flow.tensor(values, device=device, requires_grad=is_shape)


def _forward_and_backward(function: Function, *inputs: Tensor) -> list[Tensor]:
    returned = function(*inputs)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    if roots := [each for each in outputs if each.requires_grad]:
        # Gradients of ones would hide a mix-up of rows, and give zeros through a softmax.
        random = np.random.default_rng(1)
        seeds = [
            _tensor(random.standard_normal(each.shape), random, each.device.type, each.dtype)
            for each in roots
        ]
        flow.autograd.backward(roots, seeds)
    return [each.detach() for each in outputs]


def _assert_close(
    label: str, found: np.ndarray[Any, Any] | None, expected: np.ndarray[Any, Any], tolerance: float
) -> None:
    if found is None or found.shape != expected.shape:
        raise MismatchError(f"{label} is missing or does not have the shape {expected.shape}")
    limit = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_wrong = ~np.isclose(found, expected, rtol=0, atol=limit)
    if is_wrong.any():
        first = tuple(np.argwhere(is_wrong)[0].tolist())
        raise MismatchError(
            f"{label} is wrong in {is_wrong.sum()} of {is_wrong.size} places. At {list(first)} the "
            f"GPU has {found[first]:.6g} and the CPU {expected[first]:.6g}"
        )
