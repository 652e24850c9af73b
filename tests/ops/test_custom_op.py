"""A custom op gives what its function gives on whole tensors, on every layout and in every mode."""

import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest

import distrt as flow
from tests.graph.graphs import graph_of, instructions
from tests.graph.staged import Staged, assert_same_state, eager_losses, momentum, through
from tests.jobs import run_job, run_plan
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements, sbps, transfers

mpi = pytest.mark.mpi


def values(*shape):
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32) / 4


def close(found, expected, tolerance=1e-5):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.numpy(), expected.numpy(), tolerance, tolerance)


class Scaled(flow.autograd.Function):
    """`tanh(x) * weight`, on arrays."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.tanh = np.tanh(np.from_dlpack(x.detach()))
        ctx.save_for_backward(weight)
        return flow.from_numpy(ctx.tanh * weight.numpy())

    @staticmethod
    def backward(ctx, grad):
        (weight,), grad = ctx.saved_tensors, grad.numpy()
        gradients = grad * weight.numpy() * (1 - ctx.tanh**2), (grad * ctx.tanh).sum(0)
        return tuple(map(flow.from_numpy, gradients))


@flow.custom_op("bn,n->bn", linear=1)
def scaled(x, weight):
    return Scaled.apply(x, weight)


@flow.custom_op("bn,n->b", linear=(0, 1))
def weighted(x, weight):
    return (x * weight).sum(1)


@flow.custom_op("...,...->...", linear=[(0, 1)])
def add(a, b):
    return a + b


@flow.custom_op("...n->...n", whole="n")
def softmax(x):
    return x.softmax(-1)


@flow.custom_op("bn->b,b,bn", whole="n", dtype=(flow.int64, None, None))
def several(x):
    return x.argmax(1), x.square().sum(1), x.sin()


@flow.custom_op("n,->")
def total(x, scale):
    return (x * scale).square().sum()


@flow.custom_op("b_,b->b")
def pick(x, index):
    return x.gather(1, index[:, None])[:, 0]


@flow.custom_op("mn->nm", linear=0)
def transposed(x):
    return x.t()


CASES = {
    "kernel": (scaled, values(5, 2), values(2)),
    "summed factor": (weighted, values(2, 5), values(5)),
    "summed and broadcast": (weighted, values(3, 4), values(1)),
    "broadcast": (add, values(3, 1), values(2)),
    "whole": (softmax, values(2, 3, 4)),
    "several outputs": (several, values(3, 4)),
    "0-d": (total, values(3), np.array(1.5, np.float32)),
    "integer operand": (pick, values(3, 4), np.array([3, 0, 2])),
    "view": (transposed, values(1, 3)),
    "no elements": (weighted, values(0, 3), values(3)),
}


def results(function, operands):
    """The outputs, and then the gradients of the floating point operands."""
    leaves = [x.requires_grad_() for x in operands if x.dtype.is_floating_point]
    outputs = function(*operands)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert [y.requires_grad for y in outputs] == [y.dtype.is_floating_point for y in outputs]
    sum(y.sin().sum() for y in outputs if y.requires_grad).backward()
    return [*outputs, *(x.grad for x in leaves)]


@mpi
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_on_every_layout(name):
    op, *arrays = CASES[name]
    expected = results(op.__wrapped__, list(map(flow.tensor, arrays)))
    trials = [list(map(flow.tensor, arrays))]
    for placement in placements():
        layouts = list(itertools.product(*(sbps(array.ndim, placement) for array in arrays)))
        for layout in layouts[:: 7 if len(layouts) > 20 else 1]:
            trials.append([make(*pair, placement) for pair in zip(arrays, layout, strict=True)])
    for operands in trials:
        for pair in zip(results(op, operands), expected, strict=True):
            close(*pair)


@mpi
@pytest.mark.parametrize(
    ("op", "given", "result"),
    [
        (weighted, (S(0), B), S(0)),
        (weighted, (S(1), B), P),
        (weighted, (P, B), P),
        (weighted, (B, P), P),
        (add, (P, P), P),
        (scaled, (S(1), S(0)), S(1)),
    ],
)
def test_operands_that_fit_the_rule_do_not_move(op, given, result):
    with transfers() as moved:
        y = op(make(values(3, 4), given[0]), make(values(4), given[1]))
    assert (y.sbp, moved) == ((result,), [])


@mpi
@pytest.mark.parametrize(
    ("addends", "given", "dtype"),
    [([1001, -1000], flow.float32, flow.bfloat16), ([1, 1], flow.bool, flow.float32)],
)
def test_a_partial_sum_is_added_up_before_a_cast_that_would_change_it(addends, given, dtype):
    x = flow.tensor([[*addends, 0, 0][RANK]], dtype=given).to_global(everywhere(), P)
    double = flow.custom_op("n->n", linear=0, dtype=dtype)(lambda x: x * 2.0)
    close(double(x).float(), (x.to_global(sbp=B) * 2.0).to(dtype).float())


@mpi
def test_linear_and_whole_may_be_any_collection():
    op = flow.custom_op("bn,n->b", linear={1}, whole=("b", "n"))(weighted.__wrapped__)
    assert op(make(values(3, 4), B), make(values(4), P)).sbp == (P,)
    assert op(make(values(3, 4), S(0)), make(values(4), B)).sbp == (B,)


@mpi
def test_the_function_gets_each_shard_once_and_only_inside_the_placement():
    seen = []

    @flow.custom_op("mn->mn")
    def spy(x):
        seen.append((x.is_local, x.numpy().flags.c_contiguous, x.tolist()))
        return x * x

    for placement in placements():
        seen.clear()
        x = make(values(3, 2), (S(1),) * placement.ranks.ndim, placement, requires_grad=True).t()
        with flow.utils.global_view.global_mode(True, placement, B):
            spy(x).sum().backward()
        assert seen == [(True, True, x.to_local().tolist())] * (RANK in placement.ranks)


@mpi
def test_other_arguments_are_passed_on_and_may_change():
    @flow.custom_op("n,n->n")
    def polynomial(scale, x, coefficients, *, shift, options=None):
        return scale * sum(c * x**k for k, c in enumerate(coefficients)) + shift * len(options)

    x, shift = make([1.0, 2.0, 3.0], S(0), requires_grad=True), make([1.0] * 3, B)
    for scale in (1, 2.0):
        coefficients, x.grad = [0, 0, 1], None
        y = polynomial(shift=shift, options={"a": []}, coefficients=coefficients, x=x, scale=scale)
        coefficients[2] = 7
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        assert y.tolist() == [scale * v**2 + 1 for v in (1, 2, 3)]
        assert x.grad.tolist() == [scale * 4 * v for v in (1, 2, 3)]


@mpi
def test_an_unused_output_or_operand_has_a_zero_gradient():
    op = flow.custom_op("n,n->n,n")(lambda a, b: (a * 2, b * 3))
    a, b = (make(values(3), S(0), requires_grad=True) for _ in range(2))
    op(a, b)[1].sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([0] * 3, [3] * 3)
    with flow.no_grad():
        assert not any(y.requires_grad for y in op(a, b))


@mpi
def test_higher_derivatives_work_or_raise():
    def derivatives(function, x, weight):
        found, y = [], function(x.requires_grad_(), weight.requires_grad_())
        for _ in range(3):
            found += flow.autograd.grad(y.sin().sum(), (x, weight), create_graph=True)
            y = found[-1] * found[-2]
        return found

    arrays = values(3, 2) / 4, values(2) / 4
    expected = derivatives(weighted.__wrapped__, *map(flow.tensor, arrays))
    for sbp in (S(0), S(1), P):
        found = derivatives(weighted, make(arrays[0], sbp), make(arrays[1], B))
        for pair in zip(found, expected, strict=True):
            close(*pair, 1e-4)
    with pytest.raises(RuntimeError, match="second derivative cannot pass through scaled_back"):
        derivatives(scaled, make(arrays[0], B), make(arrays[1], B))


class Doubled(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return flow.from_numpy(x.numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return Doubled.apply(grad)


@mpi
def test_a_kernel_in_a_function_may_leave_an_operand_without_a_gradient():
    op = flow.custom_op("n,n->n")(lambda x, gate: Doubled.apply(x) * (gate > 0))
    x, gate = (make([1.0, -1.0, 2.0, 3.0], S(0), requires_grad=True) for _ in range(2))
    first, of_gate = flow.autograd.grad(op(x, gate).square().sum(), (x, gate), create_graph=True)
    (second,) = flow.autograd.grad(first.sum(), x)
    assert first.tolist() == [8, 0, 16, 24]
    assert (of_gate.tolist(), second.tolist()) == ([0] * 4, [8, 0, 8, 8])


@mpi
def test_a_backward_that_is_not_linear_gets_the_whole_gradient():
    @flow.custom_op("n->n")
    def clips_gradient(x):
        y = x.clone()
        y.register_hook(lambda grad: grad.clamp(max=1))
        return y

    x = make([1.0, 1.0], B, requires_grad=True)
    (make(np.ones((8, 2), np.float32), S(0)) * clips_gradient(x)).sum().backward()
    assert x.grad.tolist() == [1, 1]


@mpi
def test_autocast_is_off_inside_and_the_result_has_the_declared_dtype():
    def product(a, b):
        return a @ b

    x, weight = make(values(3, 4) / 3, S(0)), make(values(4, 2), B, requires_grad=True)
    plain, narrow = (flow.custom_op("mk,kn->mn", dtype=d)(product) for d in (None, flow.float16))
    with flow.autocast("cpu"):
        found = plain(x, weight), plain(x.bfloat16(), weight), narrow(x, weight)
        assert plain(x.bfloat16(), weight.bfloat16()).dtype is flow.bfloat16
    close(found[0], x @ weight)
    close(found[1], x.bfloat16().float() @ weight)
    close(found[2], (x @ weight).half(), 1e-3)
    found[1].sum().backward()
    close(weight.grad, x.bfloat16().float().sum(0)[:, None].expand(4, 2))


@mpi
def test_a_result_shares_no_memory():
    buffer = np.zeros(2, np.float32)

    @flow.custom_op("n->n,n", whole="n")
    def aliases(x):
        buffer[:] = x.numpy()
        return x, flow.from_numpy(buffer)

    x = make([1.0, 2.0], B)
    same, buffered = aliases(x)
    same.add_(1)
    aliases(same)
    assert (x.tolist(), same.tolist(), buffered.tolist()) == ([1, 2], [2, 3], [1, 2])


@mpi
def test_writes_after_the_call_do_not_reach_backward():
    exp = flow.custom_op("n->n")(flow.exp)
    x = make(values(3), S(0), requires_grad=True)
    exp(x).mul_(2).sum().backward()
    close(x.grad, 2 * x.exp())
    y = exp(operand := x * 1)
    operand.add_(1)
    with pytest.raises(RuntimeError, match=r"exp needs a tensor .* modified by an inplace"):
        y.sum().backward()


def test_backward_leaves_no_shard_to_the_garbage_collector():
    arrays = []

    @flow.custom_op("n->n")
    def square(x):
        y = x.exp()
        x.register_hook(lambda grad: arrays.append(weakref.ref(grad._data)))
        arrays.append(weakref.ref(y._data))
        return y * y

    gc.disable()
    try:
        loss = square(flow.ones(3, requires_grad=True)).sum()
        loss.backward()
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()


def test_the_tape_keeps_no_second_copy_of_a_result():
    arrays = []

    @flow.custom_op("n->n")
    def sine(x):
        y = x.sin()
        arrays.append(weakref.ref(y._data))
        return y

    y = sine(flow.ones(3, requires_grad=True))
    assert y.requires_grad and arrays[0]() is None


def test_an_op_can_be_nested_pickled_and_a_method():
    class Layer(flow.nn.Module):
        power = 2

        @flow.custom_op("bn,n->b")
        def forward(self, x, weight):
            return weighted(x**self.power, weight)

    x = flow.full((1, 2), 3.0, requires_grad=True)
    Layer()(x, flow.ones(2)).sum().backward()
    assert x.grad.tolist() == [[6, 6]]
    assert pickle.loads(pickle.dumps(weighted)) is weighted


# Training


class Layer(flow.nn.Module):
    def __init__(self, op=scaled, recomputes=False):
        super().__init__()
        self.linear, self.weight = flow.nn.Linear(4, 4), flow.nn.Parameter(flow.randn(4))
        self.op, self.recomputes = op, recomputes

    def block(self, x):
        return self.op(self.linear(x) * 2 + 1, self.weight) * 3 + x

    def forward(self, x):
        if self.recomputes:
            return flow.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)
        return self.block(x)


def layers(count, **options):
    flow.manual_seed(0)
    return flow.nn.Sequential(*(Layer(**options) for _ in range(count)))


def plain(x, weight):
    return x.tanh() * weight


BATCHES = [(values(5, 4) + step,) for step in range(3)]


@mpi
@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("mode", ["data", "recomputed", "zero", "zero and autocast"])
def test_training_is_that_of_the_plain_function(mode, is_graph):
    def loss_of(model, x):
        with flow.autocast("cpu", enabled="autocast" in mode):
            return model(x).square().mean() / 20

    reference = layers(2, op=plain)
    expected = eager_losses(reference, lambda x: loss_of(reference, x), BATCHES, 1)
    model = flow.distribute(layers(2, recomputes=mode == "recomputed"), everywhere())
    optimizer = momentum(model)
    if "zero" in mode:
        flow.nn.parallel.enable_zero(model, optimizer, stage=3)

    def step(x):
        loss = loss_of(model, x)
        loss.backward()
        if not is_graph:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    run = graph_of(step, model, optimizer=optimizer) if is_graph else step
    losses = [run(make(x, S(0))).item() for (x,) in BATCHES]
    tolerance = 5e-2 if "autocast" in mode else 1e-5
    np.testing.assert_allclose(losses, expected[:, 0], tolerance)
    assert_same_state(model, reference, tolerance)


@mpi
def test_a_pipeline_keeps_its_micro_batches_apart():
    homes = [flow.placement("cpu", [rank]) for rank in (0, WORLD - 1)]
    reference, stages = layers(2, op=plain), layers(2)
    eager_losses(reference, lambda x: reference(x).square().mean() / 20, BATCHES, 3)
    for stage, home in zip(stages, homes, strict=True):
        flow.distribute(stage, home)
    graph = Staged(stages, homes, lambda x: through(stages, x).square().mean() / 20, 3)
    for (x,) in BATCHES:
        graph(make(x, B, homes[0]))
    assert_same_state(stages, reference)


@mpi
def test_each_replay_calls_the_function_once():
    calls = []

    @flow.custom_op("...->...")
    def counted(x):
        calls.append(x.tolist())
        return x * x

    weight = flow.nn.Parameter(make([1.0, 2.0], S(0)))

    def build(x):
        counted(flow.ones(1))
        loss = counted(x * weight).sum()
        loss.backward()
        return loss

    optimizer = flow.optim.SGD([weight], lr=0)
    graph = graph_of(build, flow.nn.ParameterList([weight]), optimizer=optimizer)
    graph(make([1.0, 1.0], S(0)))
    for scale in (2.0, 3.0):
        calls.clear()
        x = make([scale, scale], S(0))
        assert graph(x).item() == 5 * scale**2
        assert calls == [[1], (x * weight).to_local().tolist()]
    assert graph.builds == 1
    assert {"counted", "counted_backward"} <= set(instructions(graph))


def test_a_graph_refuses_a_function_that_closes_over_its_values():
    offset = flow.ones(2)

    def build(x, closes):
        other = x * 2 if closes else offset
        return flow.custom_op("n->n", whole="n")(lambda y: y + flow.from_dlpack(other))(x)

    graph = graph_of(build)
    assert graph(flow.ones(2), False).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=r"each call of the graph makes anew. Pass it as an arg"):
        graph(flow.ones(2), True)


def test_a_plan_runs_no_kernel_and_counts_the_transfers():
    source = """
        import distrt as flow

        @flow.custom_op("bn,n->bn,b", whole="n")
        def kernel(x, weight):
            raise SystemExit("the function was called")

        world = flow.placement.all("cpu")
        weight = flow.nn.Parameter(flow.ones(1024, placement=world, sbp=flow.sbp.broadcast))
        optimizer = flow.optim.SGD([weight], lr=0.1)
        x = flow.ones(4096, 1024, placement=world, sbp=flow.sbp.split(0))
        flow.testing.check_op(kernel, x, weight)
        pairs = flow.custom_op("n->n", whole="n")(lambda x: (x[:, None] * x).sum(1))
        assert pairs(flow.ones(2)).tolist() == [2, 2]
        pairs(flow.ones(1000, requires_grad=True)).sum().backward()
        for _ in range(3):
            sum(y.sum() for y in kernel(x, weight)).backward()
            optimizer.step()
    """
    (group,) = run_plan(source, 8)["groups"]
    moved = [(each["kind"], each["bytes"]) for each in group["transfers"] if each["backward"]]
    assert moved == [("all_reduce", 4 * 1024)]
    # One shard of the input, and one of the first output.
    assert group["peak_bytes"] >= 2 * 512 * 1024 * 4


def test_a_failure_on_one_rank_ends_the_job():
    source = """
        import distrt as flow

        first = flow.custom_op("n->n")(lambda x: x * 0 + x[0])
        print(first(flow.ones(1, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))))
    """
    job = run_job(source, 2)
    assert job.returncode != 0 and "IndexError" in job.stderr


# Errors


@pytest.mark.parametrize(
    ("rule", "options", "message", "carets"),
    [
        ("bn,n", {}, 'needs "->"', "    ^"),
        ("b->b->b", {}, 'second "->"', "    ^"),
        ("b1->b", {}, "cannot have '1'", " ^"),
        ("..n->n", {}, "cannot have '.'", "^"),
        ("n - n", {}, "cannot have '-'", "  ^"),
        ("nbn->b", {}, "'n' is repeated", "^ ^"),
        ("n->nn", {}, "'n' is repeated", "   ^^"),
        ("bn, n -> bk", {}, "output's 'k' is unknown", "          ^"),
        ("n->...n", {}, "output's '...' is unknown", "   ^"),
        ("_->_", {}, "output's '_' is unknown", "   ^"),
        ("...n...->n", {}, 'only one "..."', "    ^"),
        ("bn->b", {"whole": "nk"}, "names 'k'", "^^"),
        ("bn,n->b", {"linear": (2,)}, "from 0 to 1", "^  ^"),
        ("bn,n->b", {"linear": [(0, 0)]}, "distinct", "^  ^"),
        ("bn,n->b", {"linear": True}, "positions of operands", "^  ^"),
        ("bn,n->b", {"linear": "n"}, "positions of operands", "^  ^"),
        ("n->n", {"dtype": (flow.int64, None)}, "one dtype for each", "   ^"),
    ],
)
def test_a_bad_rule_is_pointed_into(rule, options, message, carets):
    with pytest.raises(ValueError) as caught:
        flow.custom_op(rule, **options)
    first, *others = str(caught.value).splitlines()
    assert first.startswith("custom_op: ") and message in first
    assert others == [f"    {rule}", f"    {carets}"]


@mpi
@pytest.mark.parametrize(
    ("shapes", "message", "carets"),
    [
        ([(2, 3)], "has 2 operands, but the call has 1 tensor", "   ^"),
        ([(2, 3), (3,), (3,)], "has 2 operands, but the call has 3 tensors", "   ^"),
        ([(3,), (3,)], "operand 0 has the shape (3,), but the rule gives it 2 dimensions", "^^"),
        ([(2, 3), (4,)], "'n' has the size 3 in operand 0, of shape (2, 3), but 4", " ^ ^"),
    ],
)
def test_operands_that_do_not_fit_are_pointed_at_on_every_rank(shapes, message, carets):
    op = flow.custom_op("bn,n->b")(lambda *operands: None)
    with pytest.raises((TypeError, RuntimeError)) as caught:
        op(*(make(values(*shape), B, flow.placement("cpu", [0])) for shape in shapes))
    assert message in str(caught.value) and str(caught.value).endswith(f"bn,n->b\n    {carets}")


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="the rule must be a string"):
        flow.custom_op(plain)
    with pytest.raises(TypeError, match="whole must be a string"):
        flow.custom_op("n->n", whole=0)
    with pytest.raises(TypeError, match=r"custom_op.*dtype"):
        flow.custom_op("n->n", dtype="float32")
    with pytest.raises(TypeError, match="weighted: missing a required argument: 'weight'"):
        weighted(flow.ones(2, 2))
    with pytest.raises(TypeError, match="inside a list"):
        weighted(flow.ones(2, 2), [flow.ones(2)])
    with pytest.raises(RuntimeError, match="weighted: local and global tensors cannot be mixed"):
        weighted(flow.ones(2, 2), make([1.0, 2.0], B))
    with pytest.raises(RuntimeError, match=r"returned distrt.float32, .* operands' distrt.int64"):
        flow.custom_op("n->n")(lambda x: x / 2)(flow.arange(3))


class Detaches(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.detach() * 2


@mpi
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, **_: x[None], r"output 0 has the shape \(1, 2\) .* the rule gives \(2,\)"),
        (lambda x, **_: x.numpy(), "must return tensors, not ndarray"),
        (lambda x, **_: None, "must return tensors, not NoneType"),
        (lambda x, **_: (x, x), "one tensor for each output"),
        (lambda x, **_: x.detach()[:1].mul_(2), "writes to an operand"),
        (lambda x, **_: x.numpy().fill(0), "read-only"),
        (lambda x, **_: flow.nn.functional.dropout(x), "draws random numbers"),
        (lambda x, shared, **_: x * shared(), "uses a global tensor"),
        (lambda x, shared, **_: shared(), "uses a global tensor"),
        (lambda x, shared, **_: x * shared().to_local(), "uses a global tensor"),
        (lambda x, parameter, **_: x * parameter(), "requires grad, but would get no gradient"),
        (lambda x, parameter, **_: x * parameter().tolist()[0], "would get no gradient"),
        (lambda x, parameter, **_: Detaches.apply(parameter()), "would get no gradient"),
        (lambda x, **_: flow.from_numpy(x.numpy() * 2), "no gradient for operand 0"),
    ],
)
def test_a_function_that_would_go_wrong_raises_and_changes_nothing(function, message):
    shared, parameter = make([1.0, 2.0], B), flow.ones(2, requires_grad=True)
    x, random_state = make([1.0, 2.0] * WORLD, S(0), requires_grad=True), flow.get_rng_state()
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        op = flow.custom_op("n->n")(function)
        op(x, shared=lambda: shared, parameter=lambda: parameter).sum().backward()
    assert x.tolist() == [1, 2] * WORLD and flow.get_rng_state().equal(random_state)
