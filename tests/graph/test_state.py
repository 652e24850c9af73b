"""State that `build` reads or assigns outside its arguments behaves as in eager."""

import pytest

import distrt as flow
from distrt import nn
from tests.graph.graphs import graph_of
from tests.layouts import RANK, WORLD, B, S, everywhere, make


def stateful():
    module = nn.Module()
    module.register_buffer("current", flow.zeros(1))
    module.register_buffer("lazy", None)
    module.weight, module.plain = nn.Parameter(flow.ones(1)), flow.ones(1)
    return module


def shift(m, x):
    m.previous, m.current = m.current, x
    return m.previous * 1


def return_the_old_value(m, x):
    old, m.current = m.current, m.current + x
    return old


def start_lazily(m, x):
    m.lazy = x if m.lazy is None else m.lazy + x
    return m.lazy


def grow(m, x):
    m.plain = flow.cat([m.plain, x])
    return m.plain


def assign_data(m, x):
    m.weight.data = m.weight.data * 0.5 + x
    return m.weight * 1


def fixed_noise(m, x):
    return x + flow.rand(1, generator=flow.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "step", [shift, return_the_old_value, start_lazily, grow, assign_data, fixed_noise]
)
def test_a_step_that_keeps_state(step):
    eager, model = stateful(), stateful()
    graph = graph_of(lambda x: step(model, x), model)
    for value in range(1, 5):
        x = flow.full((1,), float(value))
        assert graph(x).tolist() == step(eager, x).tolist()
    for name, value in eager.state_dict().items():
        assert model.state_dict()[name].tolist() == value.tolist()


ALIASING = {
    "written buffer": lambda m, x: m.plain.add_(1)[:2] * x,
    "written input": lambda m, x: x.add_(1) * m.plain[:2],
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", ALIASING)
@pytest.mark.parametrize("rows", [slice(0, 2), slice(2, 4)])
def test_an_input_may_alias_what_the_graph_holds(name, rows):
    eager, model = stateful(), stateful()
    eager.plain, model.plain = (make([1.0, 2.0, 3.0, 4.0], S(0)) for _ in range(2))
    graph, x = graph_of(lambda x: ALIASING[name](model, x), model), model.plain[rows]
    for _ in range(3):
        assert graph(x).tolist() == ALIASING[name](eager, eager.plain[rows]).tolist()
    assert model.plain.tolist() == eager.plain.tolist() and graph.builds == 2


@pytest.mark.parametrize(
    "step", [lambda x: x.reshape(-1).add_(1), lambda x: x.add_(1).t().reshape(-1).mul_(2)]
)
def test_the_strides_of_a_written_input_decide_what_is_a_view(step):
    graph = graph_of(step)
    for arrange in (flow.clone, flow.t, flow.t, flow.clone):
        ours, theirs = (arrange(flow.arange(4.0).reshape(2, 2)) for _ in range(2))
        assert (graph(ours).tolist(), ours.tolist()) == (step(theirs).tolist(), theirs.tolist())


def test_a_build_that_raises_assigns_nothing():
    model = stateful()
    with pytest.raises(RuntimeError, match="cannot record"):
        graph_of(lambda x: shift(model, x).item(), model)(flow.ones(1))
    assert model.current.item() == 0 and not hasattr(model, "previous")


def test_what_is_replaced_between_calls_is_seen():
    model = stateful()
    model.activation = nn.ReLU()
    graph = graph_of(lambda x: model.activation(x * model.plain * model.weight.detach()), model)
    assert graph(flow.ones(1)).item() == 1
    model.plain = flow.full((1,), -2.0)
    assert graph(flow.ones(1)).item() == 0
    model.activation = nn.Identity()
    assert graph(flow.ones(1)).item() == -2
    model.weight.data = flow.full((1,), 7.0)
    assert graph(flow.ones(1)).item() == -14
    model.activation.register_forward_hook(lambda module, args, output: output * 2)
    assert graph(flow.ones(1)).item() == -28


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m: m.zero_grad(), "zero_grad clears"),
        (lambda m: setattr(m.weight, "grad", None), "grad is cleared"),
        (lambda m: m.double(), "another shape, dtype or place"),
        (lambda m: setattr(m, "weight", nn.Parameter(flow.ones(1))), "adds or replaces"),
    ],
)
def test_changes_that_a_replay_could_not_repeat_are_refused(step, message):
    model = stateful()
    weight = model.weight
    with pytest.raises(RuntimeError, match=message):
        graph_of(lambda: step(model), model)()
    assert model.weight is weight and weight.dtype == flow.float32


def test_gradients_outside_the_optimizer_come_out_unscaled_and_accumulated():
    model, other, x = stateful(), stateful(), flow.ones(4, requires_grad=True)
    graph = graph_of(
        lambda x: (x * model.weight * other.weight).mean().backward(),
        optimizer=flow.optim.SGD(model.parameters(), 0.0),
    )
    graph.set_grad_scaler(flow.amp.StaticGradScaler(128))
    graph.config.set_gradient_accumulation_steps(2)
    graph(x * 3)
    assert (x.grad.tolist(), other.weight.grad.item()) == ([0.75] * 4, 3)


@pytest.mark.mpi
def test_local_pieces_may_change_length_on_some_ranks():
    graph = graph_of(lambda x: x.to_global(everywhere(), S(0)).sum())
    for last in (2, 1, 2, 0, 1):
        rows = last if RANK == WORLD - 1 else 2
        assert graph(flow.ones(rows)).item() == 2 * (WORLD - 1) + last
    assert graph.builds == 3


def test_writes_after_backward_count_once_unless_they_come_from_the_micro_batch():
    model = stateful()

    def build(x):
        loss = (x * model.weight).mean()
        loss.backward()
        model.weight.data.mul_(0.5)
        model.plain.add_(model.weight.grad)
        model.current.add_(loss.detach())

    graph = graph_of(build, model, optimizer=flow.optim.SGD(model.parameters(), 0.0))
    graph.config.set_gradient_accumulation_steps(4)
    graph(flow.full((4,), 2.0))
    assert (model.weight.item(), model.plain.item(), model.current.item()) == (0.5, 3, 8)


@pytest.mark.mpi
def test_ranks_may_record_at_different_times():
    model = flow.distribute(stateful(), everywhere(), B)
    graph = graph_of(lambda x: x * model.weight, model)
    if RANK == 0:
        graph(make([1.0, 2.0], B) + 1)
    model.weight.data.add_(0)
    model.load_state_dict({"weight": flow.full((1,), 3.0), "current": flow.zeros(1)})
    assert graph(make([1.0, 2.0], B)).to_global(sbp=S(0)).tolist() == [3, 6]


@pytest.mark.mpi
def test_updating_data_in_place_keeps_the_recording_on_every_rank():
    first = flow.placement("cpu", [0])
    model = flow.distribute(stateful(), first, B)
    graph = graph_of(lambda: (model.weight * 1).to_global(everywhere()), model)
    graph()
    model.weight.data *= 0.5
    assert (graph().item(), graph.builds) == (0.5, 1)


@pytest.mark.mpi
@pytest.mark.skipif(WORLD == 1, reason="needs ranks that can differ")
def test_a_graph_does_not_hide_that_ranks_used_different_scopes():
    with flow.autocast("cpu", enabled=RANK == 0):
        y = make([[1.0]] * 4, S(0)) @ make([[1.0]], B)
    with pytest.raises(RuntimeError, match="autocast"):
        graph_of(lambda x: x * 2)(y.float()).tolist()
