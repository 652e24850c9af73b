"""Each saved value returns to the parameter, the rank and the dtype that it came from."""

import random

import numpy as np
import pytest

import distrt as flow
from tests.checkpoint.support import (
    Holder,
    exactly,
    on_rank_0,
    read_members,
    same_error,
    warnings_of,
    write_members,
)
from tests.checkpoint.training import MasterSGD
from tests.layouts import RANK, WORLD, B, S, everywhere, make

pytestmark = pytest.mark.mpi


class OwnLoading(MasterSGD):
    def load_state_dict(self, values):
        super().load_state_dict(values)


def training(order="abc", kind=MasterSGD, dtype=flow.bfloat16, steps=0, zero=0):
    model = flow.nn.Module()
    for name, size in zip("abc", (4, 4, 5), strict=True):
        setattr(model, name, flow.nn.Parameter(make(np.ones(size), B).to(dtype)))
    optimizer = kind([getattr(model, name) for name in order])
    if zero:
        flow.nn.parallel.enable_zero(model, optimizer, stage=zero)
    state = {"model": model, "optimizer": optimizer}
    train(state, steps)
    return state


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(steps):
        optimizer.zero_grad()
        sum((n * p * p).sum() for n, p in enumerate(model.parameters(), start=1)).backward()
        optimizer.step()
    return exactly([[p, sorted(optimizer.state[p].items())] for p in model.parameters()])


@pytest.mark.parametrize("kind", [MasterSGD, OwnLoading, flow.optim.Adam])
@pytest.mark.parametrize("order, steps, zero", [("abc", 0, 0), ("bca", 0, 3), ("cba", 1, 0)])
def test_optimizer_state_keeps_its_parameter_and_its_dtype(folder, kind, order, steps, zero):
    saved = training(kind=kind, steps=2)
    flow.checkpoint.save(folder, {"alias": saved["model"].state_dict()} | saved)
    loaded = flow.checkpoint.load(folder, training(order, kind, steps=steps, zero=zero))
    assert loaded["optimizer"].state.get("steps") == saved["optimizer"].state.get("steps")
    assert train(loaded, 1) == train(saved, 1)


def test_an_older_checkpoint_keeps_its_master_copies_too(folder):
    def as_before():
        members = read_members(folder)
        del members["optimizers"]
        (_, optimizer) = members["state"]["dict"][1]
        assert optimizer["dict"].pop()[0] == "param_dtypes"
        write_members(folder, members)

    saved = training(steps=2)
    flow.checkpoint.save(folder, saved)
    on_rank_0(as_before)
    assert train(flow.checkpoint.load(folder, training()), 0) == train(saved, 0)


def test_an_optimizer_without_its_model_is_matched_if_that_can_be_told(folder):
    saved = training(steps=1)
    flow.checkpoint.save(folder, saved)
    loaded = training("cba")
    with same_error(RuntimeError, r"shape \[4\] would go to one of shape \[5\]"):
        flow.checkpoint.load(folder, {"optimizer": loaded["optimizer"]})
    with same_error(RuntimeError, "their state could be swapped"):
        flow.checkpoint.load(folder, {"optimizer": training("bac")["optimizer"]})
    flow.checkpoint.load(folder, {"optimizer": training("abc")["optimizer"]})
    for key in ("model", "optimizer"):
        flow.checkpoint.load(folder, {key: loaded[key]})
    assert train(loaded, 0) == train(saved, 0)


def test_an_optimizer_of_other_parameters_is_refused(folder):
    flow.checkpoint.save(folder, training("ac", steps=1))
    with same_error(RuntimeError, "state of 'model.a' would go to 'model.b'"):
        flow.checkpoint.load(folder, training("bc"))


def test_a_graphs_optimizer_is_matched_by_name(folder):
    def graph_of(state):
        graph = flow.nn.Graph()
        graph.model = state["model"]
        graph.add_optimizer(state["optimizer"])
        return {"graph": graph}

    saved, loaded = training(kind=flow.optim.Adam, steps=1), training("bac", flow.optim.Adam)
    flow.checkpoint.save(folder, graph_of(saved))
    flow.checkpoint.load(folder, graph_of(loaded))
    assert train(loaded, 0) == train(saved, 0)


def test_the_random_state_returns_only_with_the_whole_state(folder):
    flow.manual_seed(1)
    flow.checkpoint.save(folder, {"model": flow.ones(1), "other": [flow.ones(1)], "step": 3})
    flow.manual_seed(2)
    state = flow.checkpoint.load(folder, {"model": flow.zeros(1)})
    assert flow.initial_seed() == 2
    flow.checkpoint.load(folder, {"model": state["model"], "other": None})
    assert flow.initial_seed() == 1


def test_each_rank_gets_its_own_generators_and_local_loader_back(folder):
    def states(seed):
        ours = flow.Generator().manual_seed(seed)
        flow.rand(1, generator=ours)
        loader = flow.utils.data.DataLoader(range(9), batch_size=3, shuffle=True, generator=ours)
        return {
            "ours": ours.get_state(),
            "nested": Holder(copy=ours.get_state().clone()),
            "python": random.Random(seed).getstate(),
            "numpy": np.random.default_rng(seed).bit_generator.state,
            "loader": loader,
        }

    def values(state):
        return exactly([v.state_dict() if hasattr(v, "state_dict") else v for v in state.values()])

    saved = states(RANK)
    with warnings_of([]):
        flow.checkpoint.save(folder, saved)
        assert values(flow.checkpoint.load(folder, states(99))) == values(saved)
        made = flow.checkpoint.load(folder, {"ours": None})["ours"]
    assert made.tolist() == saved["ours"].tolist()


def test_on_another_number_of_ranks_all_get_rank_0s_generator(folder):
    def add_a_rank():
        members = read_members(folder)
        members["random"]["ranks"].append([0, 0])
        members["per_rank"] = {"dict": [[{"tuple": ["state"]}, list(range(WORLD + 1))]]}
        write_members(folder, members)

    flow.checkpoint.save(folder, {"state": 0})
    on_rank_0(add_a_rank)
    with warnings_of(["each rank saved its own 'state'"]):
        assert flow.checkpoint.load(folder, {}) == {"state": 0}


def test_only_the_buffers_of_ddp_may_differ_without_a_warning(folder):
    wrapped, plain = flow.nn.BatchNorm1d(2), flow.nn.BatchNorm1d(2)
    model = flow.nn.parallel.DistributedDataParallel(wrapped)
    for module in (wrapped, plain):
        module.running_mean.fill_(RANK)
    with warnings_of(["differ in 'plain.running_mean', and a load"] * (WORLD > 1)):
        flow.checkpoint.save(folder, {"a": model, "b": wrapped.state_dict(), "plain": plain})


def module_of(kind=flow.nn.Module, **values):
    module = kind()
    for name, value in values.items():
        setattr(module, name, flow.nn.Parameter(make(value, S(0))))
    return module


def test_a_hook_can_rename_keys(folder):
    new = module_of(after=[0.0])
    new.register_load_state_dict_pre_hook(lambda _, d, *rest: d.update(after=d.pop("before")))
    flow.checkpoint.save(folder, {"model": module_of(before=[1.0])})
    flow.checkpoint.load(folder, {"model": new})
    assert new.after.item() == 1


class Migrating(flow.nn.Module):
    """Version 1 had `a` and `b` the other way round, `c` as a row, and a `d` that is not wanted."""

    _version = 2

    def _load_from_state_dict(self, values, prefix, metadata, *rest):
        if metadata["version"] < 2:
            a, b, c, d = (prefix + name for name in "abcd")
            values.update({a: values[b], b: values[a], c: values[c].flatten(), d: self.d})
        super()._load_from_state_dict(values, prefix, metadata, *rest)


def test_an_override_of_loading_sees_the_saved_values_and_their_version(folder):
    def new():
        return flow.nn.Sequential(module_of(Migrating, a=[0.0], b=[0.0], c=[0.0] * 2, d=[0.0]))

    def values(model):
        return [parameter.tolist() for parameter in model.parameters()]

    old = module_of(a=[1.0], b=[2.0], c=[[3.0, 4.0]], d=[5.0])
    flow.checkpoint.save(folder, {"model": flow.nn.Sequential(old)})
    model = flow.checkpoint.load(folder, {"model": new()})["model"]
    expected = [[2], [1], [3, 4], [0]]
    assert values(model) == expected
    flow.checkpoint.save(folder, {"model": model})
    assert values(flow.checkpoint.load(folder, {"model": new()})["model"]) == expected
    flow.save(model.state_dict(), folder / "file")
    model = new()
    model.load_state_dict(flow.load(folder / "file", map_location=everywhere()))
    assert values(model) == expected


def test_an_override_that_refuses_its_values_changes_nothing(folder):
    saved = {"w": flow.ones(1), "model": module_of(Migrating, a=[1.0], b=[1.0]), "n": Holder(n=1)}
    flow.checkpoint.save(folder, saved)
    model = module_of(Migrating, a=[0.0], b=[0.0, 0.0])
    state = {"w": flow.zeros(1), "model": model, "n": Holder(n=0)}
    with same_error(RuntimeError, "size mismatch for b"):
        flow.checkpoint.load(folder, state)
    assert (state["w"].item(), model.a.item(), state["n"].values) == (0, 0, {"n": 0})
