"""The methods and hooks with which a module changes how its state is saved and loaded."""

import copy

import pytest
import torch

import distrt as flow
from tests.layouts import everywhere


def renaming(lib):
    """A layer whose version 1 stored half of its weight, as "w"."""

    class Renaming(lib.nn.Linear):
        _version = 2

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "note"] = lib.ones(1)

        def _load_from_state_dict(self, values, prefix, metadata, strict, *lists):
            self.seen = sorted(values), prefix, dict(metadata), strict
            values.pop(prefix + "note", None)
            if metadata.get("version", 1) < 2:
                values[prefix + "weight"] = values.pop(prefix + "w") * 2
            super()._load_from_state_dict(values, prefix, metadata, strict, *lists)
            self.total = self.weight.sum().item()

    layer = Renaming(2, 3, bias=False)
    layer.inner = lib.nn.Linear(1, 1, bias=False)
    return lib.nn.Sequential(lib.nn.Linear(1, 1, bias=False), layer)


def old_values(lib):
    return {"0.weight": lib.ones(1, 1), "1.w": lib.ones(3, 2), "1.inner.weight": lib.ones(1, 1)}


def values_of(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("assign", [False, True])
def test_overrides_are_called_as_in_pytorch(assign):
    def run(lib):
        model, old = renaming(lib), old_values(lib)
        model.load_state_dict(old, assign=assign)
        log = [list(old), model[1].seen, model[1].total, values_of(model)]
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        log += [model[1].seen, values_of(model)]
        junk = dict.fromkeys(["x", "1.x", "1.x.y", "1.inner", "1.inner.x"], lib.ones(1))
        keys = model.load_state_dict(junk | {"1.w": lib.ones(3, 2)}, strict=False)
        return [*log, model[1].seen, sorted(keys.missing_keys), sorted(keys.unexpected_keys)]

    assert run(flow) == run(torch)


@pytest.mark.mpi
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("form", ["split", "inside DDP"])
def test_an_override_loads_any_layout_and_a_bad_dict_changes_nothing(form, assign):
    model = renaming(flow)
    if form == "split":
        flow.distribute(model, everywhere(), flow.sbp.split(0))
    else:
        model[1] = flow.nn.parallel.DistributedDataParallel(model[1])
    before, weight = values_of(model), model[1].weight
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.inner\.weight"):
        model.load_state_dict(old_values(flow) | {"1.inner.weight": flow.ones(2)}, assign=assign)
    assert values_of(model) == before and model[1].weight is weight
    model.load_state_dict(old_values(flow), assign=assign)
    assert model[1].total == 12 and model[1].weight.tolist() == [[2, 2]] * 3


def test_an_override_may_resize_a_buffer_or_refuse():
    class Growing(flow.nn.Module):
        def _load_from_state_dict(self, values, prefix, metadata, strict, missing, extra, errors):
            self.table.data = flow.zeros_like(values["table"])
            super()._load_from_state_dict(values, prefix, metadata, strict, missing, extra, errors)
            if len(self.table) > 3:
                errors.append("too long")

    module = Growing()
    module.register_buffer("table", flow.zeros(1))
    module.load_state_dict({"table": flow.ones(3)})
    with pytest.raises(RuntimeError, match="too long"):
        module.load_state_dict({"table": flow.zeros(4)}, strict=False)
    assert module.table.tolist() == [1, 1, 1]


def test_the_older_hooks_and_tied_weights_behave_as_in_pytorch():
    def run(lib):
        def rename(values, prefix, *_):
            values[prefix + "w"] = values.pop(prefix + "older")

        model = renaming(lib)
        model[0].weight = model[1].weight
        model[1]._register_load_state_dict_pre_hook(lambda values, *_: values.pop("1.junk"))
        model._register_load_state_dict_pre_hook(lambda values, *_: rename(values, "1."))
        model._register_state_dict_hook(lambda _, values, *rest: {"w": values["p.0.weight"]})
        values = {"0.weight": lib.zeros(3, 2), "1.older": lib.ones(3, 2), "1.junk": None}
        copied = copy.deepcopy(model)
        copied.load_state_dict(values | {"1.inner.weight": lib.ones(1, 1)})
        return {key: value.tolist() for key, value in copied.state_dict(prefix="p.").items()}

    assert run(flow) == run(torch) == {"w": [[2, 2]] * 3}
