import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import distrt as flow
from distrt._core.dispatch import dispatcher
from distrt._core.distributed import buckets
from tests.layouts import WORLD, B, P, S, make, placements, transfers


def leaf(*values):
    return flow.tensor([float(value) for value in values], requires_grad=True)


def test_gradients_accumulate_and_never_share_memory():
    a, b, seed = leaf(1, 2), leaf(3, 4), flow.ones(2)
    (a + b).backward(seed)
    (a * b + a).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([5, 6], [2, 3], [1, 1])


def test_a_second_pass_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match=r"mul a second time.*retain_graph"):
        y.backward()


def test_higher_derivatives():
    x = leaf(2)
    value = x * x * x * x
    for expected in (32, 48, 48):
        (value,) = flow.autograd.grad(value, x, create_graph=True)
        assert value.item() == expected
    assert x.grad is None


def test_grad_of_inner_and_unused_tensors():
    x, unused = leaf(2), leaf(1)
    inner = x * 3
    found = flow.autograd.grad(inner * inner, [inner, x, unused], allow_unused=True)
    assert [grad and grad.item() for grad in found] == [12, 36, None]
    with pytest.raises(RuntimeError, match=r"input 0.*not been used"):
        flow.autograd.grad(x * 2, unused)


def test_backward_into_chosen_inputs():
    a, b = leaf(2), leaf(5)
    (a * b).backward(inputs=[a])
    assert (a.grad.item(), b.grad) == (5, None)


def test_what_backward_refuses():
    with pytest.raises(RuntimeError, match="does not require grad"):
        flow.ones(1).backward()
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        leaf(1, 2).backward()
    with pytest.raises(RuntimeError, match="same shape"):
        leaf(1, 2).backward(flow.ones(3))
    with pytest.raises(RuntimeError, match="floating point"):
        flow.ones(2, dtype=flow.int64).requires_grad_()
    with pytest.raises(RuntimeError, match="only on a leaf"):
        (leaf(1) * 2).requires_grad = False


def test_hooks_run_once_in_order_on_the_whole_gradient():
    x, seen = leaf(1), []
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: grad + 1)
    y.register_hook(lambda grad: seen.append(grad.item()))
    y.register_hook(lambda grad: grad * 100).remove()
    x.register_hook(lambda grad: grad * 10)
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.item()))
    (y + y * 2).backward()
    assert (seen, y.grad.item(), x.grad.item()) == ([4, 80], 4, 80)


def test_a_retained_gradient_follows_a_write():
    y = leaf(1) * 2
    y.retain_grad()
    y.mul_(5)
    (y * 3).backward()
    assert y.grad.item() == 3


def test_grad_modes_nest_and_decorate():
    x = leaf(1)

    @flow.no_grad
    def plain():
        return x * 2

    @flow.no_grad()
    def generator():
        yield x * 2

    assert not plain().requires_grad
    for result in generator():
        assert not result.requires_grad
        assert flow.is_grad_enabled()
    with pytest.raises(ZeroDivisionError), flow.inference_mode():
        with flow.set_grad_enabled(True):
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise ZeroDivisionError
    assert flow.is_grad_enabled()


def test_writes_that_autograd_cannot_follow():
    x = leaf(1, 2)
    with pytest.raises(RuntimeError, match="a leaf tensor that requires grad"):
        x.add_(1)
    with pytest.raises(RuntimeError, match="a view of a leaf"):
        x.reshape(2, 1).add_(1)
    assert x.tolist() == [1, 2]


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, P, S(0)])
def test_an_overwritten_saved_tensor_is_detected_on_every_layout(sbp):
    def loss_after(write):
        y = make([1.0, 2.0], sbp, requires_grad=True) * 1
        loss = (y * y).sum()
        with flow.no_grad():
            write(y)
        return loss

    for write in (lambda y: y.add_(1), lambda y: y.detach().reshape(2, 1).mul_(2)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss_after(write).backward()
    loss_after(lambda y: y.data.add_(1)).backward()


def test_a_deep_graph_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_saved_tensors_are_freed_while_backward_runs(no_cycle_collector):
    x = leaf(1, 2)
    early = x * 2
    late = early * early
    loss = (late * late).sum()
    memory, alive = weakref.ref(late._data), []
    early.register_hook(lambda _: alive.append(memory() is not None))
    del late
    loss.backward()
    assert alive == [False]


@pytest.mark.mpi
def test_a_training_loop_keeps_its_memory_flat(no_cycle_collector):
    weight = make(np.ones((64, 64), np.float32), B, requires_grad=True)
    batch = make(np.ones((64, 64), np.float32), S(0))
    history = []

    def train(steps):
        for _ in range(steps):
            with flow.autocast("cpu"):
                hidden = (batch @ weight).tanh().t().exp() + 1
                hidden[1:].mul_(2)
                loss = hidden.sum()
            loss.backward()
            history[:] = [loss.detach()]
            with flow.no_grad():
                weight.sub_(weight.grad, alpha=1e-3)
            weight.grad = None
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces
        )

    tracemalloc.start()
    try:
        before = train(3)
        gc.collect()
        after = train(30)
    finally:
        tracemalloc.stop()
    assert after == before
    assert gc.collect() == 0


@pytest.mark.mpi
@pytest.mark.parametrize(("limit", "count"), [(1 << 20, 1), (16, 3), (8, 6)])
def test_partial_gradients_are_reduced_in_buckets(monkeypatch, limit, count):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", limit)
    weights = [make([1.0, 1.0], B, requires_grad=True) for _ in range(6)]
    x = make(np.arange(10, dtype=np.float32).reshape(5, 2), S(0))
    for weight in weights:
        x = x * weight
    with transfers() as moved:
        x.sum().backward()
    assert [transfer.kind for transfer in moved] == ["all_reduce"] * (count if WORLD > 1 else 0)
    assert all(weight.grad.to_local().tolist() == [20, 25] for weight in weights)


@pytest.mark.mpi
def test_buckets_pass_other_transfers_and_outlive_an_exception(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 8)
    for placement in placements():
        axes = placement.ranks.ndim
        weights = [make([1.0, 1.0], (B,) * axes, placement, requires_grad=True) for _ in range(6)]
        x = make(
            np.arange(10, dtype=np.float32).reshape(5, 2), (B,) * (axes - 1) + (S(0),), placement
        )
        seen = []

        def backward(hook, x=x, weights=weights):
            for weight in weights:
                weight.grad, x = None, x * weight
                if weight is weights[2]:
                    x.register_hook(hook)
            x.sum().backward()

        with pytest.raises(ZeroDivisionError):
            backward(lambda grad: 1 / 0)
        backward(lambda grad, seen=seen: seen.append(grad.sum().item()))
        assert seen == [10]
        assert all(weight.grad.tolist() == [20, 25] for weight in weights)


class Split(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        square, sign = x * x, x * 0 + 1
        ctx.save_for_backward(x, square)
        ctx.mark_non_differentiable(sign)
        ctx.factor = factor
        return square, x * factor, sign

    @staticmethod
    def backward(ctx, square_grad, scaled_grad, _):
        x, square = ctx.saved_tensors
        assert ctx.needs_input_grad == (True, False)
        return square_grad * 2 * square / x + scaled_grad * ctx.factor, None


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, P, S(0)])
def test_a_function_with_several_outputs(sbp):
    x = make([1.0, 2.0, 4.0], sbp, requires_grad=True)
    square, scaled, sign = Split.apply(x, 5)
    assert not sign.requires_grad
    (first,) = flow.autograd.grad(square.sum(), x, create_graph=True)
    assert first.tolist() == [2, 4, 8]
    (first + scaled).sum().backward()
    assert (x.grad.sbp, x.grad.tolist()) == ((sbp,), [7, 7, 7])


def test_a_function_that_returns_its_input_or_writes_it():
    class Reverse(flow.autograd.Function):
        forward = staticmethod(lambda x: x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: grad * -1)

    class Triple(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(3)

        backward = staticmethod(lambda ctx, grad: grad * 3)

    x = leaf(2)
    y = Reverse.apply(x) * 1
    assert x.is_leaf
    assert Triple.apply(y) is y
    y.backward()
    assert (y.item(), x.grad.item()) == (6, -3)


@pytest.mark.parametrize(
    ("returned", "message"),
    [(lambda g: (g, g), "returned 2 gradients"), (lambda g: flow.ones(3), "same shape")],
)
def test_a_function_whose_backward_is_wrong(returned, message):
    class Wrong(flow.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: returned(grad))

    with pytest.raises(RuntimeError, match=rf"Wrong.backward.*{message}"):
        Wrong.apply(leaf(1, 2)).sum().backward()


@pytest.mark.parametrize("has_alias", [False, True])
def test_an_in_place_op_is_the_same_whether_or_not_it_must_keep_the_memory(has_alias):
    x = leaf(1, 2)
    y = x * 3
    saved_early = (y * y).sum()
    seen = y.detach() if has_alias else None
    y.mul_(x).mul_(y)
    assert y.tolist() == [9, 144] == (y if seen is None else seen).tolist()
    y.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [36, 288]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_early.backward()


def test_a_write_after_an_in_place_op_never_corrupts_what_that_op_saved():
    x = leaf(0)
    y = (x * 1).exp_()
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="exp needs a tensor"):
        y.backward()


@pytest.mark.parametrize("layer", ["layer_norm", "rms_norm"])
def test_a_norms_output_may_be_overwritten(layer):
    def gradient(add):
        x = leaf(1, 2, 4)
        (add(getattr(flow.nn.functional, layer)(x, (3,)), 1) ** 3).sum().backward()
        return x.grad.tolist()

    assert gradient(flow.Tensor.add_) == gradient(flow.add)


@pytest.mark.mpi
def test_a_partial_sum_times_infinity():
    assert (make([3.0, -4.0], P) * float("inf")).tolist() == [float("inf"), -float("inf")]


def test_a_hook_that_writes_one_gradient_leaves_the_others_alone():
    a, b = leaf(1), leaf(1)
    a.register_post_accumulate_grad_hook(lambda tensor: tensor.grad.zero_())
    ((a + b * 2) * 3).backward()
    assert (a.grad.item(), b.grad.item()) == (0, 6)


def test_a_write_to_a_functions_output_never_reaches_its_input():
    class Identity(flow.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: grad)

    hidden = leaf(1) * 1
    Identity.apply(hidden).mul_(3)
    assert hidden.item() == 1


def test_a_gradient_has_its_leafs_strides():
    x = flow.ones(2, 3).t().requires_grad_()
    (x.contiguous() * 2).sum().backward()
    assert x.grad.stride() == x.stride() == (1, 3)


def test_grad_computes_only_the_gradients_that_are_asked_for(monkeypatch):
    x, weight = flow.ones(2, 3, requires_grad=True), flow.ones(3, 4, requires_grad=True)
    y, seed, shapes, wrap = x @ weight, flow.ones(2, 4), [], dispatcher.wrap
    monkeypatch.setattr(
        dispatcher, "wrap", lambda *args: shapes.append(args[0].shape) or wrap(*args)
    )
    flow.autograd.grad(y, x, seed)
    assert shapes == [(2, 3)]
