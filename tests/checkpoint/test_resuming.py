"""Training goes on with the losses that it would have had."""

import json

import pytest

import distrt as flow
from distrt.checkpoint._random_state import RandomState
from tests.checkpoint.training import Step, assert_same_run, start, train
from tests.cuda.conftest import cuda  # noqa: F401
from tests.jobs import run_job
from tests.layouts import S, make


class OwnLoading(flow.optim.Adam):
    def load_state_dict(self, values):
        self.total = sum(entry["exp_avg_sq"].sum().item() for entry in values["state"].values())
        super().load_state_dict(values)


@pytest.mark.mpi
@pytest.mark.parametrize("optimizer", [flow.optim.Adam, flow.optim.RMSprop, OwnLoading])
@pytest.mark.parametrize("saved_after, trained_for", [(2, 0), (2, 1), (0, 1)])
def test_resuming_in_another_layout(folder, optimizer, saved_after, trained_for):
    first = start({"*.weight": S(0)}, optimizer=optimizer)
    train(first, saved_after)
    flow.checkpoint.save(folder, first)
    expected = train(first, 4)
    second = start({"0.weight": S(1), "*.bias": S(0)}, seed=1, optimizer=optimizer)
    train(second, trained_for)
    parameters = list(second["model"].parameters())
    flow.checkpoint.load(folder, second)
    assert [id(p) for p in second["model"].parameters()] == list(map(id, parameters))
    for parameter, state in second["optimizer"].state.items():
        assert {t.sbp for name, t in state.items() if name != "step"} == {parameter.sbp}
    assert_same_run(train(second, 4), expected)
    if optimizer is OwnLoading:
        assert (second["optimizer"].total > 0) == (saved_after > 0)


@pytest.mark.mpi
def test_a_fresh_graph_resumes_in_its_own_layouts(folder):
    x = make([[1.0, 2.0, 4.0], [3.0, 0.0, -1.0], [0.5, 2.0, 1.0]], S(0))
    first = Step(start())
    for _ in range(3):
        first(x)
    flow.checkpoint.save(folder, {"graph": first})
    expected = [first(x).item() for _ in range(3)]
    parts = start({"0.weight": S(1), "*.bias": S(0)}, seed=1)
    second = Step(parts)
    flow.checkpoint.load(folder, {"graph": second})
    moments = [state["exp_avg"].sbp for state in parts["optimizer"].state.values()]
    assert moments == [parameter.sbp for parameter in parts["model"].parameters()]
    assert [second(x).item() for _ in range(3)] == pytest.approx(expected, rel=2e-5)


@pytest.mark.mpi
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=" to ".join)
def test_resuming_on_another_device(folder, cuda, devices):  # noqa: F811
    first = start({"*.weight": S(0)}, device=devices[0])
    train(first, 2)
    flow.checkpoint.save(folder, first)
    expected = train(first, 2)
    second = flow.checkpoint.load(folder, start(seed=1, device=devices[1]))
    assert_same_run(train(second, 2), expected)


@pytest.mark.mpi
@pytest.mark.parametrize("is_global", [(True, False), (False, True)])
def test_resuming_between_local_and_global(folder, is_global):
    def stepped(optimizer):
        (parameter,) = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        (parameter**2).sum().backward()
        optimizer.step()
        return parameter.tolist()

    values = [1.0, 2.0, 3.0]
    old, new = (make(values, S(0)) if flag else flow.tensor(values) for flag in is_global)
    first, second = (flow.optim.Adam([w.requires_grad_()], lr=0.1) for w in (old, new))
    stepped(first)
    flow.checkpoint.save(folder, {"w": old, "optimizer": first})
    flow.checkpoint.load(folder, {"w": new, "optimizer": second})
    assert stepped(second) == pytest.approx(stepped(first))


SCHEDULES = {
    "MultiStepLR": {"milestones": [1, 3]},
    "ExponentialLR": {"gamma": 0.5},
    "LinearLR": {},
    "CosineAnnealingLR": {"T_max": 5},
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step)},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_go_on(folder, name):
    def new_state():
        optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
        kind = getattr(flow.optim.lr_scheduler, name)
        phases = [kind(optimizer, **SCHEDULES[name]) for _ in range(2)]
        schedule = flow.optim.lr_scheduler.SequentialLR(optimizer, phases, [4])
        return {"schedule": schedule, "optimizer": optimizer}

    def rates(state, steps):
        return [state["schedule"].step() or state["schedule"].get_last_lr() for _ in range(steps)]

    first = new_state()
    rates(first, 2)
    flow.checkpoint.save(folder, first)
    assert rates(flow.checkpoint.load(folder, new_state()), 4) == rates(first, 4)


def test_saved_mid_epoch_on_2_ranks_and_resumed_on_1_3_and_4(tmp_path):
    source = """
        import json, sys
        import distrt as flow
        from tests.checkpoint.training import S, start, train

        if flow.checkpoint.exists(sys.argv[1]):
            state = flow.checkpoint.load(sys.argv[1], start({"0.weight": S(1)}, seed=1))
        else:
            state = start({"*.weight": S(0)})
            train(state, 2)
            flow.checkpoint.save(sys.argv[1], state)
        log = train(state, 6)
        if flow.env.get_rank() == 0:
            print(json.dumps(log))
    """
    logs = []
    for ranks in (2, 1, 3, 4):
        job = run_job(source, ranks, args=[tmp_path / "checkpoint"])
        assert job.returncode == 0, job.output
        logs.append(json.loads(job.stdout))
    for log in logs[1:]:
        assert_same_run(log, logs[0])


def test_new_ranks_are_seeded_alike_or_apart_as_the_old_ones_were():
    alike, apart = (RandomState(5, 7, [(5, 2), (seed, 3)]) for seed in (5, 6))
    assert [alike.for_rank(rank).seed for rank in range(4)] == [5] * 4
    assert len({apart.for_rank(rank).seed for rank in range(4)}) == 4
    assert {apart.for_rank(rank)[2:] for rank in range(4)} == {(5, 7)}
