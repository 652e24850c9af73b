"""Tuned kernels belong to an op's class, and not to its name."""

import importlib

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu.tuned import MIN_ELEMENTS
from distrt._backends.cuda.tuned import FAMILIES
from distrt._backends.registry import KernelRegistry, registry
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._layout.rule import Rule
from tests.graph.graphs import graph_of


class Doubling(Op):
    def infer(self, x):
        return Result(x.shape, x.dtype)

    def rule(self, x):
        return Rule.elementwise(x.ndim)

    def kernel(self, ctx, x):
        return x * 2


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "matmul", "sum"])
def test_a_new_op_does_not_get_the_kernel_of_its_namesake(name):
    namesake = type("Namesake", (Doubling,), {"name": name, "dim": 1})
    assert (apply(namesake, flow.ones(MIN_ELEMENTS // 64, 64)) == 2).all()
    assert registry.kernel("cuda", namesake()) is None


def test_a_new_op_is_not_fused_as_its_namesake():
    class Relu(Doubling):
        pass

    class Block(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.norm = flow.nn.BatchNorm2d(16)

        def build(self, x):
            return apply(Relu, self.norm(x))

    x, graph = flow.randn(4, 16, 16, 16).permute(0, 3, 1, 2), Block()
    np.testing.assert_allclose(graph(x).numpy(), 2 * graph.norm(x).detach().numpy(), atol=1e-5)


def test_a_subclass_inherits_no_kernel_and_an_op_has_only_one():
    fresh = KernelRegistry()
    fresh.register(Doubling, cpu="softmax.softmax")
    assert fresh.kernel("cpu", Doubling()).family == "softmax"
    assert fresh.kernel("cuda", Doubling()) is None
    assert fresh.kernel("cpu", type("Tripling", (Doubling,), {})()) is None
    with pytest.raises(ValueError, match="Doubling already has a cpu kernel"):
        fresh.register(Doubling, cpu="norms.layer_norm")


def test_every_registered_path_names_a_function():
    fusions = [each.build for device in ("cpu", "cuda") for each in registry.patterns(device)]
    for factory in {*registry._kernels.values(), *registry._foreach_kernels.values(), *fusions}:
        module, name = f"distrt._backends.{factory.device_type}.tuned.{factory.path}".rsplit(".", 1)
        assert callable(getattr(importlib.import_module(module), name)), factory
        assert factory.device_type == "cpu" or factory.family in FAMILIES


class Gelu(Doubling):
    """An op of one's own, with the name and the field of a built-in one."""

    approximate: str = "none"

    def kernel(self, ctx, x):
        return x * x * x


@pytest.mark.parametrize("in_graph", [False, True])
def test_an_op_of_ones_own_named_gelu_computes_its_own_formula(in_graph):
    def cubes(x):
        return apply(Gelu, x @ flow.eye(128), approximate="none") + 0

    run = graph_of(cubes) if in_graph else cubes
    assert (run(flow.full((128, 128), 2.0)) == 8).all()
