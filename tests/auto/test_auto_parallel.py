"""A graph's `config.enable_auto_parallel`."""

import pytest

import distrt as flow
from distrt import nn
from distrt._core.distributed import zero
from tests.auto.models import mlp, squared_error, train
from tests.layouts import B, S, everywhere, only_on, placements

pytestmark = pytest.mark.mpi


class Train(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.AdamW(model.parameters(), 1e-3, eps=1e-5))
        self.config.enable_auto_parallel(True)

    def build(self, x):
        loss = squared_error(self.model, x)
        loss.backward()
        return loss


def predictor(model):
    graph = nn.Graph()
    graph.model = graph.build = model
    graph.config.enable_auto_parallel()
    return graph


@only_on(2, 3, 4)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_it_splits_a_wide_layer_within_the_mesh_and_keeps_the_losses(micro_batches):
    mesh, model, x = placements()[-1], mlp(), flow.linspace(-1, 1, 1024).view(4, 256)
    graph = Train(flow.distribute(model, mesh))
    graph.config.set_gradient_accumulation_steps(micro_batches)
    given = flow.distribute(x, mesh, [S(0)] * mesh.ranks.ndim)
    losses = [graph(given).mean().to_global(everywhere(), B).item() for _ in range(3)]
    assert losses == pytest.approx(train(mlp(), squared_error, (x,)), abs=1e-5)
    assert model[2].weight.placement == mesh and set(model[2].weight.sbp) == {S(1)}


@only_on(2)
@pytest.mark.parametrize("is_automatic", [True, False])
def test_the_users_stage_stays_and_an_evaluation_graph_leaves_it_alone(is_automatic):
    model, x = flow.distribute(mlp(), everywhere()), flow.ones(4, 256).to_global(everywhere(), B)
    graph = Train(model)
    graph.config.enable_auto_parallel(is_automatic)
    graph.config.enable_zero(stage=3)
    graph(x)
    assert flow.allclose(predictor(model)(x), model(x), atol=1e-5)
    assert zero.stage_of(model[0].weight) == 3


@only_on(2)
def test_a_graph_without_an_optimizer_is_laid_out_for_its_forward_pass():
    model, x = flow.distribute(mlp(), everywhere()), flow.ones(4, 256).to_global(everywhere(), B)
    assert flow.allclose(predictor(model)(x), flow.distribute(mlp(), everywhere())(x), atol=1e-5)
    assert model[0].weight.sbp == (S(0),)


@only_on(2)
def test_a_write_to_an_input_that_was_moved_reaches_the_callers_tensor():
    graph = predictor(flow.distribute(mlp(), everywhere()))
    graph.build = lambda x, total: total.add_(1) + graph.model(x)
    x, total = (flow.zeros(4, 256, placement=everywhere(), sbp=S(1)) for _ in range(2))
    for _ in range(3):
        graph(x, total)
    assert total.sbp == (S(1),) and total.mean().item() == 3


@only_on(2)
def test_code_that_takes_shards_keeps_getting_the_same_ones():
    def doubled(model, inputs, y):
        return (2 * y.to_local()).to_global(everywhere(), S(0))

    model, x = mlp(), flow.linspace(-1, 1, 1024).view(4, 256)
    expected = (2 * model(x)).square().sum().item()
    flow.distribute(model, everywhere()).register_forward_hook(doubled)
    y = predictor(model)(flow.distribute(x, everywhere(), S(0)))
    assert y.shape == x.shape and y.square().sum().item() == pytest.approx(expected, rel=1e-5)


@only_on(2)
def test_two_graphs_that_train_one_model_keep_the_losses():
    def losses(model, x):
        first, second = Train(model), Train(model)
        first.config.enable_zero(x.is_global, stage=3)
        return [graph(x).item() for graph in (first, second) * 3]

    x = flow.linspace(-1, 1, 1024).view(4, 256)
    found = losses(flow.distribute(mlp(), everywhere()), flow.distribute(x, everywhere(), S(0)))
    assert found == pytest.approx(losses(mlp(), x), abs=1e-5)


@only_on(1)
def test_local_parameters_leave_nothing_to_choose():
    x = flow.ones(4, 8)
    assert Train(mlp(8, 8))(x).item() == pytest.approx(train(mlp(8, 8), squared_error, (x,))[0])


@only_on(2)
def test_stages_are_refused():
    model = mlp(4, 4)
    for rank, layer in enumerate([model[0], model[2]]):
        flow.distribute(layer, flow.placement("cpu", [rank]))
    with pytest.raises(RuntimeError, match="all parameters on one placement"):
        Train(model)(flow.ones(2, 4))
