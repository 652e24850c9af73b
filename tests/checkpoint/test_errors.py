"""A bad save or load is one error on every rank, and loses nothing."""

import contextlib
import errno
import fcntl
import os
import re
import resource
from pathlib import Path

import numpy as np
import pytest

import distrt as flow
from distrt.checkpoint import _folder
from tests.checkpoint.support import (
    Holder,
    exactly,
    failing,
    flip_byte,
    names_in,
    number_in,
    numbered,
    on_rank_0,
    same_error,
    shard_files,
)
from tests.checkpoint.training import Step, start, train
from tests.layouts import RANK, WORLD, B, P, S, make

pytestmark = pytest.mark.mpi

LAST = WORLD - 1
several_ranks = pytest.mark.skipif(WORLD == 1, reason="the ranks must differ")


@contextlib.contextmanager
def unchanged(state):
    def snapshot():
        values = {
            key: v.state_dict() if hasattr(v, "state_dict") else v for key, v in state.items()
        }
        return exactly([values, flow.get_rng_state()])

    before = snapshot()
    yield
    assert snapshot() == before


@pytest.mark.parametrize(
    "function, rank, after, file",
    [
        ("write", LAST, 0, r"\.shard"),
        ("fsync", LAST, 0, r"\.shard"),
        ("fsync", 0, 1, "index.json"),
        ("fsync", 0, 2, "index.json"),
        ("replace", 0, 0, "index.json"),
    ],
)
def test_a_failed_write_leaves_the_folder_as_it_was(folder, function, rank, after, file):
    flow.checkpoint.save(folder, numbered(1))
    names = names_in(folder)
    with same_error(OSError, f"No space.*{file}") as caught, failing(function, rank, after):
        flow.checkpoint.save(folder, numbered(2))
    assert caught.value.errno == errno.ENOSPC
    assert (names_in(folder), number_in(folder)) == (names, 1)


def test_a_failure_after_the_rename_keeps_both_sets_of_files_until_the_next_save(folder):
    flow.checkpoint.save(folder, numbered(1))
    with same_error(OSError, "index.json"), failing("fsync", 0, after=3):
        flow.checkpoint.save(folder, numbered(2))
    assert (len(shard_files(folder)), number_in(folder)) == (2 * WORLD, 2)
    flow.checkpoint.save(folder, numbered(3))
    assert (len(names_in(folder)), number_in(folder)) == (WORLD + 1, 3)


def test_a_first_save_that_the_system_cuts_short_leaves_no_folder(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with same_error(OSError, r"too large.*\.shard"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if RANK == LAST else limits)
            flow.checkpoint.save(folder, numbered(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["thesis.tex", "index.json", ".git"])
def test_a_folder_that_is_not_a_checkpoint_is_left_alone(folder, name):
    on_rank_0(lambda: (folder.mkdir(), (folder / name).write_text("{}")))
    assert not flow.checkpoint.exists(folder)
    with same_error(RuntimeError, f"not a checkpoint, and it holds '{name}'"):
        flow.checkpoint.save(folder, numbered(1))
    with same_error(RuntimeError, "it is a file"):
        flow.checkpoint.save(folder / name, numbered(1))
    assert (names_in(folder), (folder / name).read_text()) == ([name], "{}")


def test_the_users_files_in_a_checkpoint_stay(folder):
    flow.checkpoint.save(folder, numbered(1))
    on_rank_0(lambda: [(folder / name).touch() for name in ("notes.txt", "mine.shard")])
    flow.checkpoint.save(folder, numbered(2))
    assert len(names_in(folder)) == WORLD + 3
    assert {"notes.txt", "mine.shard"} < set(names_in(folder))


def test_two_jobs_do_not_save_into_one_folder_at_once(folder):
    flow.checkpoint.save(folder, numbered(1))
    flow.comm.barrier()
    other_job = os.open(folder, os.O_RDONLY)
    on_rank_0(lambda: fcntl.flock(other_job, fcntl.LOCK_EX))
    with same_error(RuntimeError, "another job"):
        flow.checkpoint.save(folder, numbered(2))
    os.close(other_job)
    assert number_in(folder) == 1


@several_ranks
def test_ranks_that_see_different_folders(folder, monkeypatch):
    monkeypatch.setattr(_folder, "_FINDING_SECONDS", 0)
    mine = folder / ("other" if RANK == LAST else "one")
    with same_error(RuntimeError, f"not the folder that rank 0 sees.*on rank {LAST}"):
        flow.checkpoint.save(mine, numbered(1))
    flow.checkpoint.save(folder / "one", numbered(1))
    with same_error(FileNotFoundError, f"no checkpoint.*rank {LAST}.*other"):
        flow.checkpoint.load(mine, numbered(0))
    flow.checkpoint.save(folder / "other", numbered(2))
    with same_error(RuntimeError, f"rank {LAST} another"):
        flow.checkpoint.load(mine, numbered(0))


@several_ranks
def test_ranks_that_pass_different_tensors(folder):
    with same_error(RuntimeError, r"'x' is local float32 \(1,\) on rank 0 and .*\(2,\) on rank 1"):
        flow.checkpoint.save(folder, {"x": flow.ones(RANK + 1)})
    with same_error(RuntimeError, "'0' is .* on rank 0 and missing on rank 1"):
        flow.checkpoint.save(folder, {RANK: make([1.0], B)})
    assert not folder.exists()


def test_what_cannot_be_stored_is_refused_before_anything_is_written(folder):
    class Broken:
        def state_dict(self):
            if RANK == LAST:
                raise ValueError("no state today")
            return {}

    loop = []
    loop.append(loop)
    for value, kind, message in [
        ({"a": [{1}]} if RANK == LAST else {}, TypeError, "'x.a.0' is of type set"),
        (np.ones(2), TypeError, "from_numpy"),
        ({flow.ones(1): 1}, TypeError, "key in 'x'"),
        (loop, ValueError, "contains itself"),
        (Broken(), ValueError, "no state today"),
    ]:
        with same_error(kind, message):
            flow.checkpoint.save(folder, {"x": value})
    with same_error(TypeError, "must be a dict"):
        flow.checkpoint.save(folder, flow.nn.ReLU())
    assert not folder.exists()


def replaced_by(make_other):
    def damage(path):
        moved = path.rename(path.parent.parent / "moved")
        make_other(path, moved)

    return damage


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size - 2),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: os.truncate(path, 2**40),
    "altered": lambda path: flip_byte(path, -9),
    "missing": os.remove,
    "pipe": replaced_by(lambda path, _: os.mkfifo(path)),
}


@pytest.mark.parametrize("file", ["shard", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_changes_nothing(folder, file, damage):
    flow.checkpoint.save(folder, numbered(1) | {"holder": Holder(a=1)})
    path = shard_files(folder)[-1] if file == "shard" else folder / "index.json"
    on_rank_0(lambda: DAMAGE[damage](path))
    state = numbered(0) | {"holder": Holder(a=0)}
    flow.rand(1)
    with unchanged(state), same_error((RuntimeError, FileNotFoundError), re.escape(str(path))):
        flow.checkpoint.load(folder, state)
    if path.is_file():
        assert flow.checkpoint.exists(folder)
        flow.checkpoint.save(folder, numbered(2))
        assert (len(names_in(folder)), number_in(folder)) == (WORLD + 1, 2)


def test_a_link_is_not_followed_out_of_the_folder(folder):
    flow.checkpoint.save(folder, numbered(1))
    path = shard_files(folder)[0]
    on_rank_0(lambda: replaced_by(Path.symlink_to)(path))
    with same_error(RuntimeError, f"{path.name}: it is a link"):
        number_in(folder)


def test_a_read_that_fails_on_one_rank(folder):
    flow.checkpoint.save(folder, numbered(1))
    state = numbered(0)
    with unchanged(state), same_error(OSError, r"\.shard"), failing("preadv", LAST, after=1):
        flow.checkpoint.load(folder, state)


def test_a_newer_version_is_neither_loaded_nor_overwritten(folder):
    flow.checkpoint.save(folder, numbered(1))
    index = folder / "index.json"
    on_rank_0(lambda: index.write_text(index.read_text().replace('"version": 1', '"version": 2')))
    for call in (flow.checkpoint.load, flow.checkpoint.save):
        with same_error(RuntimeError, "format version 2, which is newer"):
            call(folder, numbered(0))


def with_module(name, make_module):
    def change(state):
        setattr(state["model"], name, make_module())

    return change


class Refusing(Holder):
    def load_state_dict(self, values):
        if RANK == LAST and values["left"]:
            raise LookupError("not those")
        super().load_state_dict(values)


MISFITS = {
    r"'model.3.weight' with the shape \(3, 3\), not \(4, 3\)": with_module(
        "3", lambda: flow.nn.Linear(3, 4)
    ),
    "has no 'model.4.weight'": with_module("4", lambda: flow.nn.Linear(3, 3)),
    "has 'model.2.weight', which this Sequential lacks": with_module("2", flow.nn.ReLU),
    "has no 'epoch'": lambda state: state.update(epoch=0),
    "has no 'batches.order'": lambda state: state.update(batches=Holder(order=flow.ones(1))),
    "has no 'ema.count'": lambda state: state.update(ema=Holder(w=flow.zeros(2), count=0)),
    "type int as 'step', not a Tensor": lambda state: state.update(step=flow.ones(1)),
    "no state dict as 'step'": lambda state: state.update(step=Holder()),
    "'w' as distrt.float32, which distrt.int64": lambda state: state.update(w=flow.arange(2)),
    "'w' was expanded": lambda state: state.update(w=flow.ones(1).expand(2)),
    "'optimizer' refuses.*sizes": lambda state: state.update(
        optimizer=flow.optim.Adam([flow.ones(1)])
    ),
    "'batches' refuses.*not those": lambda state: state.update(batches=Refusing(left=[])),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(folder, message):
    saved, w = start(), flow.ones(2)
    train(saved, 2)
    flow.checkpoint.save(folder, saved | {"step": 2, "w": w, "ema": Holder(w=w)})
    state = start(seed=1)
    train(state, 1)
    MISFITS[message](state)
    with unchanged(state), same_error(RuntimeError, message):
        flow.checkpoint.load(folder, state)


@pytest.mark.parametrize("message", [text for text in MISFITS if re.search("model|optim", text)])
def test_a_graph_that_does_not_fit_changes_nothing(folder, message):
    saved, state = start(), start(seed=1)
    train(saved, 2)
    flow.checkpoint.save(folder, {"graph": Step(saved)})
    MISFITS[message](state)
    state["schedule"].optimizer = state["optimizer"]
    message = message.replace("'model", "'graph.model").replace("'optimizer", "'graph.optimizer.0")
    with unchanged(state), same_error(RuntimeError, message):
        flow.checkpoint.load(folder, {"graph": Step(state)})


@pytest.mark.parametrize(("layers", "message"), [(1, "has 'm.1.weight'"), (3, "no 'm.2.weight'")])
def test_a_data_parallel_module_that_does_not_fit_changes_nothing(folder, layers, message):
    def wrapped(layers):
        model = flow.nn.Sequential(*(flow.nn.Linear(2, 2) for _ in range(layers)))
        return {"m": flow.nn.parallel.DistributedDataParallel(model)}

    flow.checkpoint.save(folder, wrapped(2))
    state = wrapped(layers)
    with unchanged(state), same_error(RuntimeError, message):
        flow.checkpoint.load(folder, state)


def test_entries_that_share_memory_must_have_been_saved_alike(folder):
    def linear(value):
        model = flow.distribute(flow.nn.Linear(3, 3), flow.placement.all("cpu"), {"weight": S(0)})
        flow.nn.init.constant_(model.weight, value)
        flow.nn.init.zeros_(model.bias)
        return model

    model = linear(0)
    flow.checkpoint.save(folder, {"model": linear(1), "average": linear(2).state_dict()})
    for average in (model.state_dict(), model, Holder(**model.state_dict())):
        state = {"model": model, "average": average}
        with unchanged(state), same_error(RuntimeError, "'model.weight' and 'average.weight'"):
            flow.checkpoint.load(folder, state)
    flow.checkpoint.save(folder, {"model": linear(1), "average": linear(1).state_dict()})
    flow.checkpoint.load(folder, {"model": model, "average": model.state_dict()})
    assert model.weight.sum().item() == 9

    flow.checkpoint.save(folder, {"model": flow.nn.Sequential(linear(1), linear(2))})
    with same_error(RuntimeError, "'model.0.weight' and 'model.1.weight' share memory"):
        flow.checkpoint.load(folder, {"model": flow.nn.Sequential(model, model)})


@pytest.mark.parametrize("ranks", [list(range(WORLD)), [LAST]], ids=["all", "last"])
@pytest.mark.parametrize("sbp", [B, S(0), P], ids=str)
def test_views_must_agree_where_they_overlap(folder, ranks, sbp):
    base = make(np.zeros(6), sbp, flow.placement("cpu", ranks))
    state = {"left": base[:2], "middle": base[2:5], "right": base[4:]}
    saved = {"left": flow.ones(2), "middle": flow.arange(3.0), "right": flow.tensor([7.0, 8.0])}
    flow.checkpoint.save(folder, saved)
    with same_error(RuntimeError, "'middle' and 'right' share memory"):
        flow.checkpoint.load(folder, state)
    assert base.tolist() == [0] * 6
    flow.checkpoint.save(folder, saved | {"right": flow.tensor([2.0, 8.0])})
    flow.checkpoint.load(folder, state)
    assert base.tolist() == [1, 1, 0, 1, 2, 8]
