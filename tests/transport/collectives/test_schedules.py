"""The collectives' schedules on many group sizes and nodes, with all members in one process."""

import collections
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from distrt._backends import cpu_backend
from distrt._layout import collectives
from distrt._planning import costs
from distrt._transport.collectives import algorithms

ONE_NODE = [(0,) * size for size in (2, 3, 4, 5, 7, 8, 9, 16, 17, 32)]
EVEN = [tuple(sorted([*range(n)] * k)) for n, k in ((2, 1), (2, 4), (3, 2), (4, 8), (16, 2))]
UNEVEN = [(0, 0, 0, 1), (0, 1, 0, 1, 2), (5,) + (2,) * 9, tuple(range(11))]
UNEVEN.append(tuple(member // 3 for member in range(23)))
every_group = pytest.mark.parametrize("nodes", ONE_NODE + EVEN + UNEVEN, ids=len)


def run(nodes, collective):
    """Runs `collective(group)` for each member. Returns (sender, receiver, bytes) by message."""
    tree, ranks = collectives.tree_of(nodes), tuple(range(len(nodes)))
    groups = [SimpleNamespace(tree=tree, ranks=ranks, size=len(ranks), index=i) for i in ranks]
    running = {group.index: (collective(group), []) for group in groups}
    mail, log = collections.defaultdict(collections.deque), []
    while running:
        is_stuck = True
        for rank, (steps, awaited) in list(running.items()):
            while awaited and mail[awaited[0][0], rank]:
                peer, array = awaited.pop(0)
                array[...] = mail[peer, rank].popleft().reshape(array.shape)
                is_stuck = False
            if awaited:
                continue
            is_stuck = False
            if (step := next(steps, None)) is None:
                del running[rank]
                continue
            for peer, array in step[0]:
                mail[rank, peer].append(array.copy())
                log.append((rank, peer, array.nbytes))
            awaited += step[1]
        assert not is_stuck
    assert not any(mail.values())
    return log


def between_nodes(nodes, log):
    return sum(nbytes for sender, receiver, nbytes in log if nodes[sender] != nodes[receiver])


def all_reduce(nodes, arrays, outs):
    def steps(group):
        return algorithms.all_reduce(group, cpu_backend, arrays[group.index], outs[group.index])

    return run(nodes, steps)


@every_group
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_sum_has_the_same_bits_on_every_member_at_every_size(monkeypatch, nodes, dtype):
    monkeypatch.setattr(algorithms, "PACKED_BYTES", 1024)
    addends = np.random.default_rng(0).uniform(1, 2, (len(nodes), 20_001)).astype(dtype)
    in_place = addends.copy()
    views = list(in_place)
    all_reduce(nodes, views, views)
    assert (in_place == in_place[0]).all()
    exact = addends.astype(np.float64).sum(0)
    assert np.allclose(in_place[0].astype(np.float64), exact, 3 * float(ml_dtypes.finfo(dtype).eps))
    for length in (0, 1, 2100):
        outs = np.zeros((len(nodes), length), dtype)
        all_reduce(nodes, list(addends[:, :length]), list(outs))
        assert (outs == in_place[0, :length]).all()


@every_group
def test_each_byte_passes_between_nodes_as_seldom_as_possible(nodes):
    size, others = len(nodes), len(set(nodes)) - 1
    counts = [member % 3 * 500 for member in range(size)]
    whole = np.arange(sum(counts))
    parts = algorithms.cut(whole, counts)
    totals = [np.zeros_like(part) for part in parts]
    copies = np.zeros((size, whole.size), whole.dtype)

    def reduce_scatter(group):
        return algorithms.reduce_scatter(group, cpu_backend, parts, totals[group.index])

    def all_gather(group):
        blocks = algorithms.cut(copies[group.index], counts)
        blocks[group.index][...] = totals[group.index]
        return algorithms.all_gather(group, cpu_backend, blocks)

    def broadcast(group):
        copies[group.index] = whole * (group.index == size // 2)
        return algorithms.broadcast(group, cpu_backend, copies[group.index], size // 2)

    assert between_nodes(nodes, run(nodes, reduce_scatter)) == others * whole.nbytes
    assert between_nodes(nodes, run(nodes, all_gather)) == others * whole.nbytes
    assert (copies == whole * size).all()
    assert between_nodes(nodes, run(nodes, broadcast)) == others * whole.nbytes
    assert (copies == whole).all()
    log = all_reduce(nodes, [whole] * size, list(copies))
    assert between_nodes(nodes, log) == 2 * others * whole.nbytes


@every_group
def test_the_planner_counts_the_bytes_that_are_sent(nodes):
    arrays = list(np.ones((len(nodes), 512 * len(nodes))))
    log, nbytes = all_reduce(nodes, arrays, arrays), arrays[0].nbytes
    tree = collectives.tree_of(nodes)
    for member in range(len(nodes)):
        pattern = costs._scheduled(tree, collectives.all_reduce(tree, member, nbytes))
        own = [message for message in log if message[0] == member]
        assert round(pattern.between_nodes * nbytes) == between_nodes(nodes, own)
        planned = (pattern.inside_node + pattern.between_nodes) * nbytes
        assert round(planned) == sum(message[2] for message in own)


@pytest.mark.parametrize("size", [4, 5, 8, 13, 16, 32, 100, 512, 4096])
@pytest.mark.parametrize("per_node", [1, 6, 8, 4096])
def test_messages_grow_as_log_n_when_small_and_as_n_when_large(size, per_node):
    tree = collectives.tree_of(tuple(member // per_node for member in range(size)))
    for member in (0, size // 3, size - 1):
        for nbytes, most in ((4, 2 * math.log2(size)), (1 << 24, 3 * size)):
            phases = collectives.all_reduce(tree, member, nbytes).phases
            assert sum(len(phase.sends) for phase in phases) <= most


@pytest.mark.parametrize("size", [4, 16, 64])
def test_objects_are_gathered_in_log_n_messages(size):
    gathered = [[] for _ in range(size)]

    def steps(group):
        return algorithms.all_gather_bytes(group, b"x" * group.index, gathered[group.index])

    assert len(run((0,) * size, steps)) == size * 3 * math.log2(size)
    assert all([bytes(m) for m in each] == [b"x" * i for i in range(size)] for each in gathered)
