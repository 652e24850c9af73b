"""Checks gradients against finite differences, for local and global tensors.

The comparison is made on the host with whole values, which all ranks have alike.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distrt import _transport as transport
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, from_whole, whole_value
from distrt._layout import dtypes
from distrt._ops.backward import grad

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]

_VERDICTS = transport.CollectiveDescriptor("gradcheck: comparing the ranks' verdicts")


class GradcheckError(RuntimeError):
    """Raised by `gradcheck` and `gradgradcheck` when a gradient is wrong.

    >>> issubclass(flow.autograd.GradcheckError, RuntimeError)
    True
    """


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether backward through `func(*inputs)` agrees with central differences of step `eps`.

    The inputs that require grad should be float64. They are changed in place and restored, so
    `func` may also reach them through a module. `fast_mode` compares one random projection of each
    Jacobian instead of all its elements. If an input or an output is global, all ranks call this
    and get the same verdict.

    Forward mode and batched gradients do not exist here, and asking for them is an error.
    `check_undefined_grad`, `check_grad_dtypes` and `masked` have nothing to check, because an op
    always gets a dense gradient, and the engine casts what it returns.

    >>> x = flow.tensor([1.0, 2.0], dtype=flow.float64, requires_grad=True)
    >>> flow.autograd.gradcheck(flow.sin, x)
    True
    >>> flow.autograd.gradcheck(lambda x: x * x.detach(), x, raise_exception=False)
    False
    """
    others = check_batched_grad or check_batched_forward_grad or check_forward_ad
    if others or not check_backward_ad:
        raise NotImplementedError(
            "gradcheck: only backward can be checked, not forward mode or batched gradients."
        )
    if not eps > 0:
        raise ValueError(f"gradcheck: eps must be positive, not {eps}.")
    with override(grad_enabled=True):
        check = _Check(func, _as_tuple(inputs), fast_mode)
        # Every comparison runs, so a rank that has found a fault still makes its transfers.
        faults = list(check.faults(eps, atol, rtol, nondet_tol))[:1]
    if any(each.is_global for each in [*check.inputs.values(), *check.outputs.values()]):
        reports = transport.current.gather_objects(transport.world_group(), _VERDICTS, faults)
        faults = [fault for report in reports for fault in report]
    if faults and raise_exception:
        raise GradcheckError(faults[0])
    return not faults


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` of the function from `inputs` and `grad_outputs` to the gradients of `func`.

    `grad_outputs` are random by default. `options` are those of `gradcheck`.

    >>> x = flow.tensor([1.0, 2.0], dtype=flow.float64, requires_grad=True)
    >>> flow.autograd.gradgradcheck(flow.sin, x)
    True
    """
    arguments = _as_tuple(inputs)
    variables = list(_requiring_grad(arguments).values())
    if not variables:
        raise ValueError("gradgradcheck: at least one input must be a tensor that requires grad.")

    def outputs() -> list[Tensor]:
        with override(grad_enabled=True):
            return list(_requiring_grad(_as_tuple(func(*arguments))).values())

    if grad_outputs is None:
        rng = np.random.default_rng(0)
        seeds = [_like(each, rng.uniform(-1, 1, each.numel())) for each in outputs()]
        if gen_non_contig_grad_outputs:
            seeds = [seed[..., None].repeat_interleave(2, -1)[..., 0] for seed in seeds]
        grad_outputs = [seed.detach().requires_grad_() for seed in seeds]
    given = _as_tuple(grad_outputs)

    def gradients(*_: Any) -> list[Tensor | None]:
        found = outputs()
        return (
            [*grad(found, variables, given, create_graph=True, allow_unused=True)] if found else []
        )

    modes = {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(gradients, arguments + given, **modes, **options)


class _Check:
    """The Jacobians of one function, computed in two ways. A row belongs to an output element."""

    def __init__(self, func: Callable[..., Any], arguments: Sequence[Any], is_fast: bool) -> None:
        self._call: Callable[[], tuple[Any, ...]] = lambda: _as_tuple(func(*arguments))
        self.inputs = _requiring_grad(arguments)
        if not self.inputs:
            raise ValueError("gradcheck: at least one input must be a tensor that requires grad.")
        for position, input in self.inputs.items():
            if input.dtype is not dtypes.float64:
                warnings.warn(
                    f"gradcheck: input {position} is {input.dtype}. The check is likely to fail "
                    "without double precision.",
                    stacklevel=3,
                )
        results = self._call()
        # If nothing is differentiable, the finite differences must all be zero.
        self.outputs = _requiring_grad(results) or {
            position: result
            for position, result in enumerate(results)
            if isinstance(result, Tensor) and result.dtype.is_floating_point
        }
        rng = np.random.default_rng(0) if is_fast else None
        self._steps = {i: _directions(each, rng) for i, each in self.inputs.items()}
        self._seeds = {o: _directions(each, rng) for o, each in self.outputs.items()}

    def faults(self, eps: float, atol: float, rtol: float, nondet_tol: float) -> Iterator[str]:
        # Backward comes first, while the tensors that it saved have not been written.
        analytical = {o: self._analytical(o, self._seeds[o]) for o in self.outputs}
        repeated = {o: self._analytical(o, self._seeds[o]) for o in self.outputs}
        at_zero = {
            o: self._analytical(o, np.zeros((1, y.numel()))) for o, y in self.outputs.items()
        }
        for i in self.inputs:
            for o, expected in self._numerical(i, eps).items():
                found, pair = analytical[o][i], f"output {o} with respect to input {i}"
                if not np.allclose(found, expected, rtol, atol):
                    yield (
                        f"Jacobian mismatch for {pair}.\n"
                        f"numerical:\n{expected}\nanalytical:\n{found}"
                    )
                elif not np.allclose(found, repeated[o][i], 0, nondet_tol):
                    yield (
                        f"Backward is not reentrant: two runs for {pair} differ by more than "
                        f"nondet_tol={nondet_tol}."
                    )
                elif at_zero[o][i].any():
                    yield f"Backward is not multiplied by grad_output, for {pair}."

    def _analytical(self, o: int, seeds: HostArray | _Axes) -> dict[int, HostArray]:
        """The Jacobian of output `o` for each input, with one backward pass for each seed."""
        output, inputs = self.outputs[o], list(self.inputs.values())
        jacobians = {i: np.zeros((len(seeds), len(steps))) for i, steps in self._steps.items()}
        for row, seed in enumerate(seeds if output.requires_grad else []):
            grads = grad(output, inputs, _like(output, seed), retain_graph=True, allow_unused=True)
            for i, gradient in zip(self.inputs, grads, strict=True):
                if gradient is not None:
                    jacobians[i][row] = self._steps[i] @ _flat(gradient)
        return jacobians

    def _numerical(self, i: int, eps: float) -> dict[int, HostArray]:
        """The Jacobian of each output for input `i`, with two calls for each step."""
        input, steps = self.inputs[i], self._steps[i]
        original = _flat(input)
        jacobians = {o: np.zeros((len(seeds), len(steps))) for o, seeds in self._seeds.items()}

        def outputs_at(values: HostArray) -> dict[int, HostArray]:
            input.data.copy_(_like(input, values))
            results = self._call()
            return {o: _flat(results[o]) for o in self.outputs}

        try:
            for column, step in enumerate(steps):
                high, low = outputs_at(original + eps * step), outputs_at(original - eps * step)
                for o, seeds in self._seeds.items():
                    jacobians[o][:, column] = seeds @ (high[o] - low[o]) / (2 * eps)
        finally:
            input.data.copy_(_like(input, original))
        return jacobians


class _Axes:
    """The identity matrix, which is not stored because it would be larger than a Jacobian."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[HostArray]:
        return (np.eye(1, self._size, axis)[0] for axis in range(self._size))

    def __matmul__(self, vector: HostArray) -> HostArray:
        return vector


def _directions(tensor: Tensor, rng: np.random.Generator | None) -> HostArray | _Axes:
    """Unit vectors in the space of `tensor`, one in each row: every axis, or one at random."""
    if rng is None:
        return _Axes(tensor.numel())
    direction = rng.normal(size=(1, tensor.numel()))
    return direction / float(np.linalg.norm(direction))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _requiring_grad(values: Sequence[Any]) -> dict[int, Tensor]:
    return {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad}


def _flat(tensor: Tensor) -> HostArray:
    return whole_value("gradcheck", tensor).astype(np.float64).reshape(-1)


def _like(tensor: Tensor, values: HostArray) -> Tensor:
    """The flat `values`, which all ranks have alike, in the shape, dtype and layout of `tensor`."""
    spec = tensor._spec
    return from_whole(values.astype(spec.dtype._numpy).reshape(spec.shape), spec.layout.reduced())
