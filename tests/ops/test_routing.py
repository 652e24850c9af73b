"""Ops that send rows to a split table and back: `grouped_mm`, and indexing with a vector."""

import itertools

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, only_on, placements, sbps

pytestmark = pytest.mark.mpi
F = flow.nn.functional
#: Rows this wide are worth routing even if there are only a few dozen.
WIDE = 512


def numbers(*shape, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def offsets(sizes, placement=None):
    placement = placement or everywhere()
    return make(np.cumsum(sizes, dtype=np.int32), (B,) * placement.ranks.ndim, placement)


def by_group(a, b, sizes):
    """`grouped_mm` in PyTorch's plain ops."""
    *groups, rest = a.split([*sizes, len(a) - sum(sizes)])
    products = [rows @ matrix for rows, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(rest), b.shape[2])])


def check(ours, theirs, arrays, layouts, placement):
    """Compares the result and the gradients. Returns the result, the inputs and the transfers."""
    tensors = [
        make(array, sbp, placement, requires_grad=True)
        for array, sbp in zip(arrays, layouts, strict=True)
    ]
    references = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*references)
    seed = numbers(*expected.shape, seed=9)
    expected.backward(torch.tensor(seed))
    with flow.debug.trace() as trace:
        out = ours(*tensors)
        out.backward(make(seed, tuple(B if each is P else each for each in out.sbp), placement))
    found = [out.detach(), *[each.grad for each in tensors]]
    wanted = [expected.detach(), *[each.grad for each in references]]
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), err_msg=str(layouts))
    return out, tensors, trace.events


@pytest.mark.parametrize("sizes", [[3, 0, 1, 5, 2], [0, 0, 0, 0, 11], [2, 4], [0, 0, 0], [1]])
@pytest.mark.parametrize("placement", placements(), ids=str)
def test_grouped_mm_never_moves_weights_that_are_split_by_group(sizes, placement):
    a, b = numbers(11, 3), numbers(len(sizes), 3, 7, seed=1)
    offs = offsets(sizes, placement)
    stacks = [sbp for sbp in sbps(3, placement) if S(0) in sbp]
    pairs = list(itertools.product(sbps(2, placement), stacks))
    for layouts in pairs[sum(sizes) % 5 :: 1 if len(pairs) < 9 else 7]:
        out, _, events = check(
            lambda a, b: F.grouped_mm(a, b, offs=offs),
            lambda a, b: by_group(a, b, sizes),
            [a, b],
            layouts,
            placement,
        )
        assert out.sbp[layouts[1].index(S(0))] == S(0)
        # Replicas of the weights still add up their gradients.
        of_weights = {event.kind for event in events if event.nbytes == b.nbytes}
        assert of_weights <= ({"all_reduce"} if {B, P} & {*layouts[1]} else set())


def test_grouped_mm_sends_only_the_rows_whose_group_is_elsewhere():
    a, b = make(numbers(4 * WORLD, 3), S(0)), make(numbers(WORLD, 3, 5), S(0))
    with flow.debug.trace() as even:
        F.grouped_mm(a, b, offs=offsets([4] * WORLD))
    assert sum(event.local_nbytes for event in even.events) == 0
    with flow.debug.trace() as uneven:
        F.grouped_mm(a, b, offs=offsets([5, 3, 4, 4][:WORLD] if WORLD > 1 else [4]))
    moved = [(event.kind, event.op, event.local_nbytes) for event in uneven.events]
    there_and_back = [("route", "grouped_mm", width * 4 * (RANK < 2)) for width in (3, 5)]
    assert moved == (there_and_back if WORLD > 1 else [])


def test_grouped_mm_has_second_derivatives():
    sizes, arrays = [3, 0, 6], [numbers(10, 3), numbers(3, 3, 2, seed=1)]

    def penalty(m, out, a, b):
        first, second = m.autograd.grad((out * out).sum(), [a, b], create_graph=True)
        return first.sum() + second.sum()

    check(
        lambda a, b: penalty(flow, F.grouped_mm(a, b, offs=offsets(sizes)), a, b),
        lambda a, b: penalty(torch, by_group(a, b, sizes), a, b),
        arrays,
        [S(0), S(0)],
        everywhere(),
    )


INDEXING = {
    "subscript": lambda x, rows, index: x[index] * rows,
    "index_select": lambda x, rows, index: x.index_select(0, index % len(x)) * rows,
    "index_add": lambda x, rows, index: x.index_add(0, index % len(x), rows),
    "index_add_": lambda x, rows, index: (x * 1).index_add_(0, index % len(x), rows),
    "index_put": lambda x, rows, index: x.index_put((index,), rows, accumulate=True),
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("placement", placements(), ids=str)
@pytest.mark.parametrize(("length", "low", "high"), [(50, -50, 50), (50, 48, 50), (2, 0, 2)])
def test_indexing_sends_only_the_rows_that_it_needs(name, placement, length, low, high):
    index = np.random.default_rng(0).integers(low, high, 61)
    whole = make(index, (B,) * placement.ranks.ndim, placement)
    arrays = [numbers(length, WIDE), numbers(61, WIDE, seed=1)]
    others = [(S(0), B), (B, S(0)), (S(1), S(0))] if placement.ranks.ndim == 2 else []
    for sbp in [(S(0),) * placement.ranks.ndim, *others]:
        out, _, events = check(
            lambda x, rows: INDEXING[name](x, rows, whole),
            lambda x, rows: INDEXING[name](x, rows, torch.tensor(index)),
            arrays,
            [sbp, sbp],
            placement,
        )
        assert out.sbp == sbp
        assert {event.kind for event in events} <= {"route"}


def test_the_last_of_repeated_writes_stays():
    x, rows = numbers(9, WIDE), numbers(61, WIDE, seed=1)
    index = np.random.default_rng(0).integers(-9, 7, 61)
    target = make(x, S(0))
    view = target[:, :2]
    with flow.debug.trace() as trace:
        target[make(index, S(0))] = make(rows, S(0))
    x[index] = rows
    np.testing.assert_array_equal(target.numpy(), x)
    np.testing.assert_array_equal(view.numpy(), x[:, :2])
    assert [event.kind for event in trace.events] == ["all_gather", "route"][: 2 * (WORLD > 1)]


def test_small_tensors_and_embeddings_are_not_routed():
    index, table = make(np.arange(64) % 8, B), make(numbers(8, WIDE), S(0))
    assert make(numbers(8, 4), S(0))[index].sbp == (P,)
    assert F.embedding(index, table).sbp == (P,)
    with flow.debug.trace() as trace:
        table[index.to_global(sbp=S(0))]
    assert "route" not in {event.kind for event in trace.events}


def test_an_index_out_of_bounds_is_an_error_on_every_rank():
    with pytest.raises(IndexError, match="index 63 is out of bounds"):
        make(numbers(63, WIDE), S(0))[make(np.arange(64), S(0))]


@pytest.mark.parametrize("placement", placements(), ids=str)
def test_routing_is_an_implicit_transfer(placement):
    rows, whole = [(entry,) * placement.ranks.ndim for entry in (S(0), B)]
    x, weights = (make(numbers(*shape), rows, placement) for shape in [(64, WIDE), (2, WIDE, 1)])
    with flow.debug.no_implicit_transfers():
        assert P in x[make(np.arange(64), whole, placement)].sbp
        with pytest.raises(flow.debug.ImplicitTransferError, match="grouped_mm would move rows"):
            F.grouped_mm(x, weights, offs=offsets([1, 63], placement))


@only_on(2)
def test_ranks_whose_offsets_differ_get_an_error():
    a, b = make(numbers(4, 3), S(0)), make(numbers(2, 3, 5), S(0))
    with pytest.raises(flow.DivergenceError):
        F.grouped_mm(a, b, offs=offsets([1 + RANK, 3 - RANK]))


class Experts(flow.nn.Module):
    """A top-2 mixture, which sorts its tokens as transformers does."""

    def __init__(self):
        super().__init__()
        self.gate = flow.nn.Linear(WIDE, 5, bias=False)
        self.weight = flow.nn.Parameter(flow.randn(5, WIDE, WIDE) / WIDE**0.5)

    def forward(self, x):
        scores, experts = self.gate(x).softmax(-1).topk(2)
        experts, order = experts.flatten().sort()
        offs = F.one_hot(experts, 5).sum(0).cumsum(0, dtype=flow.int32)
        rows = F.grouped_mm(x[order // 2], self.weight.mT, offs=offs)
        rows = flow.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(-1, 2, WIDE) * scores[..., None]).sum(1).square().mean()


class Step(flow.nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        loss = self.model(x)
        loss.backward()
        return loss


def losses(device, stage=0, is_graph=False):
    """Those of three steps on all ranks' `device`, or with None on local tensors."""
    flow.manual_seed(0)
    model = Experts()
    if device:
        flow.distribute(model, everywhere(device), {"weight": S(0)})
    optimizer = flow.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    if stage:
        flow.nn.parallel.enable_zero(model, optimizer, stage)

    def eager(x):
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        return loss

    step = Step(model, optimizer) if is_graph else eager
    batches = [numbers(48, WIDE, seed=seed) for seed in range(3)]
    inputs = [make(x, S(0), everywhere(device)) if device else flow.tensor(x) for x in batches]
    return [step(x).item() for x in inputs]


@pytest.mark.parametrize(("stage", "is_graph"), [(0, False), (3, False), (2, True), (3, True)])
def test_a_mixture_of_experts_trains_as_on_one_rank(stage, is_graph):
    with flow.debug.trace() as trace:
        found = losses("cpu", stage, is_graph)
    assert found == pytest.approx(losses(None), rel=1e-4)
    large = [event for event in trace.events if event.nbytes >= 48 * WIDE * 4]
    assert {(e.kind, e.op) for e in large if e.kind != "route" and e.op != "distribute"} == set()
