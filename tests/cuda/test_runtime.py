"""`flow.cuda`: choosing a GPU, events, memory, and uploads."""

import gc

import numpy as np
import pytest

import distrt as flow
from distrt._backends import backend_for
from tests.cupy_standin import MODULES, devices
from tests.layouts import WORLD, B, S, everywhere

MIB = 2**20


@pytest.fixture
def other_gpu(cuda):
    """The index of a GPU that is not this rank's."""
    if flow.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    return (flow.cuda.current_device() + 1) % flow.cuda.device_count()


@pytest.fixture
def standin(cuda):
    if cuda is not MODULES["cupy"]:
        pytest.skip("only the stand-in counts the host's waits")


def test_set_device_moves_cuda_and_new_shards(cuda, other_gpu):
    def gpus():
        x = flow.ones(4, placement=everywhere("cuda"), sbp=S(0)) * 2
        assert x.tolist() == [2] * 4
        local = flow.ones(2, device="cuda")
        return {x._data.device.id, x.device.index, local.device.index, local._data.device.id}

    own, earlier = flow.cuda.current_device(), flow.ones(2, device="cuda")
    assert gpus() == {own}
    flow.cuda.set_device(other_gpu)
    try:
        assert gpus() == {other_gpu} == {flow.cuda.current_device(), cuda.cuda.runtime.getDevice()}
        assert (earlier + 1).device.index == own
    finally:
        flow.cuda.set_device(f"cuda:{own}")
    assert gpus() == {own}


def test_set_device_refuses_to_strand_shards(other_gpu):
    own, x = flow.cuda.current_device(), flow.ones(3, placement=everywhere("cuda"), sbp=B)
    with pytest.raises(RuntimeError, match=f"cannot leave cuda:{own} .* holds a shard"):
        flow.cuda.set_device(other_gpu)
    with pytest.raises(RuntimeError, match="there is no cuda:99"):
        flow.cuda.set_device(99)
    with pytest.raises(ValueError, match="not a GPU"):
        flow.cuda.set_device("cpu")
    for harmless in (own, -1):
        flow.cuda.set_device(harmless)
    assert flow.cuda.current_device() == own and (x + 1).tolist() == [2] * 3


@pytest.mark.mpi
def test_the_device_context_is_for_local_tensors(cuda, other_gpu):
    own = flow.cuda.current_device()
    with pytest.raises(KeyError), flow.cuda.device(other_gpu):
        made = [flow.ones(2, device="cuda"), flow.ones(2).cuda(), flow.ones(2).to("cuda")]
        assert {x._data.device.id for x in made} == {other_gpu} == {flow.cuda.current_device()}
        x = flow.ones(WORLD, placement=everywhere("cuda"), sbp=S(0))
        assert x._data.device.id == own and x.sum().item() == WORLD
        raise KeyError
    assert flow.cuda.current_device() == cuda.cuda.runtime.getDevice() == own


def test_loading_heeds_the_device_context(other_gpu, tmp_path):
    flow.save(flow.ones(2), tmp_path / "x")
    with flow.cuda.device(other_gpu):
        assert flow.load(tmp_path / "x", map_location="cuda").device.index == other_gpu


def test_asking_an_event_reports_a_kernel_that_has_failed(cuda, monkeypatch):
    event = flow.cuda.Event()
    event.record()
    monkeypatch.setattr(cuda.cuda.runtime, "eventQuery", lambda event: 700)
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        event.query()


def test_events(cuda):
    start, end, untimed = (flow.cuda.Event(enable_timing=timed) for timed in (True, True, False))
    assert start.query()
    with pytest.raises(ValueError, match="record both"):
        start.elapsed_time(end)
    start.record()
    flow.ones(1000, device="cuda").sum()
    for event in (end, untimed):
        event.record()
        event.wait()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)
    with pytest.raises(TypeError, match="one stream"):
        start.record(cuda.cuda.Stream.null)


def test_the_peak_counts_what_no_query_saw(cuda):
    backend = backend_for(flow.device("cuda"))
    gc.collect()
    flow.cuda.empty_cache()
    flow.cuda.reset_peak_memory_stats()
    allocated, reserved = flow.cuda.memory_allocated(), flow.cuda.memory_reserved()
    kept = backend.empty((MIB,), flow.uint8)
    cuda.empty(3 * MIB - 1, np.uint8)
    assert flow.cuda.memory_allocated() == allocated + kept.nbytes
    assert flow.cuda.max_memory_allocated() == allocated + 4 * MIB
    most = flow.cuda.memory_reserved()
    del kept
    flow.cuda.empty_cache()
    assert flow.cuda.memory_reserved() == reserved and flow.cuda.max_memory_reserved() == most
    flow.cuda.reset_peak_memory_stats()
    assert flow.cuda.max_memory_allocated() == allocated
    assert flow.cuda.max_memory_reserved() == reserved


def test_each_gpu_has_its_own_counters(other_gpu):
    gc.collect()
    here, there = flow.cuda.memory_allocated(), flow.cuda.memory_allocated(other_gpu)
    x = flow.ones(MIB, dtype=flow.uint8, device=f"cuda:{other_gpu}")
    assert (flow.cuda.memory_allocated(), flow.cuda.memory_allocated(x.device)) == (
        here,
        there + MIB,
    )


def test_out_of_memory_gives_the_sizes_and_loses_nothing(cuda):
    x, pool = flow.ones(MIB, device="cuda"), cuda.get_default_memory_pool()
    sizes = r"no room for {}\. .* MiB in use and .* reserved, and .* is free"
    with pytest.raises(flow.cuda.OutOfMemoryError, match=sizes.format("4.0 TiB")):
        backend_for(x.device).empty((MIB, MIB), x.dtype)
    flow.cuda.empty_cache()
    pool.set_limit(pool.total_bytes())
    try:
        for grow in (lambda: flow.cat([x] * 8), lambda: flow.ones(8 * MIB).cuda()):
            with pytest.raises(flow.cuda.OutOfMemoryError, match=r"32.0 MiB.* is limited to"):
                grow()
    finally:
        pool.set_limit(0)
    assert x[:8].sum().item() == 8


def test_properties(cuda):
    properties, (free, total) = flow.cuda.get_device_properties(0), flow.cuda.mem_get_info(0)
    assert flow.cuda.get_device_name("cuda:0") == properties.name != ""
    major, minor = flow.cuda.get_device_capability(0)
    assert f"{major}{minor}" == cuda.cuda.Device(0).compute_capability
    assert 0 < free <= total <= properties.total_memory
    assert flow.cuda.is_bf16_supported(including_emulation=False) == (major >= 8)


@pytest.mark.parametrize("off", ["", "pinned"])
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_a_source_may_be_overwritten_at_once(cuda, monkeypatch, dtype, off):
    backend = backend_for(flow.device("cuda"))
    monkeypatch.setattr(backend, "_may_stage", not off)
    values = np.array([[-0.0, 1, 2], [3, 4, 5]], dtype._numpy)
    for source in (np.empty_like(values), backend.pinned_empty((2, 3), dtype._numpy)):
        for take in (lambda a: a, np.transpose, lambda a: a[0, 0, ...], lambda a: a[:0]):
            source[...] = values
            uploaded = backend.from_host(take(source))
            source[...] = 9
            assert uploaded.flags.c_contiguous and uploaded.shape == take(values).shape
            assert backend.to_host(uploaded).tobytes() == take(values).tobytes()


def test_pinned_tensors(cuda):
    x = flow.arange(6.0).reshape(2, 3).requires_grad_()
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and pinned.pin_memory() is pinned
    assert not (x.is_pinned() or pinned.clone().is_pinned() or pinned.cuda().is_pinned())
    assert x.T.pin_memory().stride() == (1, 3) and x.T.pin_memory().tolist() == x.T.tolist()
    pinned.to("cuda", non_blocking=True).sum().backward()
    assert x.grad.tolist() == [[1] * 3] * 2
    assert flow.zeros(2, 3).cuda().copy_(pinned, non_blocking=True).tolist() == x.tolist()
    with pytest.raises(RuntimeError, match="only CPU tensors"):
        x.cuda().pin_memory()


def test_uploads_do_not_wait_and_only_non_blocking_ones_read_late(standin):
    pinned, waits = flow.ones(5).pin_memory(), devices.host_waits
    uploads = [flow.ones(5).cuda(), flow.tensor([1.0] * 5, device="cuda"), pinned.cuda()]
    pinned.zero_()
    assert devices.host_waits == waits
    assert [each.tolist() for each in uploads] == [[1] * 5] * 3
    pinned.cuda(non_blocking=True)
    pinned.fill_(2)
    with pytest.raises(AssertionError, match="changed during its upload"):
        flow.cuda.synchronize()
