"""Indexing and embedding: mixed subscripts, what moves, and what is refused."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

import distrt as flow
from distrt._backends.cpu import cpu_backend
from tests.layouts import WORLD, B, P, S, make, placements, sbps, transfers

F = flow.nn.functional
VALUES = np.arange(15, dtype=np.float32).reshape(5, 3)


def random_item(rng):
    """An item of a subscript for dimensions of size 3. Arrays become tensors."""
    numbers = np.random.default_rng(rng.randrange(1000))
    return rng.choice(
        [
            rng.randrange(-3, 3),
            slice(None),
            slice(rng.randrange(-4, 4), rng.choice([None, 2, -1]), rng.choice([None, 2])),
            None,
            ...,
            rng.random() < 0.8,
            numbers.integers(-3, 3, 2).tolist(),
            numbers.integers(-3, 3, rng.choice([(), (1,), (2,), (3, 1)])),
            numbers.random(rng.choice([(), (3,), (3, 3)])) < np.array(0.6),
        ]
    )


def check_random_subscript(seed, tensor):
    rng = random.Random(seed)
    items = [random_item(rng) for _ in range(rng.randint(1, 4))]
    if sum(item is ... for item in items) > 1:
        return

    def key(maker):
        arrays = np.ndarray | np.generic
        return tuple(maker(np.asarray(i)) if isinstance(i, arrays) else i for i in items)

    values = np.arange(81, dtype=np.float32).reshape(3, 3, 3, 3)
    theirs, ours = torch.tensor(values), tensor(values)
    try:
        expected = theirs[key(torch.tensor)]
    except IndexError:
        with pytest.raises(IndexError):
            ours[key(tensor)]
        return
    found = ours[key(tensor)]
    assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), items
    shape = expected.shape[rng.randint(0, expected.ndim) :]
    new = -np.arange(shape.numel(), dtype=np.float32).reshape(shape) - 1
    theirs[key(torch.tensor)] = torch.tensor(new)
    ours[key(tensor)] = tensor(np.asarray(new))
    assert ours.tolist() == theirs.tolist(), items
    assert found.tolist() == expected.tolist(), f"only one of the two is a view: {items}"


def test_local_subscripts_follow_pytorch():
    for seed in range(600):
        check_random_subscript(seed, flow.tensor)


@pytest.mark.mpi
def test_global_subscripts_follow_pytorch():
    for placement in placements():
        rng = random.Random(WORLD)

        def tensor(array, rng=rng, placement=placement):
            return make(array, rng.choice(sbps(array.ndim, placement)), placement)

        for seed in range(60):
            check_random_subscript(1000 * WORLD + seed, tensor)


@pytest.mark.mpi
def test_writes_into_a_slice_of_a_split_vector():
    assigned, zeroed = make([1.0] * 4, S(0)), make([1.0] * 4, S(0))
    assigned[1:3] = 0
    zeroed[1:3].zero_()
    assert assigned.tolist() == zeroed.tolist() == [1, 0, 0, 1]
    assert assigned.sbp == zeroed.sbp == (S(0),)


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, S(0), S(1)], ids=str)
@pytest.mark.parametrize("recorded", [False, True])
def test_writes_leave_the_target_where_it_is(sbp, recorded):
    x = make(VALUES, sbp, requires_grad=recorded).clone()
    piece = x.detach().to_local()
    row, ids = make([7.0, 8.0, 9.0], B), make([4, 0], B)
    with transfers() as moved:
        x[1:3] = row
        x[3] = 20
        x[x > 12] = -1
        x[ids, [0]] = 5
        x.index_add_(0, ids, row.expand(2, 3))
    assert not moved
    assert x.tolist() == [[12, 9, 11], [7, 8, 9], [7, 8, 9], [-1] * 3, [12, 7, 8]]
    assert piece.tolist() == x.to_local().tolist()


def test_local_writes_allocate_nothing_like_the_target():
    x, row, mask = flow.zeros(1000, 1000), flow.ones(1000), flow.arange(1000) == 3
    tracemalloc.start()
    x[5], x[7:9], x[mask], x[[1, 2]] = row, 2, 3, row
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.sum().item() == 10_000
    assert peak < 400_000


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, P, S(0), S(1)], ids=str)
def test_the_last_of_repeated_writes_stays(sbp):
    x, y = make(VALUES, sbp), make(VALUES, sbp)
    ids, source = make([4, 0, -1, 0, 4], S(0)), make(-VALUES, S(0))
    x[ids] = source
    y.scatter_(0, (ids % 5)[:, None].expand(5, 3), source)
    assert x.tolist() == y.tolist() == [[-9, -10, -11], *VALUES[1:4].tolist(), [-12, -13, -14]]


def test_repeated_writes_do_not_rely_on_the_order_of_a_device(monkeypatch):
    class Unordered(np.ndarray):
        def __setitem__(self, key, value):
            super().__setitem__(tuple(index[::-1] for index in key), value[::-1])

    x, ids, source = flow.zeros(3), flow.tensor([2, 0, -1, 0]), flow.tensor([1.0, 2.0, 3.0, 4.0])
    x._data = x._data.view(Unordered)
    with monkeypatch.context() as patch:
        patch.setattr(cpu_backend, "on_host", False)
        x[ids] = source
    assert x.tolist() == [4, 0, 3]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: x.gather(0, ids[:, None].expand(-1, 3)),
        lambda x, ids: F.embedding(ids, x),
    ],
)
@pytest.mark.parametrize(("sbp", "expected"), [(S(0), P), (S(1), S(1))], ids=str)
def test_a_lookup_and_its_gradient_move_nothing(lookup, sbp, expected):
    x = make(VALUES, sbp, requires_grad=True)
    with transfers() as moved:
        result = lookup(x, make([4, 0, 4], B))
        result.backward(make(np.ones((3, 3), np.float32), B))
    assert not moved
    assert result.sbp == (expected,)
    assert x.grad.tolist() == [[count] * 3 for count in (1, 0, 0, 0, 2)]


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [S(0), S(1)], ids=str)
@pytest.mark.parametrize("grad_sbp", [B, P, S(0), S(1)], ids=str)
def test_a_split_table_never_moves(sbp, grad_sbp):
    table = make(np.ones((500, 4), np.float32), sbp, requires_grad=True)
    with transfers() as moved:
        rows = F.embedding(make([499, 0, 7, 7], S(0)), table, padding_idx=0)
        rows.backward(make(np.ones((4, 4), np.float32), grad_sbp))
    assert all(transfer.nbytes <= 64 for transfer in moved)
    assert table.grad.sum(1)[[0, 7, 499]].tolist() == [0, 8, 4]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, ids: x[ids], -6),
        (lambda x, ids: x.__setitem__(ids, 0), 5),
        (lambda x, ids: x.index_select(0, ids), -1),
        (lambda x, ids: x.index_add_(0, ids, x[:3]), -1),
        (lambda x, ids: x.index_copy_(0, ids, x[:3]), 5),
        (lambda x, ids: x.index_fill_(0, ids, 0), -6),
        (lambda x, ids: x.gather(0, ids[None]), -1),
        (lambda x, ids: x.take_along_dim(ids[None], 0), 5),
        (lambda x, ids: x.scatter_(0, ids[None], 0), -1),
        (lambda x, ids: x.scatter_add_(0, ids[None], x), 5),
        (lambda x, ids: F.one_hot(ids, 5), 5),
        (lambda x, ids: F.embedding(ids, x), -1),
    ],
)
def test_an_index_out_of_range_raises_on_every_rank(function, bad):
    for placement in placements():
        for entry in (S(0), P):
            sbp = (entry,) * placement.ranks.ndim
            x = make(VALUES, sbp, placement)
            with pytest.raises(IndexError, match=f" {bad} is out of"):
                function(x, make([0, 1, bad], sbp, placement))
            assert x.tolist() == VALUES.tolist()


@pytest.mark.mpi
def test_a_lookup_keeps_the_sign_of_zero():
    x = make([0.0, -0.0, 1.0, -0.0], S(0))
    assert np.signbit(x[[3, 0, 1]].numpy()).tolist() == [True, False, True]
    assert np.signbit(x[:2].numpy()).tolist() == [False, True]


def test_an_array_of_bytes_is_a_mask():
    x = flow.zeros(3)
    x[np.array([0, 0, 1], np.uint8)] = 5
    assert x.tolist() == [0, 0, 5]


def test_an_empty_index_fits_any_tensor():
    x, index = flow.tensor(VALUES), flow.zeros(0, dtype=flow.int64)
    assert x.gather(1, index).shape == (0,)
    assert x.scatter(1, index, 7).tolist() == VALUES.tolist()


@pytest.mark.mpi
def test_a_partial_gradient_is_added_up_before_it_is_spread():
    x, ids = make(np.ones((500, 2), np.float32), S(0), requires_grad=True), make([[499, 7]], B)
    for result in (x[ids[0]], x.gather(0, ids), x[7:9]):
        with transfers() as moved:
            result.backward(make(np.ones(result.shape, np.float32), P))
        assert all(transfer.nbytes <= 16 for transfer in moved)
    assert x.grad[7].tolist() == [2, 3]


@pytest.mark.mpi
def test_membership():
    x = make(VALUES, S(0))
    assert 14 in x
    assert 15 not in x


@pytest.mark.mpi
def test_a_local_tensor_neither_indexes_nor_fills_a_global_one():
    x = make(VALUES, S(0))
    with pytest.raises(RuntimeError, match="local and global"):
        x[flow.tensor([0])]
    with pytest.raises(RuntimeError, match="local and global"):
        x[0] = flow.ones(3)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x: x[5], IndexError, "index 5"),
        (lambda m, x: x[0, 0, 0], IndexError, "too many"),
        (lambda m, x: x[::-1], ValueError, "flip"),
        (lambda m, x: x[1.0], IndexError, "not an index"),
        (lambda m, x: x[x], IndexError, "float32"),
        (lambda m, x: x[x[0] > 0], IndexError, "mask"),
        (lambda m, x: x[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
        (lambda m, x: x.__setitem__(0, x), RuntimeError, "broadcast"),
        (lambda m, x: x.__setitem__(x > 12, x[0]), RuntimeError, "broadcast"),
        (lambda m, x: x.__setitem__([0], x[:1].long()), RuntimeError, "int64"),
        (lambda m, x: x.__setitem__(0, "a"), TypeError, "str"),
        (lambda m, x: x.byte().__setitem__(0, 300), RuntimeError, "overflow"),
        (lambda m, x: x.requires_grad_().__setitem__(0, 1), RuntimeError, "leaf"),
        (lambda m, x: x.gather(0, x[0].long()), RuntimeError, "as many dimensions"),
        (lambda m, x: x.gather(0, x), RuntimeError, "int64"),
        (lambda m, x: x.scatter(0, x.long() * 0, x[1:]), RuntimeError, "source"),
        (lambda m, x: x.index_select(0, x.long()), IndexError, "vector"),
        (lambda m, x: x.index_add(0, m.tensor([0]), x), RuntimeError, "shape"),
        (lambda m, x: x.masked_select(x), RuntimeError, "bool"),
        (lambda m, x: x.masked_scatter(x > 0, x[0]), RuntimeError, "only 3"),
        (lambda m, x: m.nn.functional.embedding(x, x), RuntimeError, "int64"),
    ],
)
def test_bad_input_raises_what_pytorch_raises(function, error, message):
    with pytest.raises(error):
        function(torch, torch.tensor(VALUES))
    with pytest.raises(error, match=message):
        function(flow, flow.tensor(VALUES))
