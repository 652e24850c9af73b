"""Graphs run the products that share an input as one batch, with the same results."""

from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import cublaslt
from distrt._backends.cuda.backend import CudaBackend
from distrt._graph.passes import batched_products
from tests.cuda.captures import Trainer, compare, rows
from tests.cuda.modes import HAS_GPU
from tests.graph.decoders import block_of, other_kernels
from tests.graph.graphs import graph_of, instructions
from tests.layouts import WORLD, B, S, everywhere, make
from tests.nvidia_standins import cublaslt as standin

pytestmark = pytest.mark.nvidia

F = flow.nn.functional


@pytest.fixture
def launched(cuda, monkeypatch):
    """The sizes of the batches that the library took."""
    sizes, launch = [], cublaslt.Plan.launch

    def recorded(plan, *arguments):
        if (is_taken := launch(plan, *arguments)) and plan._problem.batch > 1:
            sizes.append(plan._problem.batch)
        return is_taken

    monkeypatch.setattr(cublaslt.Plan, "launch", recorded)
    return sizes


def batches(graph):
    """The name and the size of each batch."""
    lines = [line for line in repr(graph).splitlines() if " = batched[" in line]
    names = [name[8:-1] for name in instructions(graph) if name.startswith("batched[")]
    return [(name, line.count(": ")) for name, line in zip(names, lines, strict=True)]


class Gated(flow.nn.Module):
    def __init__(self, bias=False, hidden=16):
        super().__init__()
        self.first = flow.nn.Linear(8, 8, bias=False)
        self.gate, self.up = (flow.nn.Linear(8, hidden, bias) for _ in range(2))

    def forward(self, x):
        x = self.first(x).float()
        return F.silu(self.gate(x)) * self.up(x)


def train(make_model=Gated, dtype=flow.bfloat16, **options):
    """The batches of a graph that trains like one without any. The stand-in gives the same bits."""

    def run():
        flow.manual_seed(0)
        trainer = Trainer(make_model().cuda(), True, autocast=dtype, **options)
        losses = [trainer(2 * rows(step, 6, 8).reshape(2, 3, 8)) for step in range(4)]
        return trainer.graph, [*losses, *trainer.model.state_dict().values()]

    graph, found = run()
    with mock.patch.object(CudaBackend, "batched_product", return_value=None):
        _, expected = run()
    tolerance = (2**-6 if dtype else 1e-5) if HAS_GPU else 0
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            *(x.numpy() for x in pair), tolerance, tolerance, equal_nan=False
        )
    return batches(graph)


ALL = [("linear", 2), ("einsum", 2), ("einsum cast", 2)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ALL),
        ({"pieces": 2}, ALL),
        ({"dtype": flow.float16}, [("linear", 2), ("einsum", 2), ("einsum", 2)]),
        # Parameters lie anywhere, so without autocast only their gradients are batched.
        ({"dtype": None}, [("einsum", 2)]),
        # The biases' gradients are epilogues of the weights' gradients.
        ({"make_model": lambda: Gated(bias=True)}, ALL[:2]),
        # The second of two arrays of 6 x 5 elements would not be aligned.
        ({"make_model": lambda: Gated(hidden=5)}, []),
    ],
    ids=["bfloat16", "micro-batches", "float16", "float32", "biases", "unaligned"],
)
def test_training(launched, options, expected):
    assert train(**options) == expected
    # The first two calls are not replays of a capture.
    assert HAS_GPU or len(launched) >= 2 * len(expected)


@pytest.mark.skipif(HAS_GPU, reason="the real library cannot be made to decline")
@pytest.mark.parametrize("when", ["declines_search", "declines_launch"])
def test_the_products_run_one_by_one_if_the_library_declines(launched, when):
    setattr(standin.state, when, lambda how: how.bias_step != 0)
    assert train(lambda: Gated(bias=True)) == ALL[:2]
    assert not any(product.how.bias_step for product in standin.state.products)


@pytest.mark.parametrize("switch", ["matmul", "fusion"])
def test_the_switches(cuda, monkeypatch, switch):
    monkeypatch.setenv("DISTRT_CUDA_OFF", switch)
    assert train(dtype=None) == []


class LongSkip(flow.nn.Module):
    """The third projection is needed long after the others, as attention's values are."""

    def __init__(self):
        super().__init__()
        self.projections = flow.nn.ModuleList(flow.nn.Linear(8, 8, bias=False) for _ in range(3))
        self.rest = flow.nn.Sequential(*(flow.nn.Linear(8, 8) for _ in range(9)))

    def forward(self, x):
        q, k, v = (project(x) for project in self.projections)
        return self.rest(q - k) * v.sin()


@pytest.mark.parametrize(("small", "size"), [(48, 3), (47, 2)])
def test_a_large_result_is_not_kept_alive_by_another(cuda, monkeypatch, small, size):
    monkeypatch.setattr(batched_products, "_SMALL", small)
    assert train(LongSkip)[0] == ("linear", size)


def test_products_that_cannot_meet_are_left_alone(cuda):
    weight = flow.randn(8, 8).cuda()

    def build(x):
        first = F.linear(x.sin() * 2, weight)
        return first, F.linear(first.cos() * 2, weight)

    def build_with_write(x):
        a, b, own = x.sin() * 2, x.cos() * 2, weight.clone()
        first = F.linear(a, own)
        own.mul_(2)
        return first, F.linear(b, own)

    def build_side_by_side(x):
        return F.linear(x.sin() * 2, weight), F.linear(x.cos() * 2, weight)

    for each, count in (build, 0), (build_with_write, 0), (build_side_by_side, 1):
        graph = graph_of(each)
        for step in range(3):
            for pair in zip(graph(rows(step, 4, 8)), each(rows(step, 4, 8)), strict=True):
                np.testing.assert_allclose(*(y.numpy() for y in pair), rtol=1e-5, atol=1e-5)
        assert len(batches(graph)) == count


def test_a_llama_block_under_autocast(cuda):
    block = block_of("llama", "cuda", length=8, width=16)
    assert [block[f"batched[{name}]"] for name, _ in ALL] == [2, 2, 2]
    assert 0 < len(other_kernels(block)) <= 18 and "cast" not in block


@pytest.mark.mpi
@pytest.mark.parametrize("split", ["rows", "features", "nothing"])
def test_on_shards(cuda, split):
    """Some rank counts give uneven, unaligned or empty shards."""
    flow.manual_seed(0)
    columns = {"gate.weight": S(0), "up.weight": S(0)} if split == "features" else B
    model = flow.distribute(Gated(), everywhere("cuda"), columns)

    def batch(step):
        return make(rows(step, 3, 8).numpy(), S(0) if split == "rows" else B, everywhere("cuda"))

    graph = compare([], model, batch, autocast=flow.bfloat16, steps=4, tolerance=2e-3).trainer.graph
    if split == "nothing" and WORLD > 1:
        assert not batches(graph) and "fused[einsum cast]" not in instructions(graph)
    elif WORLD < 3:
        assert batches(graph) == ALL
