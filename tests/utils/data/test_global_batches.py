"""Loaders with a placement."""

import collections
import contextlib
import dataclasses
import gc
import weakref

import numpy as np
import pytest

import distrt as flow
from distrt.utils import data
from distrt.utils.data import DataLoader
from tests.layouts import RANK, WORLD, B, P, S, everywhere, placements, sbps, transfers
from tests.utils.data.samples import Computed, Stream, lists, seeded, with_draws  # noqa: F401

pytestmark = pytest.mark.mpi
several = pytest.mark.mpi(min_size=2)
GRID = np.arange(7 * 3.0).reshape(7, 3)
Pair = collections.namedtuple("Pair", "index name")


def test_the_mean_of_ten_samples_has_no_padding():
    batches = list(DataLoader(range(10), 4, shuffle=True, placement=everywhere()))
    assert [batch.shape[0] for batch in batches] == [4, 4, 2]
    assert sum(batch.sum().item() for batch in batches) / 10 == 4.5


def test_a_rank_loads_only_what_it_holds_and_no_data_moves():
    for placement in placements():
        for sbp in (sbp for sbp in sbps(2, placement) if P not in sbp):
            dataset = Computed(7, lambda index: (GRID[index], index))
            with transfers() as moved:
                batches = list(DataLoader(dataset, 6, placement=placement, sbp=sbp))
            assert moved == []
            rows, labels = zip(*batches, strict=True)
            assert lists(rows) == [GRID[:6].tolist(), GRID[6:].tolist()]
            assert lists(labels) == [[0, 1, 2, 3, 4, 5], [6]]
            first, second = (batch.to_local().tolist() for batch in labels)
            # A rank that holds only a part of the first batch also reads the common sample.
            assert dataset.loaded == first + [0] * (0 < len(first) < 6) + second
            assert rows[1].sbp == sbp and rows[1].placement == placement
            assert labels[1].sbp == tuple(B if entry == S(1) else entry for entry in sbp)


@pytest.mark.parametrize("shuffle", [True, False])
def test_order_and_draws_are_those_of_one_rank_with_rank_0s_seed(shuffle):
    options = {"shuffle": True} if shuffle else {"sampler": data.RandomSampler("abcde", True)}
    alone = DataLoader(Computed(5, with_draws), 3, **options)
    expected = [lists(alone), lists(alone)]
    flow.manual_seed(RANK)
    before = flow.get_rng_state().tolist()
    loader = DataLoader(Computed(5, with_draws), 3, placement=placements()[-1], **options)
    assert [lists(loader), lists(loader)] == expected
    assert flow.get_rng_state().tolist() == before


def test_a_rank_without_samples_has_the_structure_and_empty_fields():
    @dataclasses.dataclass
    class Batch:
        fields: dict
        note: object

    dataset = Computed(1, lambda i: {"x": np.ones((2, 0), "f2"), "pair": Pair(i, "a")})
    (batch,) = DataLoader(
        dataset,
        4,
        collate_fn=lambda samples: Batch(data.default_collate(samples), len(samples)),
        placement=everywhere(),
    )
    x, pair = batch.fields["x"], batch.fields["pair"]
    assert (x.shape, x.dtype, x.to_local().shape[0]) == ((1, 2, 0), flow.float16, RANK == 0)
    assert type(pair) is Pair and pair.index.tolist() == [0]
    assert (list(pair.name), batch.note) == ((["a"], 1) if RANK == 0 else ([], None))
    ((first, second),) = DataLoader([("a", "b")], 4, placement=everywhere())
    assert (first, second) == ((("a",), ("b",)) if RANK == 0 else ((), ()))


def test_pieces_of_any_length_are_joined():
    for placement in placements():
        dataset = Computed(3, lambda index: flow.full((2 * index,), index))
        (batch,) = DataLoader(dataset, 3, collate_fn=flow.cat, placement=placement)
        assert batch.tolist() == [1, 1, 2, 2, 2, 2]


def test_replicas_that_differ_take_the_first_ranks_values():
    (batch,) = DataLoader([RANK, RANK], 2, placement=everywhere(), sbp=B)
    assert batch.to_local().tolist() == [0, 0]


@several
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["list", "tensors", "computed"])
def test_datasets_that_differ_between_ranks_warn_once_an_epoch(kind, workers):
    order = np.roll(np.arange(16), RANK == WORLD - 1)
    dataset = {
        "list": order.tolist(),
        "tensors": data.TensorDataset(flow.tensor(order)),
        "computed": Computed(16, lambda index: (order[index], np.random.rand())),
    }[kind]
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=workers, placement=everywhere())
    with pytest.warns(UserWarning, match=f"datasets differ: ranks 0 and {WORLD - 1}") as caught:
        assert len([*loader, *loader]) == 8
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__] * 2


@pytest.mark.filterwarnings("error:.*datasets differ")
def test_random_samples_are_not_taken_for_datasets_that_differ():
    own = np.random.default_rng(RANK)
    for make in (with_draws, lambda index: own.random()):
        dataset = data.Subset(Computed(8, make), range(1, 7))
        assert len(list(DataLoader(dataset, 4, placement=everywhere()))) == 2


def test_whole_batches_are_split_and_do_not_share_the_datasets_memory():
    dataset = [(GRID.copy(), flow.tensor(5))]
    ((rows, number),) = DataLoader(dataset, None, placement=everywhere())
    assert (rows.sbp, number.sbp, number.item()) == ((S(0),), (B,), 5)
    assert rows.add_(1).tolist() == (dataset[0][0] + 1).tolist()


def test_a_stream_is_shared_out():
    def collate(samples):
        with_draws(np.random.rand(len(samples)).size)
        return data.default_collate(samples)

    expected = lists(DataLoader(Stream(5, with_draws), 4))
    for options in ({}, {"collate_fn": collate}):
        loader = DataLoader(Stream(5, with_draws), 4, placement=placements()[-1], **options)
        found = lists(loader)
        assert found[0] == expected[0] and len(found) == 2 and found[1][0][0] == 4


def test_an_error_in_one_ranks_dataset_reaches_all_and_the_epoch_goes_on():
    def make(index):
        if index == 3:
            raise KeyError("no such record")
        return index

    batches = iter(DataLoader(Computed(6, make), 4, placement=everywhere()))
    with pytest.raises(KeyError, match="no such record"):
        next(batches)
    assert lists(batches) == [[4, 5]]


def test_an_iteration_that_failed_is_freed_at_once_and_so_are_its_workers():
    batches = iter(DataLoader(Computed(1, lambda index: 1 // index), placement=everywhere()))
    alive = weakref.ref(batches)
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError, RuntimeError):
            next(batches)
        del batches
        assert alive() is None
    finally:
        gc.enable()


@several
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": [np.ones(1), np.ones(2)]}, r"shape \(1, 1\) on rank 0 and \(1, 2\) on rank 1"),
        (
            {"dataset": [(1,), (1.0,)]},
            r"batch\[0\] is a tensor of int64 on rank 0 and a tensor of f",
        ),
        ({"dataset": [{"a": 1}, {"b": 1}]}, r"a dict of \['a'\] on rank 0"),
        ({"dataset": [1, "a"]}, "a value without tensors on rank 1"),
        ({"dataset": range(2 + RANK)}, "number of samples is 2 on rank 0 and 3 on rank 1"),
        ({"dataset": data.Subset("ab", [RANK > 0])}, "Seed all ranks alike"),
        ({"dataset": Stream(2, lambda i: i + RANK)}, "rank 1 has other samples"),
        ({"sampler": [RANK % 2]}, "rank 1 has other samples"),
        ({"sampler": [0] * (2 if RANK else 4)}, "rank 1 has 0 samples"),
        ({"collate_fn": lambda samples: flow.tensor(sum(samples))}, "has no dimension 0"),
        ({"dataset": [flow.ones(1)] * 2, "collate_fn": list}, "a tensor of a single sample"),
    ],
)
def test_differences_raise_on_every_rank(options, message):
    defaults = {"dataset": range(2), "batch_size": 2, "placement": everywhere()}
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader(**defaults | options))


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (lambda rows: flow.tensor(np.stack(rows, 1)), "has the shape"),
        (lambda rows: flow.ones(4), "has the shape"),
        (lambda rows: [flow.tensor(row) for row in rows], "a tensor of a single sample"),
        (lambda rows: flow.arange(len(rows)).repeat_interleave(2), "depend on the other samples"),
        (lambda rows: flow.tensor(np.cumsum([0, *map(len, rows)])), "depend on the other samples"),
    ],
)
def test_batches_that_cannot_be_joined_are_refused_unless_collated_whole(collate, message):
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader(GRID[:6], 6, collate_fn=collate, placement=everywhere()))
    (batch,) = DataLoader(GRID[:6], 6, collate_fn=collate, placement=everywhere(), sbp=B)
    assert lists(batch) == lists(collate(GRID[:6]))


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: flow.tensor(np.stack(rows[::-1])),
        lambda rows: flow.tensor(np.concatenate(rows)) + flow.rand(3 * len(rows)),
        lambda rows: flow.tensor(np.concatenate([[row.pop() for _ in "abc"] for row in rows])),
    ],
)
def test_a_collate_fn_may_reorder_draw_and_use_up_its_samples(collate):
    (batch,) = DataLoader(GRID[:6].tolist(), 6, collate_fn=collate, placement=everywhere())
    assert sorted(batch.flatten().long().tolist()) == list(range(18))


def test_a_dataset_may_make_the_batch_itself():
    dataset = Computed(4, None)
    dataset.__getitems__ = lambda indices: [flow.tensor(indices), flow.tensor(indices)]
    (batch,) = DataLoader(dataset, 4, collate_fn=lambda batch: batch, placement=everywhere())
    assert lists(batch) == [[0, 1, 2, 3]] * 2


def test_a_dataset_of_global_tensors_is_refused():
    tensor = flow.ones(WORLD, placement=everywhere(), sbp=S(0))
    for dataset in tensor, data.Subset(data.TensorDataset(tensor), [0]):
        with pytest.raises(ValueError, match="must hold local tensors"):
            DataLoader(dataset, placement=everywhere())
