"""`check_op` passes true rules, and names what is wrong with false ones."""

import re

import numpy as np
import pytest

import distrt as flow
from tests.layouts import RANK, S, make, transfers

check_op = flow.testing.check_op


def randn(*shape, dtype=flow.float32):
    return flow.tensor(np.random.default_rng(shape).normal(size=shape), dtype=dtype)


def op_of(rule, function, **options):
    return flow.custom_op(rule, **options)(function)


class MeanGradient(flow.autograd.Function):
    """Right on any split in forward, but its backward mixes the rows."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mean(0).expand_as(grad)


class Forwards(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


TRUE = {
    "product": (op_of("mk,kn->mn", flow.matmul, linear=(0, 1)), (5, 64), (64, 3)),
    "sum": (op_of("...,...->...", flow.add, linear=[(0, 1)]), (3, 1, 4), (2, 1)),
    "softmax": (op_of("...n->...n", lambda x: x.softmax(-1), whole="n"), (2, 3, 5)),
    "0-d": (op_of("bn,->", lambda x, s: (x * s).sum(), linear=(0, 1)), (30, 7), ()),
    "several": (op_of("b_->b,b", lambda x: x.max(1), dtype=(None, flow.int64)), (4, 5)),
    "any": (op_of("n->", lambda x: (x > 0).any(), dtype=flow.bool), (5,)),
    "square": (op_of("bnn->b", lambda x: x.diagonal(0, 1, 2).sum(1), whole="n"), (3, 2, 2)),
    "not finite": (op_of("n->n", flow.log), (6,)),
    "no elements": (op_of("bn->b", lambda x: x.sum(1), linear=0), (0, 3)),
    "array": (op_of("n->n", lambda x: flow.from_numpy(np.tanh(x.numpy()))), (4,)),
    "DLPack": (op_of("n->n", flow.from_dlpack), (4,)),
    "no backward": (op_of("n->n", Forwards.apply), (4,)),
}


@pytest.mark.parametrize("dtype", [flow.float64, flow.float32, flow.float16, flow.bfloat16])
@pytest.mark.parametrize("name", TRUE)
def test_a_true_rule_passes(name, dtype):
    op, *shapes = TRUE[name]
    check_op(op, *(randn(*shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16])
def test_sums_that_cancel_are_no_false_alarm(dtype):
    op = op_of("bk,k->", lambda x, weight: (x @ weight).sum(), linear=(0, 1))
    for seed in range(30):
        generator = np.random.default_rng(seed)
        check_op(op, *(flow.tensor(generator.normal(size=s), dtype=dtype) for s in [(4, 6), 6]))


def test_rounding_is_that_of_the_dtype_that_the_function_computes_in():
    op = op_of("mk,kn->mn", lambda a, b: a.float() @ b.float(), linear=(0, 1))
    check_op(op, randn(5, 30, dtype=flow.float64), randn(30, 3, dtype=flow.float64))


def test_a_method_is_checked_with_its_object():
    class Layer(flow.nn.Module):
        dim = 1

        @flow.custom_op("bn->bn")
        def forward(self, x):
            return x.softmax(self.dim)

    with pytest.raises(AssertionError, match="'n' must stay whole"):
        check_op(Layer().forward, randn(3, 4))


def test_integer_operands_and_other_arguments():
    op = op_of("n,n->", lambda a, power, *, b: (a * b**power).sum(), linear=0)
    check_op(op, flow.arange(5), 2, b=flow.arange(5))
    with pytest.raises(AssertionError, match="not linear in operand 0"):
        check_op(op_of("n->n", lambda a: a // 2, linear=0), flow.arange(9))


def in_pairs(x):
    return x.unflatten(1, (x.shape[1] // 2, 2)).flip(2).flatten(1)


def unless_one_element(x):
    return x * (2 if x.numel() == 1 else 1)


FALSE = {
    "softmax": ("bn->bn", lambda x: x.softmax(1), "n", "output 0"),
    "mean": ("bn->b", lambda x: x.mean(1), "n", "output 0"),
    "batch statistics": ("bn->bn", lambda x: x - x.mean(0), "b", "output 0"),
    "both": ("bn->bn", lambda x: x.cumsum(0).cumsum(1), "bn", "output 0"),
    "second output": ("bn->bn,b", lambda x: (x, x.sum(1) + 1), "n", "output 1"),
    "gradient": ("bn->bn", MeanGradient.apply, "b", "the gradient of operand 0"),
    "uneven": ("bn->bn", in_pairs, "n", "split into 11 + 1, it raises"),
    "empty": ("bn->bn", lambda x: x + 0 * x[0], "b", "leaves a shard empty, it raises IndexError"),
    "ellipsis": ("...n->...n", lambda x: x.flip(0), "...", "dimension -1 of '...' must stay"),
}


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
@pytest.mark.parametrize("name", FALSE)
def test_the_factor_is_named_and_the_fix_passes(name, dtype):
    rule, function, whole, symptom = FALSE[name]
    with pytest.raises(AssertionError) as caught:
        check_op(op_of(rule, function), randn(4, 12, dtype=dtype))
    message = str(caught.value)
    assert symptom in message and f'whole="{whole}"' in message
    assert "".join(re.findall(r"'(\S+)' must stay whole", message)) == whole
    check_op(op_of(rule, function, whole=whole), randn(4, 12, dtype=dtype))


def test_two_factors_are_split_together_as_on_a_mesh():
    with pytest.raises(AssertionError, match=r"factor 'b' is split .* and factor 'n' is split"):
        check_op(op_of("bn->bn", unless_one_element), randn(4, 6))


@pytest.mark.parametrize(
    ("function", "linear", "message"),
    [
        (flow.add, (0,), "not linear in operand 0 alone"),
        (flow.mul, [(0, 1)], r"not linear in operands \(0, 1\) together"),
        (lambda a, b: a * b.relu(), (0, 1), r"operand 1 alone.*\nRemove 1 from linear="),
    ],
)
def test_false_linearity_is_named(function, linear, message):
    with pytest.raises(AssertionError, match=message):
        check_op(op_of("n,n->n", function, linear=linear), randn(5).abs(), randn(5).abs())


def test_other_faults():
    generator = np.random.default_rng(0)
    noisy = op_of("n->n", lambda x: x * generator.normal())
    with pytest.raises(AssertionError, match="does not repeat itself"):
        check_op(noisy, randn(3))
    with pytest.raises(RuntimeError, match="no gradient for operand 0"):
        check_op(TRUE["array"][0], randn(3).requires_grad_())
    with pytest.raises(TypeError, match=r"not a function that flow.custom_op has decorated"):
        check_op(flow.relu, randn(3))


@pytest.mark.mpi
def test_in_a_job_it_changes_nothing_and_needs_no_other_rank():
    op, x = TRUE["product"][0], make(randn(3, 4).numpy(), S(0), requires_grad=True)
    weight, random_state = make(randn(4, 2).numpy(), S(1)), flow.get_rng_state()
    with flow.no_grad(), flow.autocast("cpu"):
        check_op(op, x, weight)
        with pytest.raises(AssertionError, match="the gradient of operand 0"):
            check_op(op_of("bn->bn", MeanGradient.apply), x)
    assert (x.grad, weight.requires_grad, x.tolist()) == (None, False, randn(3, 4).tolist())
    with transfers() as moved:
        if RANK == 0:
            check_op(op, randn(3, 4), randn(4, 2))
    assert not moved and flow.get_rng_state().equal(random_state)
