"""A tensor that several ops read moves once, and never gives them old values."""

import gc
import weakref

import numpy as np
import pytest

import distrt as flow
from distrt.utils.checkpoint import checkpoint
from tests.layouts import RANK, B, P, S, everywhere, make, placements

pytestmark = pytest.mark.mpi
VALUES = np.arange(-12, 12, dtype=np.float32).reshape(4, 6) / 4


@pytest.fixture(params=range(len(placements())))
def placement(request):
    return placements()[request.param]


def partial(placement, values=VALUES, **options):
    """A partial sum along the last mesh axis, which is split by rows along any other."""
    return make(values, (*[S(0)] * (placement.ranks.ndim - 1), P), placement, **options)


def assert_moves(trace, placement, *kinds):
    takes_part = placement.ranks.size > 1 and RANK in placement.ranks
    assert [event.kind for event in trace.events] == list(kinds if takes_part else ())


READERS = {
    "itself": lambda x: x,
    "transposed": lambda x: x.T,
    "reshaped": lambda x: x.reshape(4, 2, 3),
    "expanded": lambda x: x[:, None].expand(4, 5, 6),
    "widened": lambda x: x.double(),
    "narrowed": lambda x: x.half(),
    "detached": lambda x: x.detach(),
}


@pytest.mark.parametrize("first", READERS)
def test_a_partial_sum_is_reduced_once_whoever_reads_it_first(placement, first):
    readers = [READERS[first], *READERS.values(), lambda x: x[:, 1:3], lambda x: x.T.double()]
    x = partial(placement)
    addend = x.to_local().tolist()
    with flow.debug.trace() as trace:
        found = [read(x).relu() for read in readers]
        found += [(2 * x).relu(), x.var(1), x.softmax(1)]
    assert_moves(trace, placement, "all_reduce")
    whole = flow.tensor(VALUES)
    expected = [read(whole).relu() for read in readers]
    expected += [(2 * whole).relu(), whole.var(1), whole.softmax(1)]
    for result, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), reference.numpy(), rtol=1e-5)
    assert (x.sbp[-1], x.to_local().tolist()) == (P, addend)


def test_a_slice_is_reduced_without_the_rest():
    x = partial(everywhere())
    left, right = x[:, :3], x[:, 3:]
    with flow.debug.trace() as trace:
        found = [left.relu(), right.relu(), x[:, :3].abs(), x[:, 3:].abs()]
    assert_moves(trace, everywhere(), "all_reduce", "all_reduce")
    assert all(event.nbytes == VALUES.nbytes // 2 for event in trace.events)
    assert flow.cat(found[2:], 1).tolist() == abs(VALUES).tolist()


def test_a_reduce_scatter_is_reused():
    x, rows = partial(everywhere()), make(VALUES, S(0))
    with flow.debug.trace() as trace:
        found = [x + rows, x - rows, x.maximum(rows)]
    assert_moves(trace, everywhere(), "reduce_scatter")
    assert [each.tolist() for each in found] == [(n * VALUES).tolist() for n in (2, 0, 1)]


def add_on_the_first_rank(local):
    if RANK == 0:
        local += 1


WRITES = {
    "in place": lambda x: x.mul_(2),
    "through a view": lambda x: x.T[1].fill_(7),
    "to a row": lambda x: x.__setitem__(1, 7),
    "to indexed columns": lambda x: x.index_fill_(1, x.new_zeros(1, dtype=flow.long), 7),
    "through data": lambda x: x.data.neg_(),
    "new data": lambda x: setattr(x, "data", -x.T.clone().T),
    "to every shard": lambda x: x.to_local().add_(1),
    "on one rank": lambda x: RANK or x.to_local().add_(1),
    "through NumPy": lambda x: add_on_the_first_rank(x.to_local().numpy()),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(placement, write):
    x = partial(placement)
    view, cast = x.T, x.double()
    x.relu()
    WRITES[write](x)
    expected = abs(x.numpy())
    assert x.abs().tolist() == x.double().abs().tolist() == expected.tolist()
    assert view.abs().tolist() == abs(view.numpy()).tolist()
    assert cast.abs().tolist() == abs(VALUES).tolist()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_cast_does_not_reach_its_source(placement, write):
    x = partial(placement)
    cast = x.double()
    WRITES[write](cast)
    assert cast.abs().tolist() == abs(cast.numpy()).tolist()
    assert x.abs().tolist() == abs(VALUES).tolist()


def test_one_rank_alone_may_look_at_a_partial_sum():
    x = partial(everywhere())
    for _ in range(2):
        if RANK == 0:
            repr(x.double()), x.to_local().numpy()
        assert x.abs().tolist() == abs(VALUES).tolist()


def test_accumulating_stays_free_after_a_read():
    total, part = partial(everywhere()), partial(everywhere())
    total.relu()
    with flow.debug.trace() as trace:
        total += part
    assert not trace.events
    assert total.abs().tolist() == abs(2 * VALUES).tolist()


@pytest.mark.parametrize("release", [list.clear, lambda held: held[0].zero_()])
def test_the_sum_is_freed_without_the_garbage_collector(release):
    held = [partial(everywhere())]
    gc.disable()
    try:
        held[0].relu()
        (entry,) = held[0]._storage.memory.copies.values()
        total = weakref.ref(entry.copy.shard)
        del entry
        release(held)
        assert total() is None
    finally:
        gc.enable()


def test_only_the_last_gathered_operand_is_kept():
    first, second = (make(np.ones((2, 4, 6), np.float32), S(1)) for _ in range(2))
    weight = make(VALUES.T.copy(), S(1))
    with flow.debug.trace() as trace:
        found = [x @ weight for x in (first, first, second, second, first)]
        first.mul_(2)
        assert (first @ weight).to_local().tolist() == (2 * found[0]).to_local().tolist()
    assert_moves(trace, everywhere(), *["all_gather"] * 4)


def test_an_earlier_read_does_not_excuse_an_implicit_transfer():
    x = partial(everywhere())
    x.relu()
    with pytest.raises(flow.debug.ImplicitTransferError), flow.debug.no_implicit_transfers():
        x.exp()


def three_reads(x):
    return x.relu() * x + x.T.exp().T + x.double().sin().float()


@pytest.mark.parametrize("run", [three_reads, lambda x: checkpoint(three_reads, x)])
def test_gradients_pass_through_the_sum(placement, run):
    x, whole = partial(placement, requires_grad=True), flow.tensor(VALUES, requires_grad=True)
    run(x).sum().backward()
    three_reads(whole).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), whole.grad.numpy(), rtol=1e-5)


def test_a_graph_reduces_once_in_every_call(placement):
    outside = partial(placement)
    outside.relu()

    class Reads(flow.nn.Graph):
        def build(self, x):
            return three_reads(x) + three_reads(outside)

    graph = Reads()
    for scale in (1, -1, 0.5):
        outside.copy_(partial(placement, scale * VALUES))
        with flow.debug.trace() as trace:
            found = graph(partial(placement, scale * VALUES))
        assert_moves(trace, placement, "all_reduce", "all_reduce")
        expected = 2 * three_reads(flow.tensor(scale * VALUES))
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("sbp", "kind"), [(B, "all_reduce"), (S(0), "reduce_scatter")])
def test_partial_gradients_are_reduced_together(sbp, kind):
    def loss(x, weight, whole):
        hidden = x.tanh()
        terms = [(whole(hidden) @ (n * weight)).sin().sum() for n in (1, 2, 3)]
        return sum(terms) + hidden.exp().sum()

    x, local = make(VALUES, sbp, requires_grad=True), flow.tensor(VALUES, requires_grad=True)
    found = loss(x, make(VALUES.T.copy(), S(1)), lambda each: each.to_global(sbp=B))
    with flow.debug.trace() as trace:
        found.backward()
    assert_moves(trace, everywhere(), kind)
    loss(local, flow.tensor(VALUES.T.copy()), lambda each: each).backward()
    np.testing.assert_allclose(x.grad.numpy(), local.grad.numpy(), rtol=1e-3, atol=1e-4)


def test_waiting_does_not_make_the_backward_of_an_explicit_move_implicit():
    x = make(VALUES, S(0), requires_grad=True)
    weight = make(VALUES.T.copy(), S(1))
    with flow.debug.no_implicit_transfers():
        hidden = x.tanh()
        outputs = [hidden.exp(), hidden.to_global(sbp=B) @ weight]
        flow.autograd.backward(outputs, [flow.ones_like(each) for each in outputs])
    expected = (np.exp(np.tanh(VALUES)) + VALUES.sum(0)) / np.cosh(VALUES) ** 2
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-4)
