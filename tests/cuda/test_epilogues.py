"""Graphs give the work that follows a product to cuBLASLt, and get eager mode's results."""

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import cublaslt
from tests.cuda.captures import compare, rows
from tests.cuda.modes import HAS_GPU
from tests.graph.decoders import block_of
from tests.graph.graphs import graph_of, instructions
from tests.nvidia_standins import cublaslt as standin

pytestmark = pytest.mark.nvidia

F = flow.nn.functional
TOLERANCES = {flow.float32: 1e-5, flow.float16: 2**-8, flow.bfloat16: 2**-5}
PRODUCTS = ("fused[linear", "fused[einsum", "fused[matmul", "fused[addmm")


def fusions(graph):
    return sorted(name[6:-1] for name in instructions(graph) if name.startswith(PRODUCTS))


def normal(*shape, dtype=flow.float32):
    return (flow.randn(*shape) / 2).to(dtype).cuda()


def fused_like_eager(build, *shapes, dtype=flow.float32):
    """The fusions in a graph of `build`. The third call is a captured one."""
    flow.manual_seed(0)
    graph = graph_of(build)
    for _ in range(3):
        inputs = [normal(*shape, dtype=dtype) for shape in shapes]
        for found, expected in zip(graph(*inputs), build(*inputs), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            pair = (each.float().numpy() for each in (found, expected))
            np.testing.assert_allclose(*pair, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    return fusions(graph)


@pytest.fixture
def epilogues(cuda, monkeypatch):
    """The epilogue and the result's dtype of each call that the library took."""
    made, launch = set(), cublaslt.Plan.launch

    def recorded(plan, *arguments):
        if is_taken := launch(plan, *arguments):
            made.add((plan._problem.epilogue, plan._problem.out_dtype))
        return is_taken

    monkeypatch.setattr(cublaslt.Plan, "launch", recorded)
    return made


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_activations_and_sums(epilogues, dtype):
    def build(x, weight, bias, other):
        kept = F.linear(x, weight, bias)
        return [
            F.linear(x, weight, bias).relu(),
            other + F.linear(x, weight, bias),
            x @ weight.T + other,
            tanh_gelu(F.linear(x, weight)),
            kept,
            tanh_gelu(kept),
        ]

    found = fused_like_eager(build, (2, 5, 8), (16, 8), (16,), (2, 5, 16), dtype=dtype)
    gelus = ["linear gelu"] * 2 * (dtype is not flow.float32)
    assert found == ["linear add", *gelus, "linear relu", "matmul add"]
    wanted = {0, 2, 32, 160} if gelus else {0, 2}
    assert HAS_GPU or {flags for flags, out_dtype in epilogues if out_dtype} == wanted


def test_what_the_library_cannot_do_is_left_alone(cuda):
    def build(x, weight, other):
        kept, twice = F.linear(x, weight), F.linear(x, weight)
        early = F.linear(x, weight)
        return [
            F.gelu(F.linear(x, weight)),
            tanh_gelu(F.linear(x, weight[:12])),
            F.linear(x, weight) + 1,
            flow.add(F.linear(x, weight), other, alpha=2),
            F.linear(x, weight) + other[0],
            F.linear(x, weight) + other.float(),
            flow.addmm(other, x, weight.T).relu(),
            flow.einsum("ab,cb->ca", x[:0], weight).relu(),
            twice + twice,
            kept,
            kept.relu(),
            kept + other,
            early + other.sin(),
        ]

    assert fused_like_eager(build, (5, 8), (16, 8), (5, 16), dtype=flow.bfloat16) == []


def test_relu_keeps_nan(cuda):
    x = normal(8, 8)
    x[3, 0] = float("nan")
    graph = graph_of(lambda x, weight: F.linear(x, weight).relu())
    assert graph(x, normal(8, 8))[3].isnan().all()
    assert fusions(graph) == ["linear relu"]


class Block(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up = flow.nn.Linear(8, 8), flow.nn.Linear(8, 16)
        self.gate, self.down = flow.nn.Linear(8, 8, bias=False), flow.nn.Linear(16, 8)

    def forward(self, x):
        x = self.first(x)
        return self.gate(x) + self.down(tanh_gelu(self.up(x)))


def train(dtype):
    flow.manual_seed(0)
    options = {"autocast": None if dtype is flow.float32 else dtype, "steps": 4}
    tolerance = 1e-5 if dtype is flow.float32 else 2e-3

    def batch(step):
        return rows(step, 6, 8).reshape(2, 3, 8)

    return fusions(compare([], Block().cuda(), batch, tolerance=tolerance, **options).trainer.graph)


HALF = ["einsum add", "einsum gelu_backward", "linear add", "linear gelu"]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (flow.float32, ["einsum add", *["einsum sum"] * 3, "linear add"]),
        (flow.float16, HALF),
        (flow.bfloat16, sorted([*HALF, "einsum cast", *["einsum cast sum"] * 3])),
    ],
    ids=["float32", "float16", "bfloat16"],
)
def test_training(epilogues, dtype, expected):
    assert train(dtype) == expected
    assert HAS_GPU or ((512, "float32") in epilogues) == (dtype is not flow.float16)
    assert HAS_GPU or ((192, dtype._name) in epilogues) == (dtype is not flow.float32)


@pytest.mark.skipif(HAS_GPU, reason="the real library cannot be made to decline")
@pytest.mark.parametrize("when", ["declines_search", "declines_launch"])
def test_the_ops_run_one_by_one_if_the_library_declines(epilogues, when):
    setattr(standin.state, when, lambda how: how.epilogue not in (standin.DEFAULT, standin.BIAS))
    assert train(flow.bfloat16)
    assert {flags for flags, _ in epilogues} == {0}


@pytest.mark.parametrize("switch", ["epilogues", "matmul", "fusion"])
def test_the_switches(cuda, monkeypatch, switch):
    monkeypatch.setenv("DISTRT_CUDA_OFF", switch)
    assert train(flow.float32) == []


def test_a_gpt2_block_under_autocast(cuda):
    block = block_of("gpt2", "cuda", length=8, width=16)
    names = "einsum cast sum", "linear gelu", "einsum gelu_backward"
    assert [block[f"fused[{name}]"] for name in names] == [4, 1, 1]
