"""The `route` fixture: each way of moving GPU arrays in turn."""

import os

import pytest

import distrt as flow
from distrt._backends.cuda import switches
from distrt._transport.collectives import routing
from distrt._transport.connection import link
from tests.cuda.modes import HAS_GPU
from tests.cupy_standin import arrays, devices
from tests.layouts import WORLD
from tests.nvidia_standins import nccl

#: In the order of preference.
ROUTES = ("nccl", "cuda_aware_mpi", "pinned", "plain")


def switch(monkeypatch, on):
    """Of the routes' switches, leave only those in `on` on."""
    off = switches.parse(os.environ.get("DISTRT_CUDA_OFF", "")) | set(ROUTES[:-1])
    monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join(off - set(on)))
    routing.capabilities_of.cache_clear()


def equip(monkeypatch, *, gpus=WORLD, reads_gpu=False):
    """Give the stand-in NCCL, so many GPUs, and perhaps an MPI that reads their memory."""
    nccl.install(monkeypatch)
    monkeypatch.setattr(devices, "COUNT", gpus)
    monkeypatch.setattr(arrays.mpi, "reads_device_memory", reads_gpu)
    monkeypatch.setattr(link, "reads_gpu", reads_gpu)
    routing.capabilities_of.cache_clear()


def take(name, monkeypatch):
    if not HAS_GPU:
        equip(monkeypatch, gpus=max(WORLD, 2), reads_gpu=name == "cuda_aware_mpi")
    elif name == "cuda_aware_mpi" and not link.reads_gpu:
        pytest.skip("this MPI cannot read device memory")
    elif name == "nccl" and flow.cuda.device_count() < WORLD:
        pytest.skip("NCCL needs a GPU for each rank")
    switch(monkeypatch, ROUTES[ROUTES.index(name) :])


@pytest.fixture(
    params=[
        "pinned",
        "nccl",
        *(pytest.param(name, marks=pytest.mark.nvidia) for name in ("cuda_aware_mpi", "plain")),
    ]
)
def route(request, cuda, monkeypatch):
    take(request.param, monkeypatch)
    yield request.param
    routing.capabilities_of.cache_clear()
    if not HAS_GPU:
        devices.set_device(0)
