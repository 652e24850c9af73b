"""An optimizer's state comes back to the right parameter, in the right dtype."""

import pytest

import distrt as flow
from tests.checkpoint.training import MasterSGD
from tests.layouts import everywhere


def named(order, dtype=flow.float32):
    return [(name, flow.nn.Parameter(flow.ones(2, dtype=dtype))) for name in order]


def stepped(optimizer):
    for number, parameter in enumerate(optimizer._all_parameters(), start=1):
        parameter.grad = flow.full_like(parameter, number)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float64])
def test_only_state_that_had_its_parameters_dtype_follows_it(dtype):
    saved = stepped(MasterSGD(named("a", flow.bfloat16))).state_dict()
    loaded = MasterSGD(named("a", dtype))
    loaded.load_state_dict(saved)
    state = loaded.state_dict()["state"]
    assert (state[0]["master"].dtype, state[0]["velocity"].dtype) == (flow.float32, dtype)
    assert state[0]["master"].tolist() == pytest.approx([0.999] * 2, abs=1e-7)
    assert state["steps"] == 1


def test_named_parameters_are_matched_by_name():
    saved = stepped(flow.optim.SGD(named("abc"), momentum=0.5)).state_dict()
    assert list(saved) == ["state", "param_groups"]
    parameters = named("cab")
    loaded = flow.optim.SGD(parameters)
    loaded.load_state_dict(saved)
    assert [loaded.state[p]["momentum_buffer"][0].item() for _, p in parameters] == [3, 1, 2]
    assert loaded.param_groups[0]["param_names"] == list("cab")


def test_groups_in_another_order_keep_their_settings_unless_a_scheduler_counts_on_it():
    first = flow.optim.SGD([{"params": named("ab"), "lr": 1}, {"params": named("c"), "lr": 2}])
    second = flow.optim.SGD([{"params": named("c")}, {"params": named("ba")}])
    second.load_state_dict(first.state_dict())
    assert [group["lr"] for group in second.param_groups] == [2, 1]
    flow.optim.lr_scheduler.StepLR(first, 1)
    with pytest.raises(ValueError, match=r"in the order \[1, 0\]"):
        second.load_state_dict(first.state_dict())


@pytest.mark.mpi
def test_moving_a_model_under_zero_keeps_the_dtype_of_a_master_copy():
    model = flow.distribute(flow.nn.Linear(4, 4).bfloat16(), everywhere())
    optimizer = flow.optim.Adam(model.parameters())
    flow.nn.parallel.enable_zero(model, optimizer, stage=1)
    model(flow.ones_like(model.weight)).sum().backward()
    optimizer.step()
    state = optimizer.state[model.weight]
    state["master"] = flow.full_like(state["exp_avg"], 1.0001, dtype=flow.float32)
    model.to_global(placement=flow.placement("cpu", [0]))
    assert (state["master"].dtype, state["exp_avg"].dtype) == (flow.float32, flow.bfloat16)
