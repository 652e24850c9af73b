"""Applying and printing a strategy, and `checkpoint_modules`."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import distrt as flow
from distrt._core.distributed import zero
from distrt.auto import Strategy
from distrt.utils.checkpoint import checkpoint_modules
from tests.auto.models import gpt, next_token, train
from tests.layouts import WORLD, B, S, everywhere

IDS = np.random.default_rng(0).integers(23, size=(5, 8))


def on_a_mesh(stage, **fields):
    mesh = flow.placement("cpu", np.arange(WORLD).reshape(-1, 2 if WORLD == 4 else 1))
    return Strategy(mesh, (S(0), B), flow.models.GPT.tensor_parallel_sbp(2), stage, **fields)


def settings(model):
    layouts = [(each._spec, zero.stage_of(each)) for each in model.parameters()]
    return layouts, [name for name, module in model.named_modules() if "forward" in vars(module)]


@pytest.mark.mpi
@pytest.mark.parametrize("stage", range(4))
def test_the_printed_lines_do_what_apply_does(stage):
    strategy = on_a_mesh(stage, recompute=[*(f"blocks.{n}.mlp" for n in range(3)), "norm"])
    model = gpt()
    names = {"flow": flow, "model": model, "optimizer": flow.optim.AdamW(model.parameters())}
    exec(str(strategy).partition("\n\n")[2], names)
    assert settings(model) == settings(strategy.apply(gpt()))
    assert (names["mesh"], tuple(names["batch_sbp"])) == (strategy.placement, strategy.batch_sbp)


@pytest.mark.mpi
@pytest.mark.parametrize(("first", "second"), [(3, 0), (2, 0), (0, 3), (1, 3)])
def test_a_strategy_replaces_another_in_the_middle_of_training(first, second):
    batch, model = flow.tensor(IDS), gpt(2)
    expected = train(gpt(2), next_token, (batch,), steps=4)
    optimizer = flow.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
    earlier = Strategy(everywhere(), (S(0),), zero_stage=first, recompute=["blocks"])
    losses = []
    flow.manual_seed(1)
    for strategy in earlier, earlier, on_a_mesh(second), on_a_mesh(second):
        strategy.apply(model, optimizer)
        optimizer.zero_grad()
        loss = next_token(model, flow.distribute(batch, strategy.placement, strategy.batch_sbp))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-5)
    assert settings(model) == settings(on_a_mesh(second).apply(gpt(2)))


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_optimizer_that_is_made_later_is_sharded_too(stage):
    model = Strategy(everywhere(), (S(0),), zero_stage=stage).apply(gpt(1))
    optimizer = flow.optim.AdamW(model.parameters())
    next_token(model, flow.tensor(IDS, placement=everywhere(), sbp=S(0))).backward()
    optimizer.step()
    assert optimizer.state[model.norm.weight]["exp_avg"].sbp == (S(0),)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"zero_stage": 4}, "zero_stage must be"),
        ({"zero_axis": 2}, "no axis 2"),
        ({"recompute": ["block.0"]}, "names from model.named_modules"),
        ({"recompute": "blocks"}, "must be a list"),
        ({"batch_sbp": (S(0),)}, "one sbp per axis"),
        ({"sbp": {"nothing": B}, "zero_stage": 3}, "matches no parameter"),
    ],
)
def test_a_bad_edit_leaves_the_model_unchanged(fields, message):
    model = gpt(1)
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(on_a_mesh(0), **fields).apply(model)
    assert settings(model) == settings(gpt(1))


def test_a_strategy_is_plain_data():
    strategy = on_a_mesh(2, recompute=["norm"], peak_bytes=5, step_seconds=0.5)
    assert pickle.loads(pickle.dumps(strategy)) == strategy
    assert eval(repr(strategy), {"distrt": flow, "Strategy": Strategy}) == strategy


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_recomputes_its_own_modules_once(copied):
    original = gpt(1)
    checkpoint_modules(original, ["blocks.0"])
    checkpoint_modules(original, ["blocks", "blocks.0"])
    model, calls = copied(original), []
    model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    next_token(model, flow.tensor(IDS)).backward()
    assert len(calls) == 2 and all(each.grad is None for each in original.parameters())


def test_a_data_parallel_wrapper_is_recomputed_as_the_module_inside():
    model, calls = flow.nn.parallel.DistributedDataParallel(gpt(1)), []
    model.blocks[0].register_forward_hook(lambda *_: calls.append(None))
    checkpoint_modules(model, [""])
    next_token(model, flow.tensor(IDS)).backward()
    assert len(calls) == 2
