"""Fused kernels on the CPU give the bits that the same ops give one by one."""

import contextlib
import random
import tracemalloc

import pytest

import distrt as flow
import distrt.nn.functional as F
from distrt._graph import passes
from distrt._graph.passes.fusion import fuse
from distrt._graph.passes.patterns import fuse_patterns
from distrt._graph.passes.recomputation import recompute_cheap_values
from tests.graph.graphs import assert_same, fused, graph_of, instructions
from tests.graph.programs import random_inputs, random_program
from tests.layouts import B, S, make

#: Large enough to be fused. Some rows are no multiple of a vector, and one is shorter than that.
SHAPES = [(4, 66, 64), (3, 61, 101), (2, 3, 4099), (40, 70, 6)]


def without(monkeypatch, *omitted):
    monkeypatch.setattr(passes, "PASSES", [each for each in passes.PASSES if each not in omitted])


def check(function, make_inputs, monkeypatch):
    """Compares a fused graph with an unfused one, on other inputs than they were recorded with."""
    graph, unfused = graph_of(function), graph_of(function)
    graph(*make_inputs(0))
    with monkeypatch.context() as patch:
        without(patch, fuse, fuse_patterns, recompute_cheap_values)
        unfused(*make_inputs(0))
    assert not fused(unfused)
    assert_same(graph(*make_inputs(1)), unfused(*make_inputs(1)))
    return graph


def under(autocast, program):
    def function(*inputs):
        with flow.autocast("cpu") if autocast else contextlib.nullcontext():
            return program(*inputs)

    return function


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed, monkeypatch):
    def inputs(variant):
        x, y, *others = map(flow.tensor, random_inputs(variant, SHAPES[seed % len(SHAPES)]))
        if seed % 5 == 0:
            y = y.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        return x, y, *others

    assert fused(check(under(seed % 3 == 0, random_program(seed)), inputs, monkeypatch))


@pytest.mark.mpi
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_programs_on_shards(seed, monkeypatch):
    choices = random.Random(seed)
    layouts = [choices.choice([S(0), S(1), S(2)]), choices.choice([S(0), B]), B, S(0)]

    def inputs(variant):
        return [
            make(*each) for each in zip(random_inputs(variant, (5, 67, 202)), layouts, strict=True)
        ]

    check(under(seed % 2, random_program(seed, length=8)), inputs, monkeypatch)


def test_a_norm_that_is_written_out_is_one_kernel_each_way():
    def function(x, grad, weight, _):
        x, weight = (each.detach().requires_grad_() for each in (x, weight))
        normalised = weight * (x * flow.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        # Products come between forward and backward, as they do in a model.
        out = normalised @ flow.eye(64) @ flow.eye(64)
        return out.detach(), *flow.autograd.grad(out, [x, weight], grad)

    graph, inputs = graph_of(function), list(map(flow.tensor, random_inputs(0, SHAPES[0])))
    assert_same(graph(*inputs), function(*inputs))
    assert len(fused(graph)) == 2
    assert not {"mul", "sum", "add"} & set(instructions(graph))


def test_a_kernel_never_writes_over_what_the_caller_or_a_later_op_reads():
    def function(x, *_):
        product = x @ flow.eye(64)
        row = product[0]
        return (x + 1) * 2, (product + 1) * 2, row.flip(0), (product.transpose(0, 1) * 3).abs()

    graph, inputs = graph_of(function), list(map(flow.tensor, random_inputs(0, SHAPES[0])))
    expected = function(*inputs)
    earlier = graph(*inputs)
    assert_same([*earlier, *graph(*inputs)], 2 * expected)


def recomputable(x, first, second, held):
    return ((held * 2 * first) @ flow.eye(128) @ flow.eye(128) + second) * x


def read_in_backward(x, first, second, held):
    inner = first + 1
    inner.register_hook(lambda grad: grad * held)
    return (inner + second) * x


@pytest.mark.parametrize("forward", [recomputable, read_in_backward])
def test_no_read_moves_past_a_hook_that_may_write_to_its_operand(forward):
    def gradients(wrap):
        first, second = (flow.nn.Parameter(flow.ones(128, 128)) for _ in range(2))
        held, x = flow.ones(128, 128), flow.ones(128, 128)

        def update(_):
            held.add_(1)

        second.register_post_accumulate_grad_hook(update)
        wrap(lambda x: forward(x, first, second, held).sum().backward())(x)
        return first.grad, second.grad

    assert_same(gradients(graph_of), gradients(lambda function: function))


def test_cheap_values_are_not_stored_for_backward(monkeypatch):
    weights = [flow.nn.Parameter(flow.randn(64, 64) / 8) for _ in range(12)]

    def function(x):
        for first, second in zip(weights[::2], weights[1::2], strict=True):
            x = F.silu(x @ first) * (x @ second)
        return flow.autograd.grad(x.square().mean(), weights)

    def peak(x):
        graph = graph_of(function)
        graph(x)
        tracemalloc.start()
        graph(x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found / (4 * x.numel())

    x = flow.randn(2048, 64)
    recomputed = peak(x)
    without(monkeypatch, recompute_cheap_values)
    # Each of the six layers stores three arrays in place of four.
    assert recomputed < peak(x) - 4
