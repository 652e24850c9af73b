"""Running a row of the op table, and comparing it with PyTorch in one process."""

import contextlib
import itertools
import math
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import distrt as flow
from tests.layouts import WORLD, B, make, sbps

HALF_TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2}


class Value(NamedTuple):
    dtype: str
    array: np.ndarray


def value_of(tensor):
    if tensor is None:
        return None
    name = str(tensor.dtype).partition(".")[2]
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().float() if name == "bfloat16" else tensor.detach().clone()
    return Value(name, tensor.numpy().copy())


def torch_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def _weights(tensor, salt):
    steps = (np.arange(math.prod(tensor.shape)) * 7 + salt) % 11
    return ((steps - 4.5) / 4).reshape(tuple(tensor.shape)).astype(np.float32)


def evaluate(m, row, inputs, constant, *, twice=False, scope=contextlib.nullcontext):
    """The row's outputs and gradients by name. `constant` turns an array into a tensor of `m`."""

    def backward(tensors, salt, **options):
        tensors = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
        if not tensors:
            return [None] * len(leaves)
        seeds = [constant(_weights(t, salt + i)).to(t.dtype) for i, t in enumerate(tensors)]
        if twice:
            return m.autograd.grad(tensors, leaves, seeds, allow_unused=True, **options)
        m.autograd.backward(tensors, seeds)
        for leaf in leaves:
            if m is flow and leaf.is_global and leaf.grad is not None:
                assert (leaf.grad.placement, leaf.grad.sbp) == (leaf.placement, leaf.sbp)
        return [leaf.grad for leaf in leaves]

    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    with scope():
        outputs = row.function(m, *inputs)
    outputs = [outputs] if isinstance(outputs, m.Tensor) else list(outputs)
    found = {f"output {index}": value_of(output) for index, output in enumerate(outputs)}
    stages = {"gradient": backward(outputs, 0, create_graph=True)}
    if twice:
        stages["second gradient"] = backward(stages["gradient"], 3)
    for stage, grads in stages.items():
        for index, (leaf, grad) in enumerate(zip(leaves, grads, strict=True)):
            # A gradient that is zero everywhere may also be absent.
            absent = (
                Value(value_of(leaf).dtype, np.zeros(tuple(leaf.shape))) if grad is None else None
            )
            found[f"{stage} {index}"] = absent or value_of(grad)
    return found


def reference(row, arrays, *, cast=None, twice=False):
    """PyTorch's results. `cast` is the dtype that autocast would give floating point inputs."""
    needs = row.differentiated(arrays)
    inputs = [torch_tensor(a).requires_grad_(need) for a, need in zip(arrays, needs, strict=True)]
    if cast is not None:
        inner = row.function

        def function(m, *tensors):
            lowered = (t.is_floating_point() and t.dtype != torch.float64 for t in tensors)
            return inner(
                m, *(t.to(cast) if low else t for t, low in zip(tensors, lowered, strict=True))
            )

        row = type("Cast", (), {"function": staticmethod(function)})
    return evaluate(torch, row, inputs, torch.tensor, twice=twice)


def run(row, arrays, placement=None, layouts=None, device="cpu", **options):
    """distrt's results, on local tensors or with one sbp per input."""
    if placement is None:
        inputs = [flow.tensor(array, device=device) for array in arrays]

        def constant(array):
            return flow.tensor(array, device=device)
    else:
        inputs = [make(array, sbp, placement) for array, sbp in zip(arrays, layouts, strict=True)]

        def constant(array):
            return make(array, (B,) * placement.ranks.ndim, placement)

    for tensor, need in zip(inputs, row.differentiated(arrays), strict=True):
        tensor.requires_grad = need
    return evaluate(flow, row, inputs, constant, **options)


def assert_matches(found, expected, tolerance, context, *, dtypes=True):
    assert found.keys() == expected.keys(), context
    for name, (dtype, want) in expected.items():
        where = f"{name} of {context}"
        got = found[name].array
        assert not dtypes or found[name].dtype == dtype, (
            f"{where}: {found[name].dtype}, not {dtype}"
        )
        assert got.shape == want.shape, f"{where}: shape {got.shape}, not {want.shape}"
        if "float" not in dtype:
            np.testing.assert_array_equal(got, want, err_msg=where)
            continue
        allowed = max(tolerance, HALF_TOLERANCE.get(dtype, 0))
        scale = max(1.0, float(np.abs(want[np.isfinite(want)]).max(initial=0)))
        if not np.allclose(got, want, rtol=allowed, atol=allowed * scale, equal_nan=True):
            np.testing.assert_allclose(got, want, rtol=allowed, atol=allowed * scale, err_msg=where)


def layout_cases(row, arrays, placement, limit):
    """Sbps for the inputs: every combination, or if that is more than `limit`, a seeded sample.

    On one mesh axis a sample still has each input in each of its layouts.
    """
    choices = [sbps(array.ndim, placement) for array in arrays]
    if math.prod(map(len, choices)) <= limit:
        return list(itertools.product(*choices))
    rng = random.Random(f"{row.name} {WORLD} {placement}")
    count = max(limit, *map(len, choices)) if placement.ranks.ndim == 1 else limit
    columns = []
    for options in choices:
        column = [
            sbp for _ in range(0, count, len(options)) for sbp in rng.sample(options, len(options))
        ]
        columns.append(column[:count])
    return list(zip(*columns, strict=True))
