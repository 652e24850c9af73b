"""The generated kernels of fused groups on a GPU, against the plain formulas."""

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import compiler
from scripts.bench.speed.decoders import Sizes, llama
from tests.cuda.nvrtc import problem
from tests.cuda.tuned import declining, switched_off
from tests.graph.graphs import fused, graph_of
from tests.graph.programs import CASTS, EXACT_STEPS, ROUNDED_STEPS, random_inputs, random_program
from tests.layouts import B, S, everywhere, make

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]

#: Rows that packs fit, that they do not fit, that are shorter than a pack, and that need a block.
SHAPES = [(2, 5, 32), (2, 3, 37), (3, 7, 6), (2, 2, 264)]


def on_gpu(arrays):
    return [flow.tensor(array, device="cuda") for array in arrays]


def check(function, make_inputs, tolerance):
    with switched_off("pointwise", "reductions"):
        wanted = function(*make_inputs(1))
    graph = graph_of(function)
    with declining("pointwise"):
        # Recording runs each op alone. The formulas do that without compiling a kernel for each.
        graph(*make_inputs(0))
        # The later calls are captured, and then replayed.
        for _ in range(3):
            for index, pair in enumerate(zip(graph(*make_inputs(1)), wanted, strict=True)):
                assert pair[0].dtype is pair[1].dtype
                x, y = (each.float().numpy() for each in pair)
                scale = tolerance * np.abs(y).max()
                np.testing.assert_allclose(x, y, tolerance, scale, err_msg=f"result {index}")
    return graph


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_of_exact_ops_give_the_bits_of_separate_ops(seed):
    program = random_program(seed, EXACT_STEPS + 2 * CASTS, backward=False)
    shape = SHAPES[seed % len(SHAPES)]
    assert fused(check(program, lambda variant: on_gpu(random_inputs(variant, shape)), 0))


@pytest.mark.parametrize("seed", range(6, 10))
def test_random_programs_with_reductions_and_gradients(seed):
    def inputs(variant):
        x, y, *others = on_gpu(random_inputs(variant, SHAPES[seed % len(SHAPES)]))
        return x, y.permute(2, 0, 1).contiguous().permute(1, 2, 0) if seed % 2 else y, *others

    assert fused(check(random_program(seed, EXACT_STEPS + 2 * ROUNDED_STEPS, 5), inputs, 1e-5))


@pytest.mark.mpi
def test_a_random_program_on_shards():
    def inputs(variant):
        pairs = zip(random_inputs(variant, (5, 3, 16)), [S(0), S(0), B, S(0)], strict=True)
        return [make(array, sbp, everywhere("cuda")) for array, sbp in pairs]

    check(random_program(7, ROUNDED_STEPS, 3), inputs, 1e-5)


@pytest.mark.parametrize("shape", [(3, 5000), (1100, 8), (1, 1)], ids=str)
def test_long_rows_and_many_rows(shape):
    def function(x, grad):
        scaled = x * flow.rsqrt(x.pow(2).mean(-1, keepdim=True))
        return scaled - x.amax(-1, keepdim=True), (scaled * grad).sum(0)

    graph = check(function, lambda variant: on_gpu(random_inputs(variant, shape)[:2]), 1e-5)
    assert shape == (1, 1) or len(fused(graph)) == 1


def test_a_group_takes_in_casts_and_stops_at_a_write():
    def function(x):
        y = x.flip(0)
        before = (y.bfloat16() * 2).float()
        y.zero_()
        return [before + y]

    graph = check(function, lambda variant: on_gpu(random_inputs(variant, (40,))[:1]), 0)
    assert fused(graph) == ["mul cast add"]
    with switched_off("fusion"):
        unfused = graph_of(function)
        unfused(flow.ones(40, device="cuda"))
    assert not fused(unfused)


def launched_by_a_llama(layers, monkeypatch):
    """distrt's own kernels in one forward and backward pass, under autocast."""
    model = llama(flow, Sizes(vocabulary=16, length=64, width=128, layers=layers, heads=2)).cuda()

    def build(tokens):
        with flow.autocast("cuda", flow.bfloat16):
            loss = flow.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()

    graph, tokens, launched = graph_of(build, model), flow.randint(16, (1, 64), device="cuda"), []
    graph(tokens)
    model.zero_grad()
    launch = compiler.Launcher.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            compiler.Launcher, "__call__", lambda k, *a: (launched.append(k), launch(k, *a))
        )
        graph(tokens)
    return [each for each in launched if each.switch != "attention"]


def test_a_llama_block_takes_few_kernels_and_they_compile_without_spills(monkeypatch):
    with switched_off("graphs"):
        one, two = (launched_by_a_llama(layers, monkeypatch) for layers in (1, 2))
    assert len(two) - len(one) <= 18
    generated = {each for each in two if each.switch == "fusion"}
    monkeypatch.undo()  # for the real CuPy
    assert generated and not any(problem(each, "sm_90") for each in generated)
