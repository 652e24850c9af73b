"""What PyTorch code does inside a module that `from_torch` runs."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distrt as flow
from tests.layouts import RANK, WORLD, B, S, everywhere, placements
from tests.torch_bridge.pairs import (
    Net,
    assert_agrees,
    assert_close,
    batch,
    converted,
    split,
)

pytestmark = pytest.mark.mpi


class Cube(torch.autograd.Function):
    """Its gradient is not that of its forward, so a test can tell that `backward` has run."""

    @staticmethod
    def forward(ctx, x, factor=3.0):
        ctx.save_for_backward(x)
        ctx.shift = torch.ones(x.shape[-1]) * factor
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x + ctx.shift + torch.arange(x.shape[-1]), None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


cube = Cube.apply


def written(make):
    def body(self, x):
        table = make(len(x), 6)
        table[:, :4] = self.linear(x)
        table[:, 4:].fill_(2)
        return table

    return body


def without_grad(self, x):
    with torch.no_grad():
        scale = self.linear(x)
    assert not scale.requires_grad
    return self.linear(x) * scale


def hooked(self, x):
    y = self.linear(x)
    y.register_hook(lambda grad: torch.where(grad > 0, grad, torch.zeros(1)))
    return y


def into_out(self, x):
    out = torch.empty(x.shape)
    assert torch.add(x, 1, out=out) is out
    return self.linear(out)


def queries(self, x):
    assert isinstance(x, torch.Tensor) and isinstance(self.linear.weight, torch.nn.Parameter)
    assert x.size() == torch.Size([5, 4]) and x.size().numel() == 20 and len(x) == 5
    assert (x.dtype, x.device.type, x.is_cuda, x.is_meta) == (torch.float32, "cpu", False, False)
    assert x.type() == "torch.FloatTensor" and x.type(torch.LongTensor).dtype is torch.int64
    assert torch.result_type(x, 1.0) is torch.float32 and x.to(x.device) is x
    top = self.linear(x).max(dim=1, keepdim=True)
    return top.values * top.indices.to(x) + x.sum(axis=1, keepdims=True)


BODIES = {
    "a write to a new tensor": written(torch.zeros),
    "a write to a tensor that PyTorch made": written(lambda *n: torch.FloatTensor(*n).zero_()),
    "a Function": lambda self, x: Cube.apply(self.linear(x), 2.0),
    "a Function with keywords": lambda self, x: Cube.apply(self.linear(x), factor=5.0),
    "a Function with setup_context": lambda self, x: Reversed.apply(self.linear(x)),
    "no_grad": without_grad,
    "a tensor hook": hooked,
    "out": into_out,
    "queries": queries,
    "constants": lambda self, x: self.linear(x) * torch.tensor([1, 2, 3, 4], device=x.device),
    "a function written in Python": lambda self, x: F.multi_head_attention_forward(
        *[x[:, None]] * 3, 4, 2, self.linear.weight.repeat(3, 1), None, None, None, False, 0.0,
        self.linear.weight, self.linear.bias,
    )[0],
}  # fmt: skip


@pytest.mark.parametrize("name", BODIES)
def test_it_gives_pytorchs_output_and_gradients(name):
    for placement in placements():
        assert_agrees(Net(BODIES[name]), batch(), placement=placement)


def test_an_old_alias_of_apply_never_loses_the_gradient():
    net = Net(lambda self, x: cube(self.linear(x), 2.0))
    if inspect.isbuiltin(cube):  # From PyTorch 2.14 on.
        with pytest.raises(NotImplementedError, match="Cube would lose its gradient"):
            converted(net)(split(batch()))
    else:
        assert_agrees(net, batch())


def test_a_write_to_a_plain_attribute_lasts():
    def body(self, x):
        self.seen[:2].add_(x.sum())
        return self.linear(x)

    net = Net(body)
    net.seen = torch.zeros(3)
    model = converted(net)
    model(split(torch.ones(5, 4)))
    model(split(torch.ones(5, 4)))
    assert model.seen.tolist() == [40, 40, 0]


def test_autocast_scopes_act_on_each_other():
    def body(self, x):
        outer = self.linear(x)
        with torch.autocast(x.device.type, enabled=False):
            off = self.linear(x)
        with torch.autocast("cpu", torch.float16):
            half = self.linear(x)
        return (
            outer.dtype,
            off.dtype,
            half.dtype,
            self.linear(x).dtype,
            torch.is_autocast_enabled("cpu"),
        )

    model, x = converted(Net(body)), split(batch())
    low = (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16, True)
    assert model(x) == (torch.float32, torch.float32, torch.float16, torch.float32, False)
    for scope in (flow.autocast("cpu"), torch.autocast("cpu")):
        with scope:
            assert model(x) == low
    assert not flow.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cpu")


def test_either_librarys_no_grad_holds():
    model, x = converted(Net(lambda self, x: self.linear(x))), split(batch())
    for mode in (flow.no_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not model(x).requires_grad
    assert model(x).requires_grad and torch.is_grad_enabled()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_with_the_same_draws(use_reentrant):
    calls = []

    def block(net, x):
        calls.append(torch.is_grad_enabled())
        return F.dropout(net.linear(x).tanh() + torch.ones(4), 0.5).square()

    grads = []
    for body in (block, lambda net, x: checkpoint(block, net, x, use_reentrant=use_reentrant)):
        model = converted(Net(body))
        flow.manual_seed(0)
        loss = model(split(batch())).sum()
        with torch.no_grad():
            loss.backward()
        grads.append(model.linear.weight.grad.tolist())
    assert grads[0] == grads[1] and calls == [True] * 3


def test_pytorch_is_left_alone_outside():
    flow.from_torch(torch.nn.Identity())
    x = torch.ones(2, requires_grad=True)
    y = checkpoint(lambda each: cube(each, 1.0).exp(), x, use_reentrant=False)
    assert type(y) is torch.Tensor
    y.sum().backward()
    assert x.grad.tolist() == pytest.approx([torch.e + 1, torch.e + 2])


def test_a_pytorch_argument_is_broadcast():
    net = Net(lambda self, x: self.linear(x))
    found = converted(net)(batch())
    assert found.sbp == (B,)
    assert_close(found, net(batch()))
    if WORLD > 1:
        with pytest.raises(RuntimeError, match="must be the same on every rank"):
            converted(net)(batch() + RANK)


def test_containers_keep_their_types_and_an_empty_one_is_not_copied():
    def body(self, given):
        given["seen"].append(1)
        return {"y": [self.linear(given["x"])], "n": 3}

    model, seen = converted(Net(body)), []
    found = model({"x": split(batch()), "seen": seen})
    assert found["n"] == 3 and found["y"][0].sbp == (S(0),)
    assert flow.from_torch(Net(lambda self, given: given.append(1)))(seen) is None and seen[-1] == 1


def test_a_tensor_that_outlives_the_call_still_works():
    class Cache:
        pass

    def body(self, x):
        cache = Cache()
        cache.keys = self.linear(x)
        return cache

    net = Net(body)
    found = converted(net)(split(batch())).keys
    assert_close(flow.from_torch(found[1:] + torch.ones(4)), net(batch()).keys[1:] + 1)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda self, x: torch.fft.rfft(x), NotImplementedError, r"torch.fft.rfft, .*dispatch.py"),
        (lambda self, x: x.to(torch.complex64), NotImplementedError, "no complex numbers"),
        (lambda self, x: x @ x, RuntimeError, r"(?s)torch.Tensor.matmul, called at .*x @ x"),
    ],
)
def test_what_cannot_run_names_the_function_and_the_line(body, error, message):
    with pytest.raises(error, match=message):
        converted(Net(body))(split(batch()))
    assert type(torch.ones(1)) is torch.Tensor and flow.ones(1).is_local


def test_no_gradient_is_dropped():
    outside = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="backward cannot reach it"):
        converted(Net(lambda self, x: x * outside))(split(batch()))


def test_a_trace_names_the_models_line_and_module():
    inner = Net(lambda self, x: self.linear(x).softmax(0))
    model = converted(torch.nn.Sequential(torch.nn.ReLU(), inner))
    x = flow.distribute(flow.from_torch(batch()), everywhere(), S(0))
    with flow.debug.trace() as trace:
        model(x)
    found = {(each.filename, each.module) for each in trace.events}
    assert found == {(__file__, "Sequential.1")} or (WORLD == 1 and not found)
