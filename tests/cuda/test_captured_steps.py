"""A graph captures the optimizer's step of global parameters, on any number of ranks."""

import copy
import functools
import gc
import math
import os

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import capture
from distrt._core.dispatch import deferred_errors
from distrt._core.distributed import buckets
from distrt._graph.record.recorded_function import RecordedFunction
from distrt.nn.graph import GraphModule
from tests.cuda.captures import Trainer, adamw, sgd
from tests.cuda.routes import route  # noqa: F401
from tests.layouts import RANK, WORLD, B, S, assert_same_on_all_ranks, everywhere, make, only_on

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("error:nn.Graph")]


@pytest.fixture
def launches(cuda, monkeypatch):
    """For each call of a recorded function, its pool and the number of CUDA graphs launched."""
    launched, calls = [], []
    launch, call = capture._Graph.launch, RecordedFunction.__call__

    def counted_launch(graph):
        launched.append(id(graph))
        launch(graph)

    def counted_call(function, *arguments):
        before = len(launched)
        results = call(function, *arguments)
        calls.append((function._pool_name, len(launched) - before))
        return results

    monkeypatch.setattr(capture._Graph, "launch", counted_launch)
    monkeypatch.setattr(RecordedFunction, "__call__", counted_call)
    return calls


class Layer(flow.nn.Module):
    """All of its plain formulas can be captured. ZeRO cuts its matrix into strided shares."""

    def __init__(self):
        super().__init__()
        self.matrix = flow.nn.Parameter(flow.randn(1, 3, 5).expand(2, 3, 5).clone())
        self.bias = flow.nn.Parameter(flow.randn(5))

    def forward(self, x):
        return (x.unsqueeze(1) * self.matrix.sum(0) + self.bias).tanh().mean(1)


def layers(placement=None, sbp=B):
    flow.manual_seed(0)
    model = flow.nn.Sequential(Layer(), Layer())
    return model if placement is None else flow.distribute(model, placement, sbp)


def batch(step, placement, sbp):
    values = np.random.default_rng(step).normal(size=(6, 5)).astype("float32")
    return make(values, sbp, placement)


def trainer_of(model, is_graph, zero=0, **options):
    trainer = Trainer(model, is_graph, **{"make_optimizer": adamw, **options})
    if zero:
        flow.nn.parallel.enable_zero(model, trainer.optimizer, zero)
    return trainer


def state_of(trainer):
    states = trainer.optimizer.state.values()
    return [*trainer.model.parameters(), *(each for state in states for each in state.values())]


def train(make_trainer, inputs, between=None, steps=8):
    """Holds a graph to eager mode. Its lineages must be the same on all ranks after every call."""
    found = []
    for is_graph in (False, True):
        trainer, losses = make_trainer(is_graph), []
        for step in range(steps):
            if between is not None:
                between(trainer, step)
            losses.append(trainer(inputs(step)))
            assert_same_on_all_ranks([tensor._lineage for tensor in state_of(trainer)])
        tensors = [*losses, *state_of(trainer)]
        found.append([trainer.scaler.get_scale(), *(tensor.numpy() for tensor in tensors)])
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return trainer


def split_batch(step):
    return batch(step, everywhere("cuda"), S(0))


def data_parallel(**options):
    return lambda is_graph: trainer_of(layers(everywhere("cuda")), is_graph, **options)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_data_parallel(launches, zero):
    train(data_parallel(zero=zero, clips=True), split_batch)
    assert launches[-4:] == [("step", 1)] * 4


def test_many_buckets_on_each_route(launches, route, monkeypatch):  # noqa: F811
    """Buckets of one size would swap their memory, if they came from the ordinary pool."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    # Later tests must not look for failed checks on GPUs that only this route has.
    monkeypatch.setattr(deferred_errors._registry, "buffers", {})
    train(data_parallel(pieces=2), split_batch, steps=8)
    # The graph's pools are released while the stand-in still has this route's GPUs.
    gc.collect()
    assert launches[-4:] == [("step", 1)] * 4


def test_a_gradient_that_a_hook_keeps_is_not_overwritten(launches):
    trainer, kept = data_parallel()(True), []
    trainer.model[0].bias.register_post_accumulate_grad_hook(
        lambda bias: kept.append((bias.grad, bias.grad.tolist())) if len(kept) < 6 else None
    )
    for step in range(9):
        trainer(split_batch(step))
    assert len(kept) == 6 and all(grad.tolist() == values for grad, values in kept)
    assert launches[-1] == ("step", 1)


def test_tensor_parallel(launches):
    sbp = {"*.matrix": S(2), "*.bias": S(0)}
    train(
        lambda is_graph: trainer_of(
            layers(everywhere("cuda"), sbp), is_graph, make_optimizer=sgd, clips=True
        ),
        lambda step: batch(step, everywhere("cuda"), B),
    )
    assert launches[-1] == ("step", 1)


@only_on(4)
def test_zero_on_a_mesh(launches):
    mesh = flow.placement("cuda", [[0, 1], [2, 3]])
    sbp = {"*.matrix": (B, S(2)), "*.bias": (B, S(0))}
    train(
        lambda is_graph: trainer_of(layers(mesh, sbp), is_graph, zero=1),
        lambda step: batch(step, mesh, (S(0), B)),
    )
    assert launches[-1] == ("step", 1)


def overflowing(step):
    return split_batch(step) * (math.inf if step == 6 else 1)


def test_transfers_cut_the_routines_of_a_scaler_under_zero(launches):
    trainer = train(data_parallel(zero=2, scale=64), overflowing)
    assert trainer.optimizer.state[trainer.model[0].bias]["step"].item() == 7
    # The ranks' maxima are gathered before the verdict, and the shares before the scale changes.
    assert launches[-2:] == [("unscale", 2), ("step", 2)]


def test_ranks_outside_the_placement(launches):
    last = flow.placement("cuda", [WORLD - 1])
    train(
        lambda is_graph: trainer_of(layers(last), is_graph, scale=8),
        lambda step: batch(step, last, B),
    )
    assert launches[-1][0] == "step" and bool(launches[-1][1]) == (RANK == WORLD - 1)


def test_a_pipeline(launches):
    ranks = range(WORLD // 2), range(WORLD // 2, WORLD)
    placements = [flow.placement("cuda", list(each)) for each in ranks]

    def loss(model, x):
        return model[1](model[0](x).to_global(placements[1], S(0))).square().mean()

    def make_trainer(is_graph):
        model = layers()
        for stage, placement in zip(model, placements, strict=True):
            flow.distribute(stage, placement)
        trainer = trainer_of(model, is_graph, zero=1, loss=loss, pieces=2, clips=True, scale=8)
        trainer.graph.first, trainer.graph.second = model
        for number, stage in enumerate(model):
            stage.to(GraphModule).set_stage(number, placements[number])
        return trainer

    train(make_trainer, lambda step: batch(step, placements[0], S(0)))
    assert launches[-1][0] == "step" and launches[-1][1]


def test_loaded_state(launches):
    def reload(trainer, step):
        if step == 3:
            trainer.graph.load_state_dict(copy.deepcopy(trainer.graph.state_dict()))

    train(data_parallel(zero=1), split_batch, reload, steps=10)
    assert launches[-1] == ("step", 1)


@pytest.mark.parametrize(
    ("make_optimizer", "zero"),
    [
        (adamw, 0),
        (adamw, 1),
        (sgd, 0),
        (functools.partial(flow.optim.RMSprop, eps=1e-2, momentum=0.9, centered=True), 0),
        (functools.partial(flow.optim.Adagrad, eps=1e-2, lr_decay=0.1), 0),
        (functools.partial(flow.optim.Adam, eps=1e-2, do_bias_correction=False), 1),
    ],
    ids=["AdamW", "AdamW under ZeRO", "SGD", "RMSprop", "Adagrad", "uncorrected Adam"],
)
def test_a_rank_that_does_not_capture_has_the_same_bits(
    launches, monkeypatch, make_optimizer, zero
):
    if RANK == 0:
        monkeypatch.setenv("DISTRT_CUDA_OFF", f"{os.environ.get('DISTRT_CUDA_OFF', '')},graphs")
    make_trainer = data_parallel(make_optimizer=make_optimizer, zero=zero, scale=8)
    trainer = train(make_trainer, split_batch, steps=5)
    assert any(count for _, count in launches) == (RANK != 0)
    replicas = [each.to_local() for each in state_of(trainer) if each.sbp == (B,)]
    assert_same_on_all_ranks(np.concatenate([each.numpy().ravel() for each in replicas]))


def test_ranks_that_record_at_different_calls(launches):
    def move_state(trainer, step):
        """State with new memory makes this rank alone step eagerly, and then record again."""
        if step == 2 + RANK % 2:
            state = trainer.optimizer.state[trainer.model[0].bias]
            state["step"] = copy.deepcopy(state["step"])

    train(data_parallel(zero=2, scale=8), split_batch, move_state)
    assert launches[-1] == ("step", 2)


def test_a_parameter_that_is_a_view_which_had_to_move_is_stepped_eagerly(launches):
    def make_trainer(is_graph):
        model = layers(everywhere("cuda"))
        base = make(np.arange(10, dtype="float32") / 10, S(0), everywhere("cuda"))
        model[0].bias = flow.nn.Parameter(base[2:7])
        assert model[0].bias._view is not None
        return trainer_of(model, is_graph)

    train(make_trainer, split_batch, steps=5)
    assert not launches


def test_state_that_has_to_move_is_stepped_eagerly(launches):
    def split_state(trainer, step):
        if step == 1:
            state = trainer.optimizer.state[trainer.model[0].bias]
            state["exp_avg"] = state["exp_avg"].to_global(sbp=S(0))

    train(data_parallel(), split_batch, split_state, steps=6)
    assert launches[-1] == ("step", 0)


@pytest.mark.parametrize("zero", [0, 1])
def test_a_learning_rate_that_differs_is_still_a_divergence(launches, zero):
    trainer = data_parallel(zero=zero)(True)
    for step in range(6):
        trainer(split_batch(step))
    trainer.optimizer.param_groups[0]["lr"] = 0.5 if RANK else 0.25
    with pytest.raises(flow.DivergenceError, match="computed by different ops"):
        trainer(split_batch(6))
        (trainer.model[0].bias * split_batch(0)).sum().item()
    assert launches[-1] == ("step", 1)


@only_on(2)
def test_a_bad_label_raises_on_replaying_and_eager_ranks_alike(launches, monkeypatch):
    """Unscaling parameters that are not on every rank reads values, and so raises the error."""
    if RANK == 0:
        monkeypatch.setenv("DISTRT_CUDA_OFF", f"{os.environ.get('DISTRT_CUDA_OFF', '')},graphs")
    first, second = (flow.placement("cuda", [rank]) for rank in range(2))
    model = layers()
    flow.distribute(model[0], first)
    flow.distribute(model[1], second)

    def loss(model, x, labels):
        logits = model[1](model[0](x).to_global(second, B))
        return flow.nn.functional.cross_entropy(logits, labels)

    trainer = trainer_of(model, True, loss=loss, scale=8)
    for step in range(4):
        trainer(batch(step, first, B), make([1] * 6, B, second))
    with pytest.raises(IndexError, match="9"):
        trainer(batch(0, first, B), make([9] * 6, B, second))
