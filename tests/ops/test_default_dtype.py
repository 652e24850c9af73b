"""What follows `set_default_dtype`, against PyTorch."""

import contextlib

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import S, make

CALLS = {
    "tensor": lambda m: m.tensor([0.1, 2]),
    "nested tensor": lambda m: m.tensor([[0.1], [True]]),
    "scalar": lambda m: m.as_tensor(0.1),
    "empty list": lambda m: m.tensor([]),
    "array": lambda m: m.tensor(np.ones(2, "float32")),
    "Tensor": lambda m: m.Tensor([1, 2]),
    "FloatTensor": lambda m: m.FloatTensor([1, 2]),
    "ones": lambda m: m.ones(2),
    "full": lambda m: m.full((2,), 0.1),
    "arange": lambda m: m.arange(0, 2, 0.25),
    "linspace": lambda m: m.linspace(0, 1, 3),
    "eye": lambda m: m.eye(2),
    "rand": lambda m: m.rand(2) * 0,
    "randn": lambda m: m.randn(2) * 0,
    "normal": lambda m: m.normal(0.0, 1.0, (2,)) * 0,
    "integers times a float": lambda m: m.arange(3) * 0.1,
    "bools plus a float": lambda m: (m.arange(3) > 0) + 0.1,
    "division": lambda m: m.arange(3) / m.tensor([3, 3, 3]),
    "sqrt": lambda m: m.arange(3).sqrt(),
    "power": lambda m: 0.1 ** m.arange(3),
    "clamp": lambda m: m.arange(3).clamp(min=0.1),
    "where": lambda m: m.where(m.arange(3) > 0, 0.1, 2),
    "logsumexp": lambda m: m.arange(3).logsumexp(0),
    "float32 times a float": lambda m: m.ones(2, dtype=m.float32) * 0.1,
    "0-d float32 plus a float": lambda m: m.ones((), dtype=m.float32) + 0.1,
    "parameter": lambda m: m.nn.Linear(2, 2).weight * 0,
    "buffer": lambda m: m.nn.BatchNorm1d(2).running_var,
}


@contextlib.contextmanager
def default(m, name):
    m.set_default_dtype(getattr(m, name))
    try:
        yield
    finally:
        m.set_default_dtype(m.float32)


@pytest.mark.parametrize("name", ["float64", "bfloat16", "float16"])
def test_dtypes_and_values_are_pytorchs(name):
    for label, call in CALLS.items():
        before = call(flow).dtype
        with default(flow, name), default(torch, name):
            assert flow.get_default_dtype() is getattr(flow, name)
            ours, theirs = call(flow), call(torch)
        assert str(ours.dtype) == str(theirs.dtype).replace("torch", "distrt"), label
        tolerance = 2 * torch.finfo(theirs.dtype).eps
        np.testing.assert_allclose(ours.tolist(), theirs.tolist(), tolerance, err_msg=label)
        assert call(flow).dtype is before, label


@pytest.mark.mpi
def test_a_graph_records_again():
    class Thirds(flow.nn.Graph):
        def build(self, x):
            return x / 3

    graph, x = Thirds(), make([1, 2, 3], S(0))
    assert graph(x).dtype is flow.float32
    with default(flow, "float64"):
        assert graph(x).tolist() == (x / 3).tolist() == [1 / 3, 2 / 3, 1]
    assert graph(x).dtype is flow.float32


@pytest.mark.parametrize("wrong", [flow.int64, "float64", None, torch.float64])
def test_only_a_floating_point_dtype_can_be_the_default(wrong):
    with pytest.raises(TypeError, match="floating point dtype"):
        flow.set_default_dtype(wrong)
    assert flow.get_default_dtype() is flow.float32
