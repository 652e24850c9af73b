"""Views and shape ops: what shares memory, what moves, and what is refused."""

import random

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import WORLD, B, P, S, make, placements, sbps, transfers

F = flow.nn.functional
VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)


def random_view(rng, shape):
    """A function that takes some view of a tensor of `shape`, or raises if there is none."""
    if not shape:
        return lambda x: x[None]
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start, step = rng.randrange(shape[dim]), rng.randint(1, 2)
    choices = [
        lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
        lambda x: x.select(dim, start),
        lambda x: x.transpose(dim, other),
        lambda x: x.unsqueeze(dim),
        lambda x: x.squeeze(),
        lambda x: x.view(-1),
        lambda x: x.reshape(step, -1),
        lambda x: x.narrow(dim, start, 1),
        lambda x: x.diagonal(0, dim, other),
    ]
    return rng.choice(choices)


def random_write(rng, shape):
    """A function that writes into a tensor of `shape`, perhaps with the 0-d tensor `w`."""
    row = rng.randrange(shape[0]) if shape else ...
    choices = [
        lambda x, w: x.add_(w),
        lambda x, w: x.mul_(2),
        lambda x, w: x.__setitem__(row, w),
        lambda x, w: x.__setitem__(row, -3),
        lambda x, w: x.__setitem__([row] if shape else None, w),
        lambda x, w: x.__setitem__(x > 9, 1),
    ]
    return rng.choice(choices)


def check_random_program(seed, tensor, needs_grad):
    rng = random.Random(seed)
    weights = np.array(0.5, np.float32)
    theirs = [torch.tensor(each, requires_grad=needs_grad) for each in (VALUES, weights)]
    ours = [tensor(each).requires_grad_(needs_grad) for each in (VALUES, weights)]
    pairs = [(theirs[0].clone(), ours[0].clone())]
    for _ in range(12):
        expected, found = rng.choice(pairs)
        if rng.random() < 0.4:
            change = random_write(rng, expected.shape)
            change(expected, theirs[1])
            change(found, ours[1])
            continue
        view = random_view(rng, expected.shape)
        try:
            pairs.append((view(expected), None))
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                view(found)
        else:
            pairs[-1] = pairs[-1][0], view(found)
    for expected, found in pairs:
        assert found.tolist() == expected.tolist(), seed
    if needs_grad:
        for side, leaves in enumerate((theirs, ours)):
            sum(((pair[side] ** 2).sum() for pair in pairs), leaves[1]).backward()
        for expected, found in zip(theirs, ours, strict=True):
            np.testing.assert_allclose(found.grad.numpy(), expected.grad, 1e-5, err_msg=str(seed))


def test_local_views_and_writes_follow_pytorch():
    for seed in range(100):
        check_random_program(seed, flow.tensor, needs_grad=seed % 2 == 0)


@pytest.mark.mpi
def test_global_views_and_writes_follow_pytorch():
    for placement in placements():
        for seed in range(24):
            rng = random.Random(seed)

            def tensor(array, rng=rng, placement=placement):
                return make(array, rng.choice(sbps(array.ndim, placement)), placement)

            check_random_program(1000 * WORLD + seed, tensor, needs_grad=seed % 2 == 0)


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, P, S(0), S(1)], ids=str)
def test_pieces_are_views(sbp):
    x = make(VALUES, sbp)
    top, bottom = x.chunk(2)
    rows = list(x)
    bottom.zero_()
    rows[0].fill_(7)
    x[1] = -1
    assert top.tolist() == [[7] * 4, [-1] * 4, [8, 9, 10, 11]]
    assert x.tolist() == top.tolist() + [[0] * 4] * 3 == [row.tolist() for row in rows]
    assert x.sbp == (sbp,)


@pytest.mark.mpi
def test_a_piece_follows_a_later_write_in_backward():
    x, w = make(VALUES, S(0), requires_grad=True), make(3.0, B, requires_grad=True)
    y = x.clone()
    last = y.unbind()[-1]
    y.mul_(w)
    last.sum().backward()
    assert x.grad.tolist() == [[0] * 4] * 5 + [[3] * 4]
    assert w.grad.item() == VALUES[-1].sum()


@pytest.mark.mpi
def test_views_outlive_a_change_of_shape_in_place():
    x = make(VALUES, S(0))
    earlier = x[1:3]
    assert x.t_() is x
    assert (x.shape, x.sbp) == ((4, 6), (S(1),))
    x.zero_()
    assert earlier.tolist() == [[0] * 4] * 2
    earlier.fill_(1)
    assert x.tolist() == [[0, 1, 1, 0, 0, 0]] * 4


def test_a_leaf_changes_shape_only_without_grad():
    x = flow.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        x.t_()
    earlier = (x * x).sum()
    with flow.no_grad():
        x.t_()
    (x * 2).sum().backward()
    assert x.is_leaf
    assert x.grad.tolist() == [[2, 2]] * 3
    with pytest.raises(RuntimeError, match="inplace"):
        earlier.backward()


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("shape", "sbp", "function", "expected"),
    [
        ((5, 6), S(0), lambda x: x.view(5, 2, 3), S(0)),
        ((5, 12, 2), S(1), lambda x: x.flatten(1), S(1)),
        ((1, 6), S(0), lambda x: x.view(1, 2, 3), S(0)),
        ((1, 6), S(0), lambda x: flow.stack([x, x]), S(1)),
        ((1, 1, 6), S(1), lambda x: x.squeeze(0), S(0)),
        ((0, 5), S(1), lambda x: x.unsqueeze(0), S(2)),
        ((5, 1), S(0), lambda x: x.expand(2, 5, 3), S(1)),
        ((5, 6), S(0), lambda x: x.T, S(1)),
        ((5, 6), S(0), lambda x: x[:, 1:3], S(0)),
        ((5, 6), S(1), lambda x: x[None, 2, 0:99], S(1)),
        ((5, 6), S(0), lambda x: flow.cat(x.chunk(3, 1), 1), S(0)),
        ((5, 6), S(0), lambda x: x.repeat(2, 1, 2), S(1)),
        ((5, 6), S(0), lambda x: x.flip(1).roll(2, 1), S(0)),
        ((5, 6), S(1), lambda x: x.tril().triu(-2), S(1)),
        ((5, 6), S(0), lambda x: F.pad(x, (1, -1, 0, 0), value=2), S(0)),
        ((5, 6), P, lambda x: flow.cat([x[1:].T, x[:1].T], 1), P),
    ],
)
def test_untouched_dimensions_keep_their_split(shape, sbp, function, expected):
    x = make(np.ones(shape, np.float32), sbp, requires_grad=sbp is not P)
    with transfers() as moved:
        result = function(x)
        if x.requires_grad:
            result.sum().backward()
    assert result.sbp == (expected,)
    assert not moved


@pytest.mark.mpi
def test_cutting_a_split_dimension_moves_little():
    x = make(np.ones((40, 3), np.float32), S(0))
    with transfers() as moved:
        row = x[17]
    assert row.sbp == (B,)
    assert [transfer.nbytes for transfer in moved] == [12] * (WORLD > 1)
    with transfers() as moved:
        x.unbind()
    assert len(moved) <= 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x: x.T.view(-1), RuntimeError, "reshape"),
        (lambda m, x: x.view(5, -1), RuntimeError, "24 elements"),
        (lambda m, x: x.unflatten(0, (4, -1)), RuntimeError, "multiply"),
        (lambda m, x: x.flatten(1, 0), RuntimeError, "comes after"),
        (lambda m, x: x.expand(6, 8), RuntimeError, "cannot be expanded"),
        (lambda m, x: x.permute(0, 0), RuntimeError, "once"),
        (lambda m, x: x.transpose(0, 2), IndexError, "dimension 2"),
        (lambda m, x: x.unsqueeze(3), IndexError, "dimension 3"),
        (lambda m, x: x[None].t(), RuntimeError, "transpose"),
        (lambda m, x: x.movedim((0, 1), (0,)), RuntimeError, "same number"),
        (lambda m, x: x.narrow(0, 4, 3), RuntimeError, "length of 3"),
        (lambda m, x: x.narrow(0, 7, 0), IndexError, "index 7"),
        (lambda m, x: x.select(1, -5), IndexError, "index -5"),
        (lambda m, x: m.cat([x, x.T]), RuntimeError, "tensor 1"),
        (lambda m, x: m.cat([]), ValueError, "non-empty"),
        (lambda m, x: m.cat(x), TypeError, "list or tuple"),
        (lambda m, x: m.stack([x, x[1:]]), RuntimeError, "equal size"),
        (lambda m, x: x.split([2, 3]), RuntimeError, "size 6"),
        (lambda m, x: x.split(0), RuntimeError, "size 6"),
        (lambda m, x: x.chunk(0), RuntimeError, "greater than 0"),
        (lambda m, x: x.hsplit(3), RuntimeError, "divisible"),
        (lambda m, x: iter(x[0, 0]), TypeError, "0-d"),
        (lambda m, x: x.repeat(2), RuntimeError, "at least 2"),
        (lambda m, x: x.repeat_interleave(m.tensor([1, 2]), 0), RuntimeError, "6 positions"),
        (lambda m, x: x.repeat_interleave(-1), RuntimeError, "negative"),
        (lambda m, x: x.flip(0, -2), RuntimeError, "more than once"),
        (lambda m, x: x.roll((1, 2), 0), RuntimeError, "same length"),
        (lambda m, x: x[0].tril(), RuntimeError, "fewer than 2"),
        (lambda m, x: x.diagonal(0, 1, -1), RuntimeError, "same"),
        (lambda m, x: m.nn.functional.pad(x, (1,)), RuntimeError, "pairs"),
        (lambda m, x: m.nn.functional.pad(x, (-3, -2)), RuntimeError, "removes more"),
        (lambda m, x: m.nn.functional.pad(x, (4, 0), "reflect"), RuntimeError, "size 4"),
        (lambda m, x: x[:, :1].expand(6, 2).zero_().add_(1), RuntimeError, "memory location"),
    ],
)
def test_bad_input_raises_what_pytorch_raises(function, error, message):
    with pytest.raises(error):
        function(torch, torch.tensor(VALUES))
    with pytest.raises(error, match=message):
        function(flow, flow.tensor(VALUES))
