"""Steps, rescaling, norms and copies of many tensors, against the plain formulas."""

import collections
import math

import numpy as np
import pytest

import distrt as flow
from distrt._backends import backend_for
from distrt._backends.cuda.compiler import Launcher
from distrt._core.distributed.flat_buffers import FlatBufferLayout
from distrt._layout.device import Device
from tests.cuda.tuned import compare

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]

#: Each parameter's shape, and how it and its gradient lie in memory.
CASES = [
    ((), "dense", "dense"),
    ((0, 3), "dense", "dense"),
    ((8195,), "dense", "dense"),
    ((16,), "dense", "shifted"),
    ((5, 3, 2, 3), "dense", "channels last"),
    ((5, 3, 2, 3), "channels last", "channels last"),
    ((4, 6, 1, 1), "dense", "channels last"),
    ((7, 5), "dense", "reversed"),
    ((3, 4, 5), "reversed", "dense"),
    ((2, 3, 2, 3), "channels last", "reversed"),
    ((6, 3), "gaps", "gaps"),
]


def placed(shape, order, seed, dtype=flow.float32):
    values = flow.tensor(np.random.default_rng(seed).standard_normal(shape)).to("cuda", dtype)
    dims = list(range(len(shape)))
    if order in ("channels last", "reversed"):
        dims = dims[::-1] if order == "reversed" else [0, 2, 3, 1]
        values = values.permute(dims).contiguous().permute(np.argsort(dims).tolist())
    elif order == "shifted":
        values = flow.cat([values[:1], values])[1:]
    elif order == "gaps":
        values = flow.stack([values, values], -1)[..., 0]
    return values.detach()


def parameters_of(dtype=flow.float32):
    return [placed(s, order, i, dtype).requires_grad_() for i, (s, order, _) in enumerate(CASES)]


def give_gradients(parameters, seed):
    for index, (parameter, (shape, _, order)) in enumerate(zip(parameters, CASES, strict=True)):
        parameter.grad = placed(shape, order, 100 * seed + index, parameter.dtype)


@pytest.fixture
def launches(monkeypatch):
    """How often each of the family's kernels has been launched."""
    counts, launch = collections.Counter(), Launcher.__call__

    def counted(launcher, *arguments):
        if launcher.switch == "multi_tensor":
            counts[launcher.name.partition("<")[0]] += 1
        launch(launcher, *arguments)

    monkeypatch.setattr(Launcher, "__call__", counted)
    monkeypatch.setenv("DISTRT_CUDA_OFF", "pointwise,reductions")
    return counts


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("SGD", {"weight_decay": 0.1}, flow.float32),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}, flow.float32),
        ("SGD", {"momentum": 0.9, "nesterov": True}, flow.float32),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}, flow.float64),
        ("AdamW", {"weight_decay": 0.5, "eps": 0.1}, flow.float32),
        ("AdamW", {}, flow.bfloat16),
        ("RMSprop", {"momentum": 0.5}, flow.float32),
        ("RMSprop", {"centered": True, "alpha": 0.6}, flow.float32),
        ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.1}, flow.float32),
    ],
)
def test_steps(launches, name, options, dtype):
    def train():
        parameters = parameters_of(dtype)
        lr = flow.tensor(0.125, device="cuda") if name == "AdamW" else 0.125
        optimizer = getattr(flow.optim, name)(parameters, lr=lr, **options)
        for seed in (1, 2, 3):
            give_gradients(parameters, seed)
            optimizer.step()
        return parameters + [x for state in optimizer.state.values() for x in state.values()]

    compare("multi_tensor", train, ran=())
    assert launches["step"] == 3


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_skips_the_step(launches, bad):
    def train():
        parameters = parameters_of()
        optimizer = flow.optim.AdamW(parameters, lr=0.1)
        scaler = flow.amp.GradScaler(init_scale=4)
        scaler.scale(flow.ones((), device="cuda"))
        for seed in (1, 2, 3):
            give_gradients(parameters, seed)
            if seed == 2:
                parameters[2].grad[-1] = bad
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        assert {state["step"].item() for state in optimizer.state.values()} == {2}
        return parameters

    compare("multi_tensor", train)
    assert launches["scale_grad"] == launches["count_steps"] == 3


@pytest.mark.parametrize(
    ("order", "dtype"),
    [(2, flow.float32), (2, flow.bfloat16), (math.inf, flow.float32), (1.5, flow.float64)],
)
def test_clipping(launches, order, dtype):
    def clip():
        parameters = parameters_of(dtype)
        give_gradients(parameters, 1)
        norm = flow.nn.utils.clip_grad_norm_(parameters, 2.0, order)
        return [norm, *(parameter.grad for parameter in parameters)]

    compare("multi_tensor", clip)
    assert launches == {"chunk_norms": 1, "combine_norms": 1, "scale_grad": 1}


def test_clipping_values(launches):
    def clip():
        parameters = parameters_of()
        give_gradients(parameters, 1)
        parameters[2].grad[:2] = flow.tensor([math.nan, -math.inf], device="cuda")
        flow.nn.utils.clip_grad_value_(parameters, 0.3)
        return [parameter.grad for parameter in parameters]

    compare("multi_tensor", clip, ran=(), rtol=0, atol=0)
    assert launches == {"clip_grad_value": 1}


@pytest.mark.mpi
def test_one_launch_serves_every_sbp(launches):
    def train(device):
        everywhere, rng = flow.placement.all(device), np.random.default_rng(0)
        sbps = [flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(1)]

        def draw(sbp):
            return flow.tensor(rng.standard_normal((1, 7), "f"), placement=everywhere, sbp=sbp)

        parameters = [draw(sbp).requires_grad_() for sbp in sbps]
        for parameter in parameters:
            parameter.grad = draw(parameter.sbp)
        flow.nn.utils.clip_grad_norm_(parameters, 1.0)
        flow.optim.Adam(parameters, lr=0.1, eps=0.1).step()
        return [parameter.detach().cpu().numpy() for parameter in parameters]

    np.testing.assert_allclose(train("cuda"), train("cpu"), rtol=1e-5, atol=1e-6)
    assert launches["step"] == launches["scale_grad"] == launches["count_steps"] == 1


@pytest.mark.parametrize("make_scaler", [flow.amp.GradScaler, lambda: flow.amp.StaticGradScaler(4)])
def test_only_the_first_step_reads_a_value(launches, monkeypatch, make_scaler):
    parameters, scaler = parameters_of(), make_scaler()
    optimizer = flow.optim.AdamW(parameters, lr=flow.tensor(0.1))
    for seed in (1, 2):
        give_gradients(parameters, seed)
        scaler.scale(flow.ones((), device="cuda"))
        scaler.unscale_(optimizer)
        flow.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        monkeypatch.setattr(type(backend_for(Device("cuda"))), "to_host", None)
    assert launches["step"] == 2


def test_the_norm_has_the_same_bits_in_any_memory_order(launches):
    norms = set()
    for order in ("dense", "channels last", "reversed", "gaps"):
        parameter = flow.zeros(9, 31, 3, 11, device="cuda", requires_grad=True)
        parameter.grad = placed((9, 31, 3, 11), order, 0)
        norms.add(flow.nn.utils.clip_grad_norm_(parameter, 1e9).item())
    assert len(norms) == 1


def test_more_parameters_than_a_table_holds_in_two_dtypes(launches):
    def train():
        kinds = [flow.float32] * 100 + [flow.bfloat16]
        parameters = [placed((3,), "dense", i, kind) for i, kind in enumerate(kinds)]
        for index, parameter in enumerate(parameters):
            parameter.grad = placed((3,), "dense", 1000 + index, parameter.dtype)
        flow.optim.AdamW(parameters, lr=0.1).step()
        return parameters

    compare("multi_tensor", train, ran=())
    assert launches == {"step": 3, "count_steps": 1}


def test_a_gradient_that_two_parameters_share_is_scaled_for_each(launches):
    first, second = (flow.zeros(2, device="cuda", requires_grad=True) for _ in range(2))
    first.grad = second.grad = flow.tensor([2.0, -8.0], device="cuda")
    flow.nn.utils.clip_grad_norm_([first, second], 4.0, math.inf)
    assert first.grad.tolist() == pytest.approx([0.5, -2.0], rel=1e-5)
    assert not launches["scale_grad"]


def test_packing(launches):
    backend = backend_for(Device("cuda"))
    targets = parameters_of()
    give_gradients(targets, 1)
    grads = [target.grad for target in targets]
    grads[3] = grads[3].double()
    flat_layout = FlatBufferLayout([target._spec.dense() for target in targets])
    flat = backend.empty((flat_layout.length,), flow.float32)
    places = flat_layout.pack(backend, [grad._data for grad in grads], flat)
    for place, grad in zip(places, grads, strict=True):
        np.testing.assert_array_equal(backend.to_host(place), grad.cpu().numpy())
    assert launches == {"copy_rows": 1}
