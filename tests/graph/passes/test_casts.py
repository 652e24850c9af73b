"""The casts around a graph's products on the CPU, which must keep eager mode's bits."""

import copy

import pytest

import distrt as flow
from distrt.utils.checkpoint import checkpoint
from tests.graph.decoders import block_of, other_kernels
from tests.graph.graphs import assert_same, graph_of, instructions

F = flow.nn.functional
#: Large enough for tuned kernels, and no multiple of a vector's length.
ROWS, WIDTH = 129, 131


def like_eager(build, *shapes):
    """The names of the instructions in a graph of `build`."""
    flow.manual_seed(0)
    graph = graph_of(build)
    for _ in range(2):
        inputs = [flow.randn(shape) for shape in shapes]
        assert_same(graph(*(x.clone() for x in inputs)), build(*inputs))
    return instructions(graph)


def low(function):
    return flow.autocast("cpu", flow.bfloat16)(function)


def test_products_share_the_cast_of_their_input():
    weights = [flow.randn(4, 4).bfloat16() for _ in range(5)]
    names = like_eager(low(lambda x: [F.linear(x, weight) for weight in weights]), (3, 4))
    assert names == ["cast", *["linear"] * 5]


def test_a_cast_is_not_shared_across_a_write_or_with_the_caller():
    weight = flow.randn(4, 4).bfloat16()

    def build(x, y):
        before = F.linear(x.bfloat16(), weight)
        x[1:].mul_(2)
        after = F.linear(x.bfloat16(), weight)
        first, written, returned = y.bfloat16(), y.bfloat16(), y.bfloat16()
        written.addmm_(first, weight)
        return before, after, returned, *(each @ weight for each in (first, written, returned))

    assert like_eager(build, (3, 4), (3, 4)).count("cast") == 5


def test_recomputation_still_casts_its_input_again():
    model = flow.nn.Sequential(*(flow.nn.Linear(4, 4, bias=False) for _ in range(4)))

    def build(x):
        loss = low(checkpoint)(model, x).float().sum()
        loss.backward()
        return loss

    graph = graph_of(build, model, optimizer=flow.optim.SGD(model.parameters(), lr=0.1))
    graph(flow.randn(3, 4))
    assert repr(graph).count("cast(%0)") == 2


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
def test_weights_and_their_gradients_need_no_casts_of_their_own(dtype):
    flow.manual_seed(0)
    layer = flow.nn.Linear(WIDTH, WIDTH, bias=False)
    twin = copy.deepcopy(layer)
    optimizers = [flow.optim.SGD(each.parameters(), lr=0.5) for each in (layer, twin)]

    def backward(module, x):
        with flow.autocast("cpu", dtype):
            y = module(x)
        y.backward(x)

    graph = graph_of(lambda x: backward(layer, x), layer, optimizer=optimizers[0])
    # The last gradient overflows in float16, which a gradient scaler has to see.
    for scale in (1, 1, 30):
        x = (flow.randn(3, ROWS // 3, WIDTH) * scale).to(dtype)
        graph(x)
        optimizers[1].zero_grad()
        backward(twin, x)
        optimizers[1].step()
        assert_same([layer.weight], [twin.weight])
    assert layer.weight.isinf().any() == (dtype is flow.float16)
    assert "cast" not in instructions(graph) and "fused[einsum cast]" in instructions(graph)


def test_a_llama_block_under_autocast_has_few_kernels():
    kernels = other_kernels(block_of("llama", "cpu", length=64, width=128))
    assert 0 < len(kernels) <= 18 and "cast" not in kernels
