"""State dicts and pickles of modules that customise them in PyTorch."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import distrt as flow
from tests.checkpoint.support import from_all_ranks
from tests.layouts import S, everywhere
from tests.torch_bridge.pairs import converted


class Methods(nn.Linear):
    """Saves its weight doubled, under another name."""

    _version = 7

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "twice"] = destination.pop(prefix + "weight") * 2

    def _load_from_state_dict(self, values, prefix, *args):
        values[prefix + "weight"] = values.pop(prefix + "twice") / torch.tensor([2.0])
        super()._load_from_state_dict(values, prefix, *args)


class Hooks(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.loads = 0
        self.register_state_dict_post_hook(Hooks.rename)
        self.register_load_state_dict_pre_hook(Hooks.rename_back)
        self.register_load_state_dict_post_hook(Hooks.count)

    def rename(self, values, prefix, metadata):
        values[prefix + "kernel"] = values.pop(prefix + "weight").t()

    def rename_back(self, values, prefix, *args):
        values[prefix + "weight"] = values.pop(prefix + "kernel").t()

    def count(self, keys):
        self.loads += 1


class Extra(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.seed, self.scale = torch.initial_seed(), torch.rand(2)

    def get_extra_state(self):
        return {"seed": self.seed, "scale": self.scale}

    def set_extra_state(self, state):
        self.seed, self.scale = state["seed"], state["scale"]


class Whole(nn.Sequential):
    def state_dict(self, *args, **kwargs):
        return {f"net/{key}": each for key, each in super().state_dict(*args, **kwargs).items()}

    def load_state_dict(self, values, strict=True):
        return super().load_state_dict({key[4:]: each for key, each in values.items()}, strict)


def make(kind, seed):
    torch.manual_seed(seed)
    if kind is Whole:
        return Whole(nn.Linear(4, 3))
    return nn.Sequential(kind(4, 3), nn.BatchNorm1d(3))


def plain(values):
    if isinstance(values, dict):
        return [(key, plain(each)) for key, each in values.items()]
    return values.tolist() if hasattr(values, "tolist") else values


@pytest.mark.mpi
@pytest.mark.parametrize("kind", [Methods, Hooks, Extra, Whole])
@pytest.mark.parametrize("stage", [0, 3])
def test_the_entries_are_pytorchs_and_load_back(kind, stage, tmp_path):
    reference, folder = make(kind, 0), from_all_ranks(tmp_path)[0]
    expected, saved = reference.state_dict(), converted(reference, sbp=S(0))
    assert plain(saved.state_dict()) == plain(expected)
    flow.checkpoint.save(folder, {"model": saved})
    for load in (
        lambda model: model.load_state_dict(expected),
        lambda model: model.load_state_dict(saved.state_dict()),
        lambda model: flow.checkpoint.load(folder, {"model": model}),
    ):
        model = flow.distribute(flow.from_torch(make(kind, 1)), everywhere())
        if stage:
            flow.nn.parallel.enable_zero(model, None, stage)
        load(model)
        assert plain(model.state_dict()) == plain(expected)
        assert plain(flow.to_torch(model).state_dict()) == plain(expected)
        assert getattr(model[0], "loads", 1) == 1


def test_versions_are_pytorchs_and_a_bad_dict_changes_nothing():
    reference, model = make(Methods, 0), flow.from_torch(make(Methods, 1))
    before = plain(model.state_dict())
    assert model.state_dict()._metadata == reference.state_dict()._metadata
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias"):
        model.load_state_dict(reference.state_dict() | {"1.bias": torch.ones(5)})
    assert plain(model.state_dict()) == before


def test_a_pickle_names_only_what_must_stay_importable():
    original = nn.Sequential(nn.LSTM(2, 2), nn.ReLU())
    model = flow.from_torch(original)
    model[1] = flow.nn.ReLU()
    repr(model)
    names = re.findall(r"distrt\._torch\.(\w+\n\w+)", pickle.dumps(model, 2).decode("latin1"))
    assert set(names) == {"modules\nempty_module", "modules\nMembersView", "wrapper\nwrap"}
    assert plain(flow.from_torch(copy.deepcopy(original)).state_dict()) == plain(model.state_dict())
