"""The data movers, on every route, at whatever number of ranks the tests run on."""

import gc
import time
import weakref

import numpy as np
import pytest

from distrt import _transport as transport
from distrt._backends import cpu_backend
from distrt._layout import collectives, dtypes
from distrt._layout.world import world
from distrt._transport import CollectiveDescriptor, DivergenceError, Header
from distrt._transport.collectives import algorithms, point_to_point, wire

pytestmark = pytest.mark.mpi

DESCRIPTOR = CollectiveDescriptor("a test")
DTYPES = [dtype._numpy for dtype in dtypes.ALL]
SHAPES = [(), (0, 3), (1,), (3, 7)]


def values(rank, shape, dtype):
    """The read-only array that `rank` contributes."""
    drawn = np.random.default_rng(rank).uniform(0, 20, shape)
    array = np.array(drawn > 14 if dtype == np.bool_ else drawn).astype(dtype)
    array.flags.writeable = False
    return array


def same(actual, expected):
    return (actual.shape, actual.dtype, actual.tobytes()) == (
        expected.shape,
        expected.dtype,
        expected.tobytes(),
    )


def my_groups():
    """The world, the world backwards, and all but rank 0, as far as this rank is a member."""
    ranks = tuple(range(world.size))
    return [transport.group(r) for r in (ranks, ranks[::-1], ranks[1:]) if world.rank in r]


def cases():
    return [(group, shape, dtype) for group in my_groups() for shape in SHAPES for dtype in DTYPES]


def use_small_sizes(monkeypatch):
    """Makes a few elements take both phases and several slabs, with a message for each block."""
    monkeypatch.setattr(collectives, "ONE_PHASE_BYTES", 8)
    monkeypatch.setattr(collectives, "ONE_BLOCK_BYTES", 8)
    monkeypatch.setattr(collectives, "all_reduce", collectives.all_reduce.__wrapped__)
    monkeypatch.setattr(algorithms, "SLAB_BYTES", 96)
    monkeypatch.setattr(algorithms, "PACKED_BYTES", 8)


def use_two_nodes(monkeypatch):
    """The even ranks seem to be on one node, and the odd ones on another."""
    for group in my_groups():
        monkeypatch.setattr(group, "tree", collectives.tree_of(tuple(r % 2 for r in group.ranks)))


@pytest.fixture(params=["plain", "in parts", "two nodes", "two nodes in parts and chunks"])
def route(request, monkeypatch):
    if "in parts" in request.param:
        use_small_sizes(monkeypatch)
    if "chunks" in request.param:
        monkeypatch.setattr(wire, "CHUNK_BYTES", 20)
    if "two nodes" in request.param:
        use_two_nodes(monkeypatch)


def sum_by_node(group, shape, dtype):
    """The members' `values`, added in group order on each node, and then over the nodes."""

    def add(addends):
        first, *rest = [a.astype(dtypes.widened(dtypes.from_numpy(dtype))._numpy) for a in addends]
        return np.array(sum(rest, first)).astype(dtype)

    by_node = {}
    for rank, node in zip(group.ranks, group.tree.nodes, strict=True):
        by_node.setdefault(node, []).append(values(rank, shape, dtype))
    return add(map(add, by_node.values()))


def test_sums_add_in_group_order_and_round_once_for_each_level(route):
    for group, shape, dtype in cases():
        own, call = values(world.rank, shape, dtype), (group, DESCRIPTOR, 0, cpu_backend)
        total = transport.current.all_reduce(*call, own)
        assert same(total, sum_by_node(group, shape, dtype)), (group, shape, dtype)
        assert not np.shares_memory(total, own)
        assert same(transport.current.reduce_scatter(*call, [own] * group.size), total)


def test_an_overflowing_sum_is_a_value_and_not_a_warning():
    largest = np.array([np.finfo(np.float32).max])
    with np.errstate(all="raise"):
        total = transport.current.all_reduce(
            transport.world_group(), DESCRIPTOR, 0, cpu_backend, largest
        )
    assert np.isinf(total[0]) == (world.size > 1)


def test_all_gather_joins_uneven_and_empty_pieces(route):
    for group in my_groups():
        for dtype in DTYPES:
            pieces = [values(rank, ((rank + 2) % 3, 5), dtype) for rank in group.ranks]
            expected = np.concatenate(pieces)
            out = np.empty_like(expected)
            counts = [piece.size for piece in pieces]
            transport.current.all_gather(
                group, DESCRIPTOR, 0, cpu_backend, pieces[group.index], out, counts
            )
            assert same(out, expected), (group, dtype)


def test_broadcast(route):
    for group, shape, dtype in cases():
        root = group.ranks[-1]
        expected = values(root, shape, dtype)
        array = expected if world.rank == root else np.zeros(shape, dtype)
        transport.current.broadcast(group, DESCRIPTOR, 0, cpu_backend, array, root)
        assert same(array, expected), (group, shape, dtype)


@pytest.mark.parametrize("chunk", [20, wire.CHUNK_BYTES])
def test_exchange(chunk, monkeypatch):
    monkeypatch.setattr(wire, "CHUNK_BYTES", chunk)
    for group, shape, dtype in cases():
        peers = [rank for rank in group.ranks if rank != world.rank]
        sends = [(peer, values(10 * world.rank + peer, shape, dtype)) for peer in peers]
        receives = [(peer, np.zeros(shape, dtype)) for peer in peers]
        transport.current.exchange(group, DESCRIPTOR, 0, cpu_backend, sends, receives)
        for peer, array in receives:
            assert same(array, values(10 * peer + world.rank, shape, dtype))


def test_a_large_sum():
    ramp = np.arange(300_001, dtype=np.float32)
    total = transport.current.all_reduce(transport.world_group(), DESCRIPTOR, 0, cpu_backend, ramp)
    assert same(total, ramp * world.size)


def test_gather_objects(route):
    for group in my_groups():
        gathered = transport.current.gather_objects(
            group, DESCRIPTOR, {"text": "é" * 500 * world.rank}
        )
        assert gathered == [{"text": "é" * 500 * rank} for rank in group.ranks]


def test_agree_combines_flags():
    for group in my_groups():
        assert transport.current.agree(group, DESCRIPTOR, -(2**63)) is False
        for raiser in group.ranks:
            assert (
                transport.current.agree(group, DESCRIPTOR, 2**63 - 1, world.rank == raiser) is True
            )


def test_a_late_rank_is_awaited():
    if world.rank == world.size - 1:
        time.sleep(0.5)
    assert transport.current.agree(
        transport.world_group(), DESCRIPTOR, 0, world.rank == world.size - 1
    )


@pytest.mark.mpi(min_size=2)
def test_every_member_gets_the_same_divergence_error_and_can_go_on():
    group = transport.world_group()
    for odd in group.ranks:
        descriptor = CollectiveDescriptor("this" if world.rank == odd else "that")
        with pytest.raises(DivergenceError) as caught:
            transport.current.agree(group, descriptor)
        message = str(caught.value)
        assert f"rank {odd}: this\n    at {__file__}:" in message
        assert ": that\n" in message
        assert "transport.current.agree(group, descriptor)" in message
        assert "autocast" in message
        assert (
            transport.current.gather_objects(group, DESCRIPTOR, message) == [message] * world.size
        )


@pytest.mark.mpi(min_size=2)
def test_different_lineages_name_the_scopes_and_move_nothing(monkeypatch):
    monkeypatch.setattr(
        "distrt._transport.watchdog.status._describe_scope", lambda: f"scope {world.rank}"
    )
    array = np.array([world.rank])
    with pytest.raises(DivergenceError, match="different ops or under different autocast") as error:
        transport.current.broadcast(
            transport.world_group(), DESCRIPTOR, world.rank, cpu_backend, array, 0
        )
    assert all(f"scope {rank}" in str(error.value) for rank in range(world.size))
    assert array[0] == world.rank


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("shape", [*SHAPES, (point_to_point.BUFFERED_BYTES + 1,)])
def test_a_message_passes_down_the_ranks(shape):
    for dtype in DTYPES:
        header = Header(shape, dtype.name, "cpu")
        if world.rank > 0:
            out = np.zeros(shape, dtype)
            assert transport.current.receive_header(world.rank - 1) == header
            transport.current.receive(world.rank - 1, cpu_backend, out)
            assert same(out, values(world.rank - 1, shape, dtype))
        if world.rank < world.size - 1:
            transport.current.send(
                world.rank + 1, cpu_backend, values(world.rank, shape, dtype), header
            )


@pytest.mark.mpi(min_size=2)
def test_small_messages_are_copied_and_may_be_overtaken_by_a_collective():
    array = np.array([world.rank])
    transport.current.send(
        (world.rank + 1) % world.size, cpu_backend, array, Header((1,), "int64", "cpu")
    )
    array[0] = -1
    transport.current.agree(transport.world_group(), DESCRIPTOR)
    transport.current.receive((world.rank - 1) % world.size, cpu_backend, array)
    assert array[0] == (world.rank - 1) % world.size


@pytest.mark.mpi(min_size=2)
def test_a_long_wait_does_not_keep_its_callers_arrays_alive():
    def meet():
        array = np.ones(3)
        time.sleep(0.4 * (world.rank == 0))
        transport.current.agree(transport.world_group(), DESCRIPTOR)
        return weakref.ref(array)

    gc.disable()
    try:
        assert meet()() is None
    finally:
        gc.enable()
