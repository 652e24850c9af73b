"""Gradient buckets and DistributedDataParallel with parameters on GPUs."""

import pytest

import distrt as flow
from distrt._core.distributed import buckets
from tests.cuda.routes import route  # noqa: F401
from tests.layouts import RANK, WORLD, B, S, everywhere, make
from tests.nn.parallel.replicas import (
    DDP,
    SMALL,
    assert_alike,
    batch,
    pair,
    reference_backward,
    rotating,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("route")]


def test_gradients_are_averaged():
    device = flow.device("cuda", flow.cuda.device_count() - 1)
    model, reference = pair(device, bucket_cap_mb=SMALL)
    for step in range(2):
        model(batch(flow, step).to(device), rotating(RANK)).backward()
        reference_backward(reference, step, rotating)
        assert_alike(model, reference)


def test_a_module_on_two_devices():
    net = flow.nn.Module()
    for device in ("cpu", "cuda"):
        net.register_buffer(f"count_{device}", flow.tensor(RANK, device=device))
        value = flow.full((3,), RANK + 1.0, dtype=flow.float16, device=device)
        net.register_parameter(f"on_{device}", flow.nn.Parameter(value))
    model = DDP(net)
    ((model.on_cpu * model.on_cuda.cpu()).sum() * WORLD * (RANK == 0)).backward()
    assert [buffer.item() for buffer in model.buffers()] == [0, 0]
    assert [p.grad.tolist() for p in model.parameters()] == [[1, 1, 1]] * 2


def test_buckets_of_global_gradients(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 8)
    weights = [make([1.0, 1.0], B, everywhere("cuda"), requires_grad=True) for _ in range(3)]
    x = make([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], S(0), everywhere("cuda"))
    (x * weights[0] * weights[1] * weights[2]).sum().backward()
    assert [weight.grad.tolist() for weight in weights] == [[9, 12]] * 3
