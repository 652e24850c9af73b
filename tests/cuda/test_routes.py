"""Transfers of GPU arrays: the choice of a route, and each route's values, order and overlap."""

# A test that asks for an imported fixture shadows its name.
# ruff: noqa: F811

import sys
import time
import warnings

import ml_dtypes
import numpy as np
import pytest

import distrt as flow
from distrt import _transport as transport
from distrt._backends import backend_for, cpu_backend
from distrt._backends.cuda import switches
from distrt._transport import CollectiveDescriptor, Header
from distrt._transport.collectives import gpu_routes, point_to_point, routing
from tests.cuda.modes import HAS_GPU
from tests.cuda.routes import ROUTES, equip, route, switch, take  # noqa: F401
from tests.cupy_standin import devices
from tests.layouts import RANK, WORLD
from tests.nvidia_standins import nccl
from tests.transport.collectives.test_transfers import (
    DESCRIPTOR,
    DTYPES,
    cases,
    my_groups,
    same,
    use_small_sizes,
    use_two_nodes,
    values,
)

pytestmark = [pytest.mark.mpi, pytest.mark.skipif(WORLD < 2, reason="it needs two ranks")]
on_the_standin = pytest.mark.skipif(HAS_GPU, reason="it needs the stand-in's GPUs or its log")

EVERYONE = transport.world_group()
TRIANGLE = WORLD * (WORLD + 1) // 2


def gpu():
    return backend_for(flow.device("cuda"))


def chosen(backend=None, group=EVERYONE):
    return transport.current.route_name(group, backend or gpu())


def ranked(size=5):
    return gpu().from_host(np.full(size, RANK + 1, np.float32))


def start(array, channel="test", descriptor=DESCRIPTOR):
    return transport.current.start_all_reduce(EVERYONE, descriptor, 0, gpu(), array, channel)


def holds(array, value):
    return (gpu().to_host(array) == value).all()


def same_sum(found, expected, route, group):
    """NCCL adds floats in an order of its own."""
    if route == "nccl" and group.size > 2 and "float" in expected.dtype.name:
        rtol = 4 * float(ml_dtypes.finfo(expected.dtype).eps)
        return np.allclose(found.astype(np.float64), expected.astype(np.float64), rtol, 0)
    return same(found, expected)


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a few elements take several slabs, levels and chunks."""
    use_small_sizes(monkeypatch)
    use_two_nodes(monkeypatch)
    monkeypatch.setattr(gpu_routes, "PINNED_BYTES", 14)


@pytest.fixture
def fresh(cuda, monkeypatch):
    """Nothing has been chosen or warned about yet."""
    monkeypatch.setattr(routing._table, "routes", {})
    monkeypatch.setattr(switches, "_reported", set())
    yield
    routing.capabilities_of.cache_clear()
    devices.set_device(0)


def test_the_route_is_the_one_asked_for(route):
    assert chosen() == route


def test_sums_in_front_and_in_the_background_have_the_cpus_bits(route, small_pieces):
    for group, shape, dtype in cases()[WORLD % 2 :: 2] + cases()[: len(DTYPES) * 4]:
        own = values(RANK, shape, dtype)
        expected = transport.current.all_reduce(group, DESCRIPTOR, 0, cpu_backend, own)
        array = gpu().from_host(own)
        total = gpu().to_host(transport.current.all_reduce(group, DESCRIPTOR, 0, gpu(), array))
        assert same(gpu().to_host(array), own)
        transport.current.start_all_reduce(group, DESCRIPTOR, 0, gpu(), array, "test").finish()
        for found in (total, gpu().to_host(array)):
            assert same_sum(found, expected, route, group), (group, shape, dtype)
            replicas = transport.current.gather_objects(group, DESCRIPTOR, found.tobytes())
            assert len(set(replicas)) == 1


def test_uneven_and_empty_pieces_of_every_dtype_move(route, small_pieces):
    up, down = gpu().from_host, gpu().to_host
    for number, dtype in enumerate(DTYPES):
        ranks = tuple(range(WORLD))
        group = transport.group([ranks, ranks[::-1], ranks[1:]][number % 3])
        if group not in my_groups():
            continue
        call = (group, DESCRIPTOR, 0, gpu())
        for rows in (
            [2] * WORLD,
            [0] * WORLD,
            [6] + [5] * WORLD,
            [(rank + 2) % 3 for rank in ranks],
        ):
            pieces = [values(rank, (rows[rank], 5), dtype) for rank in group.ranks]
            own, whole = pieces[group.index], np.concatenate(pieces)
            out = up(np.zeros_like(whole))
            counts = [piece.size for piece in pieces]
            transport.current.all_gather(*call, up(own), out, counts)
            assert same(down(out), whole)

            out = up(np.zeros_like(whole))
            transport.current.start_all_gather(*call, up(own), out, counts, "test").finish()
            assert same(down(out), whole)

            others = [(i, peer) for i, peer in enumerate(group.ranks) if peer != RANK]
            sends = [(peer, up(own)) for _, peer in others]
            receives = [(peer, up(np.zeros_like(pieces[i]))) for i, peer in others]
            transport.current.exchange(*call, sends, receives)
            assert all(same(down(a), pieces[group.ranks.index(peer)]) for peer, a in receives)

            expected = transport.current.reduce_scatter(group, DESCRIPTOR, 0, cpu_backend, pieces)
            parts, out = list(map(up, pieces)), up(np.zeros_like(own))
            transport.current.start_reduce_scatter(*call, parts, out, "test").finish()
            for total in (out, transport.current.reduce_scatter(*call, parts)):
                assert same_sum(down(total), expected, route, group)

            array = up(whole if group.ranks[-1] == RANK else np.zeros_like(whole))
            transport.current.broadcast(*call, array, group.ranks[-1])
            assert same(down(array), whole)


@pytest.mark.parametrize("size", [3, point_to_point.BUFFERED_BYTES])
def test_a_tensor_passes_down_the_ranks(route, size):
    x = flow.arange(size, dtype=flow.float32, device="cuda")
    if RANK > 0:
        x = flow.comm.recv(RANK - 1)
        assert x.is_cuda and (x.numpy() == np.arange(size) + RANK).all()
    if RANK < WORLD - 1:
        x += 1
        flow.comm.send(x, RANK + 1)
        x.zero_()


def test_an_array_from_a_gpu_is_not_received_on_the_host(route):
    size = point_to_point.BUFFERED_BYTES
    if RANK == 0:
        transport.current.send(1, gpu(), ranked(size), Header((size,), "float32", "cuda"))
    elif RANK == 1:
        with pytest.raises(ValueError, match="it is on cuda"):
            transport.current.receive(0, cpu_backend, np.empty(size, np.float32))
        transport.current.receive(0, gpu(), out := ranked(size))
        assert holds(out, 1)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_transfer_right_after_a_slow_kernel(cuda, route, is_blocking):
    """The stand-in's non-blocking streams run nothing until something waits for them."""
    backend, size = gpu(), 1 << 24 if HAS_GPU else 7
    with cuda.cuda.Stream(non_blocking=not is_blocking):

        def slow():
            array = cuda.zeros(size, np.float32)
            for _ in range(32):
                array += np.float32((RANK + 1) / 32)
            return array

        assert holds(
            transport.current.all_reduce(EVERYONE, DESCRIPTOR, 0, backend, slow()) * 2, 2 * TRIANGLE
        )
        transport.current.broadcast(EVERYONE, DESCRIPTOR, 0, backend, array := slow(), WORLD - 1)
        assert holds(array * 2, 2 * WORLD)
        start(array := slow()).finish()
        assert holds(array * 2, 2 * TRIANGLE)


def test_diverged_ranks_get_an_error_before_anything_is_queued(route):
    array, descriptor = ranked(), CollectiveDescriptor("this" if RANK else "that")
    before = len(nccl.calls)
    with pytest.raises(flow.DivergenceError):
        transport.current.all_reduce(EVERYONE, descriptor, 0, gpu(), array)
    with pytest.raises(flow.DivergenceError):
        start(array, descriptor=descriptor).finish()
    assert len(nccl.calls) == before and holds(array, RANK + 1)
    assert holds(transport.current.all_reduce(EVERYONE, DESCRIPTOR, 0, gpu(), array), TRIANGLE)


def test_channels_and_blocking_transfers_may_interleave_differently_on_each_rank(route):
    pair = transport.group((0, 1))
    for seed in range(6):
        random = np.random.default_rng([seed, RANK])
        arrays, started = {"a": ranked(3), "b": ranked(4)}, {}
        for action in random.permutation(["a", "b", "front", "progress", "sleep", "progress"]):
            if action == "front":
                assert holds(
                    transport.current.all_reduce(EVERYONE, DESCRIPTOR, 0, gpu(), ranked()), TRIANGLE
                )
                transport.current.progress()
                if RANK < 2:
                    assert holds(
                        transport.current.all_reduce(pair, DESCRIPTOR, 0, gpu(), ranked()), 3
                    )
            elif action == "progress":
                transport.current.progress()
            elif action == "sleep":
                time.sleep(0.01)
            else:
                started[action] = start(arrays[action], str(action))
        for channel, array in arrays.items():
            started[channel].finish()
            assert holds(array, TRIANGLE)


def test_progress_alone_completes_a_sum_and_starting_waits_for_nobody(route):
    array = ranked()
    reduction = start(array) if RANK == 0 else None
    transport.current.agree(EVERYONE, DESCRIPTOR)
    reduction = reduction or start(array)
    deadline = time.monotonic() + 60
    while not reduction.has_succeeded and time.monotonic() < deadline:
        transport.current.progress()
        time.sleep(0.0001)
    assert holds(array, TRIANGLE)


@on_the_standin
def test_a_background_sum_and_later_kernels_do_not_wait_for_each_other(cuda, route):
    array, other = ranked(), ranked()
    gpu().synchronize()
    with cuda.cuda.Stream(non_blocking=True):
        array *= 2
        reduction, waits = start(array), devices.host_waits
        main, later = devices.queue_of(), []
        devices.enqueue(lambda: later.append("ran"))
        other += 1
        while not reduction.has_succeeded:
            transport.current.progress()
        assert later == [] and len(main.pending) == 2
        assert devices.host_waits == waits or route == "plain"
        reduction.finish()
        assert holds(array, 2 * TRIANGLE)


@on_the_standin
def test_with_nccl_the_host_never_waits_and_an_array_outlives_its_sum(cuda, fresh, monkeypatch):
    take("nccl", monkeypatch)
    half, array = gpu().from_host(np.ones(5, np.float16)), ranked(1 << 16)
    used = cuda.get_default_memory_pool().used_bytes
    most_without_it = used() - array.nbytes // 2
    chosen()
    waits, polls = devices.host_waits, []
    with monkeypatch.context() as patch:
        patch.setattr(cuda.cuda.Event, "done", property(polls.append))
        total = transport.current.all_reduce(EVERYONE, DESCRIPTOR, 0, gpu(), half)
        transport.current.broadcast(EVERYONE, DESCRIPTOR, 0, gpu(), total, 0)
        assert polls == []
        start(array)
        del array
        start(half).finish()
        assert used() > most_without_it and devices.host_waits == waits
    assert [name for name, stream in nccl.calls if stream] == ["allReduce", "allReduce"]
    assert holds(total + half, 2 * WORLD)
    start(half).finish()
    assert used() < most_without_it


@on_the_standin
@pytest.mark.parametrize("dtype", [flow.float32, flow.float16, flow.bfloat16])
@pytest.mark.parametrize("length", [2 * WORLD, 8 * WORLD + 1])
def test_redistributions_call_nccls_own_collectives(fresh, monkeypatch, dtype, length):
    take("nccl", monkeypatch)
    chosen()
    ramp = np.arange(length)[:, None] % 3 + np.arange(length) % 5
    partial = flow.tensor(ramp * (RANK + 1), dtype=dtype, device="cuda")
    partial = partial.to_global(flow.placement.all("cuda"), flow.sbp.partial_sum)
    nccl.calls.clear()
    totals = [partial.to_global(sbp=flow.sbp.broadcast)]
    for dim in (0, 1):
        totals.append(partial.to_global(sbp=flow.sbp.split(dim)).to_global(sbp=flow.sbp.broadcast))
    assert [name for name, _ in nccl.calls] == ["allReduce", *["reduceScatter", "allGather"] * 2]
    assert all((total.float().numpy() == ramp * TRIANGLE).all() for total in totals)


@on_the_standin
def test_nccl_is_called_at_each_ranks_first_poll_after_all_have_started(fresh, monkeypatch):
    take("nccl", monkeypatch)
    start(ranked()).finish()
    nccl.calls.clear()
    time.sleep(0.05 * RANK)
    work, deadline = start(array := ranked()), time.monotonic() + 60
    while not (work.needs_caller or time.monotonic() > deadline):
        time.sleep(0.001)
    time.sleep(0.05 * (WORLD - RANK))
    transport.current.progress()
    assert [name for name, _ in nccl.calls] == ["allReduce"]
    work.finish()
    assert holds(array, TRIANGLE)


@on_the_standin
def test_pinned_buffers_are_reused_and_chunks_are_copied_ahead(cuda, fresh, monkeypatch):
    take("pinned", monkeypatch)
    monkeypatch.setattr(gpu_routes, "PINNED_BYTES", 8)
    log = []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: log.append(name) or real(*given))

    note(gpu(), "pinned_empty")
    note(gpu_routes.Buffers, "download")
    note(gpu_routes, "post_now")
    for _ in range(3):
        transport.current.broadcast(EVERYONE, DESCRIPTOR, 0, gpu(), array := ranked(6), 0)
        assert holds(array, 1)
    assert log.count("pinned_empty") == (2 if RANK == 0 else 1)
    if RANK == 0:
        order = [name[0] for name in log if name != "pinned_empty"]
        assert "".join(order) == "ddpdpp" * 3


@on_the_standin
@pytest.mark.parametrize("lacking", range(3))
def test_one_ranks_switches_decide_for_all(fresh, monkeypatch, lacking):
    equip(monkeypatch, reads_gpu=True)
    switch(monkeypatch, ROUTES)
    assert chosen() == "nccl"
    if RANK == WORLD - 1:
        switch(monkeypatch, ROUTES[lacking + 1 :])
    assert chosen() == ROUTES[lacking + 1]
    start(array := ranked()).finish()
    assert holds(array, TRIANGLE)


@on_the_standin
def test_gpus_are_told_apart_by_address_and_one_mpi_that_cannot_read_them_counts(
    fresh, monkeypatch
):
    equip(monkeypatch, reads_gpu=RANK > 0)
    switch(monkeypatch, ROUTES)
    first = backend_for(flow.device("cuda:0"))
    assert chosen() == "nccl"
    assert chosen(first if RANK == 1 else None) == "pinned"
    assert chosen() == "nccl"
    if WORLD > 2 and RANK > 0:
        assert chosen(first, transport.group(tuple(range(1, WORLD)))) == "cuda_aware_mpi"
    # As when each rank has a CUDA_VISIBLE_DEVICES of its own.
    monkeypatch.setattr(devices.Device, "pci_bus_id", f"0000:{RANK + 64:X}:00.0")
    routing.capabilities_of.cache_clear()
    assert chosen(first) == "nccl"


@on_the_standin
@pytest.mark.parametrize(
    "fault", ["missing", "missing and unwanted", "no id", "no communicator", "no connection"]
)
def test_without_nccl_there_is_one_warning_where_it_would_be_used(fresh, monkeypatch, fault):
    equip(monkeypatch, gpus=1 if "unwanted" in fault else WORLD)
    switch(monkeypatch, ROUTES)
    module = sys.modules["cupy.cuda.nccl"]

    def fail(*arguments):
        raise nccl.NcclError(2)

    if "missing" in fault:
        module.available = RANK == 0
    elif fault == "no connection":
        monkeypatch.setattr(nccl.NcclCommunicator, "allReduce", fail)
    else:
        setattr(module, "get_unique_id" if fault == "no id" else "NcclCommunicator", fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start(array := ranked()).finish()
        assert holds(array, TRIANGLE) and chosen() == "pinned"
    said = transport.current.gather_objects(
        EVERYONE, DESCRIPTOR, [str(each.message) for each in caught]
    )
    said = [text for texts in said for text in texts]
    assert len(said) == (0 if "unwanted" in fault else 1)
    assert all("NCCL cannot be used" in text for text in said)
    assert fault != "no connection" or nccl.communicators[-1].is_aborted
