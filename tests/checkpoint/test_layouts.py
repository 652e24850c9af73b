"""Saving on one layout and loading on another."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._layout import dtypes
from distrt.checkpoint import _grid
from tests.checkpoint.support import (
    PLAIN,
    Holder,
    exactly,
    from_all_ranks,
    peak_of,
    read_members,
    shard_files,
    warnings_of,
)
from tests.cuda.conftest import cuda  # noqa: F401
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements, sbps, transfers

pytestmark = pytest.mark.mpi

MIB = 1 << 20


def layouts(ndim, device="cpu"):
    """None stands for a local tensor."""
    meshes = [*placements(device), flow.placement(device, [WORLD - 1])]
    return [None, *((mesh, sbp) for mesh in meshes for sbp in sbps(ndim, mesh))]


def tensor_in(layout, array, device="cpu"):
    if layout is None:
        return flow.from_numpy(array.copy()).to(device)
    return make(array, layout[1], layout[0])


def stored_bytes(folder):
    return sum(path.stat().st_size for path in shard_files(folder))


def check_every_pair(folder, array, saved_on="cpu", loaded_on="cpu"):
    sources = layouts(array.ndim, saved_on)
    flow.checkpoint.save(folder, dict(enumerate(tensor_in(x, array, saved_on) for x in sources)))
    assert stored_bytes(folder) == len(sources) * array.nbytes
    for layout in layouts(array.ndim, loaded_on):
        targets = [tensor_in(layout, np.full_like(array, 9), loaded_on) for _ in sources]
        specs = [target._spec for target in targets]
        with transfers() as moved:
            flow.checkpoint.load(folder, dict(enumerate(targets)))
        assert not moved
        assert [target._spec for target in targets] == specs
        np.testing.assert_array_equal(flow.stack(targets).numpy(), [array] * len(sources))


@pytest.mark.parametrize("shape", [(5, 3), (1, 2), (), (0, 3)])
def test_every_layout_loads_into_every_other(folder, shape):
    check_every_pair(folder, np.arange(1, 1 + np.prod(shape), dtype="f4").reshape(shape))


def test_shards_of_many_blocks_load_into_every_layout(folder, monkeypatch):
    monkeypatch.setattr(_grid.make_grid, "__defaults__", (_grid.HOST, 12))
    check_every_pair(folder, np.arange(35, dtype="f4").reshape(5, 7))
    assert len(read_members(folder)["tensors"]["0"]["blocks"]) == 15


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=" to ".join)
def test_loading_on_another_device(folder, cuda, devices):  # noqa: F811
    check_every_pair(folder, np.arange(6, dtype="f4").reshape(3, 2), *devices)


def test_every_dtype_and_memory_order(folder):
    array = np.arange(15).reshape(5, 3) % 7
    saved = {t._name: make(array.astype(t._numpy), S(0)).T for t in dtypes.ALL}
    flow.checkpoint.save(
        folder, saved | {"cast": saved["bfloat16"], "wide": make([[1.0]], B).expand(2, 3)}
    )
    zeros = np.zeros((3, 10))
    bases = {t._name: make(zeros.astype(t._numpy), S(0)) for t in dtypes.ALL}
    state = {name: base[:, ::2] for name, base in bases.items()}
    state |= {"cast": flow.zeros(3, 5, dtype=flow.float16), "wide": flow.zeros(2, 3)}
    flow.checkpoint.load(folder, state)
    for name, base in bases.items():
        assert base[:, ::2].tolist() == saved[name].tolist()
        assert not base[:, 1::2].any()
    assert state["cast"].tolist() == array.T.tolist()
    assert state["wide"].tolist() == [[1] * 3] * 2


def test_views_that_had_to_move_are_read_fresh_and_written_back(folder):
    base = make(np.zeros(6), S(0))
    view = base[1:4]
    base += 2
    flow.checkpoint.save(folder, {"view": view})
    base.zero_()
    flow.checkpoint.load(folder, {"view": view})
    assert base.tolist() == [0, 2, 2, 2, 0, 0]


def test_replicas_share_the_writing_and_ties_are_stored_once(folder):
    tensors = {index: make(np.full(8, index), B) for index in range(2 * WORLD)}
    flow.checkpoint.save(folder, tensors | {"tied": tensors[1].detach()})
    assert [path.stat().st_size for path in shard_files(folder)] == [2 * 64] * WORLD
    assert flow.checkpoint.load(folder, {"tied": make(np.zeros(8), S(0))})["tied"].sum() == 8


def test_ranks_without_a_shard_do_not_take_different_tensors_for_tied(folder):
    last = flow.placement("cpu", [WORLD - 1])
    flow.checkpoint.save(folder, {"a": make([1.0], B, last), "b": make([2.0], B, last)})
    loaded = flow.checkpoint.load(folder, {"a": flow.zeros(1), "b": flow.zeros(1)})
    assert (loaded["a"].item(), loaded["b"].item()) == (1, 2)


def test_plain_values_and_local_tensors_are_those_of_rank_0(folder):
    saved = PLAIN | {"rank": RANK, "local": flow.full((2,), RANK + 5), "alike": flow.ones(2)}
    with warnings_of(["differ in 'local', 'rank', and a load"] * (WORLD > 1)):
        flow.checkpoint.save(folder, saved)
    state = {"rank": -1, "local": flow.zeros(2)}
    assert flow.checkpoint.load(folder, state) is state
    assert (state.pop("rank"), state.pop("local").tolist()) == (0, [5, 5])
    assert exactly(state) == exactly(PLAIN)


def test_tensors_that_the_program_lacks_are_made_as_they_were_saved(folder):
    saved = {"s": make(np.ones((2, 5)), S(1)), "p": make([3.0], P), "local": flow.arange(3)}
    flow.checkpoint.save(folder, {"both": [Holder(**saved), 1], "other": flow.ones(1)})
    holder = Holder(s=None)
    assert flow.checkpoint.load(folder, {"both": [holder, 0]}) == {"both": [holder, 1]}
    assert exactly(holder.values) == exactly(saved)
    assert [holder.values[name].sbp for name in "sp"] == [(S(1),), (B,)]
    assert holder.values["local"].is_local


def test_entries_that_share_memory_only_now_get_their_own_values(folder):
    flow.checkpoint.save(folder, {"holder": Holder(a=make([1.0], B), b=make([2.0], B))})
    holder = Holder(**dict.fromkeys("ab", make([0.0], B)))
    flow.checkpoint.load(folder, {"holder": holder})
    assert [value.item() for value in holder.values.values()] == [1, 2]


def test_a_rank_reads_only_its_blocks(folder):
    rows = flow.ones(2 * WORLD, 100, placement=everywhere(), sbp=S(0))
    flow.checkpoint.save(folder, {"rows": rows, "unused": rows + 1})
    with mock.patch("os.preadv", wraps=os.preadv) as reads:
        flow.checkpoint.load(folder, {"rows": rows})
    # After the index, one block to verify it and again to fill.
    assert [len(call.args[1][0]) for call in reads.call_args_list[1:]] == [800, 800]


@pytest.mark.parametrize("seeds", ["alike", "apart"])
def test_random_numbers_go_on(folder, seeds):
    def draws():
        return flow.rand(2).tolist(), flow.rand(5, placement=everywhere(), sbp=S(0)).tolist()

    flow.manual_seed(3 + RANK * (seeds == "apart"))
    for _ in ("before any draw", "after some"):
        flow.checkpoint.save(folder, {})
        expected = draws()
        flow.manual_seed(99)
        flow.checkpoint.load(folder, {})
        assert draws() == expected
    assert len(set(map(str, from_all_ranks(expected)))) == (WORLD if seeds == "apart" else 1)


def test_memory_stays_within_the_shards_and_a_buffer(folder):
    def training(sbp):
        model = flow.nn.Module()
        model.w = flow.nn.Parameter(flow.ones(2048, 2048 * WORLD, placement=everywhere(), sbp=sbp))
        return {"model": model, "optimizer": flow.optim.SGD(model.parameters(), momentum=0.5)}

    saved, loaded, shard = training(S(0)), training(S(1)), 16 * MIB
    saved["model"].w.sum().backward()
    saved["optimizer"].step()
    assert peak_of(lambda: flow.checkpoint.save(folder, saved)) < MIB
    assert peak_of(lambda: flow.checkpoint.load(folder, loaded)) < shard + 5 * MIB
    assert peak_of(lambda: flow.checkpoint.load(folder, loaded)) < 5 * MIB
    momentum = loaded["optimizer"].state[loaded["model"].w]["momentum_buffer"]
    assert (momentum.sbp, momentum.min().item(), momentum.max().item()) == ((S(1),), 1, 1)
    addends = flow.ones(2048, 4096, placement=everywhere(), sbp=P)
    assert peak_of(lambda: flow.checkpoint.save(folder, {"sum": addends})) < 24 * MIB


@pytest.mark.parametrize("shape", [(3, 2**21), (2**12, 2**12, 5), (7,), (1, 2**33)])
def test_no_block_is_over_4_mib(shape):
    for mesh in placements():
        for sbp in itertools.islice(sbps(len(shape), mesh), 8):
            grid = _grid.make_grid(
                shape, 4, make(np.zeros((1,) * len(shape)), sbp, mesh)._spec.layout
            )
            sizes = [4 * np.prod([len(part) for part in box]) for _, box in grid.blocks()]
            assert max(sizes) <= 4 * MIB
            assert sum(sizes) == 4 * np.prod(shape)
