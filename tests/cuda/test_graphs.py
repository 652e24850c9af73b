"""Graphs on a GPU are captured, and give what eager mode gives."""

import copy
import functools
import gc
import math

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import capture, switches
from distrt._core.distributed import buckets
from distrt._core.tasks import Task, perform
from distrt._core.tensor import wrap
from distrt._graph.record import cache
from tests.cuda.captures import Scales, Trainer, adamw, compare, rows, sgd
from tests.graph.graphs import graph_of
from tests.graph.staged import Staged, assert_same_state, eager_losses, through
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, only_on

F = flow.nn.functional
pytestmark = pytest.mark.filterwarnings("error:nn.Graph")


@pytest.fixture
def launches(cuda, monkeypatch):
    """Gets one entry for each CUDA graph that is launched."""
    launched, launch = [], capture._Graph.launch

    def counting(graph):
        launched.append(id(graph))
        launch(graph)

    monkeypatch.setattr(capture._Graph, "launch", counting)
    return launched


@pytest.fixture
def model(cuda):
    flow.manual_seed(0)
    return Scales().cuda()


def with_dropout(model):
    model.dropout.p = 0.25
    return model


def overflowing(step):
    return rows(step) * (math.inf if step == 4 else 1)


def without_statistics(model):
    model.norm = flow.nn.Identity()
    return model


# Training


@pytest.mark.parametrize(
    "make_optimizer",
    [sgd, adamw, flow.optim.RMSprop, flow.optim.Adagrad],
    ids=lambda make: make.__name__,
)
def test_a_step_is_two_launches_and_no_wait(launches, model, make_optimizer):
    outcome = compare(launches, model, make_optimizer=make_optimizer, tolerance=1e-4)
    assert (outcome.launches, outcome.host_waits) == (2, 0)


def test_scaling_with_an_overflow_and_clipping(launches, model):
    options = {"scale": 64, "clips": True, "make_optimizer": adamw, "steps": 9}
    outcome = compare(launches, without_statistics(model), overflowing, **options)
    assert outcome.trainer.optimizer.state[outcome.trainer.model.weights[0]]["step"].item() == 8
    assert (outcome.launches, outcome.host_waits) == (4, 0)


def test_a_first_step_that_overflows(launches, model):
    outcome = compare(launches, without_statistics(model), lambda n: overflowing(n + 4), scale=64)
    assert outcome.launches == 3


@pytest.mark.parametrize("count", [6, 7])
def test_micro_batches_keep_their_own_values(launches, model, count):
    outcome = compare(
        launches,
        with_dropout(model),
        lambda n: rows(n, count),
        pieces=3,
        scale=8,
        clips=True,
        steps=4,
    )
    assert outcome.launches >= 3 and outcome.host_waits == 0


def test_signatures_take_turns(launches, model):
    outcome = compare(launches, model, lambda step: rows(step, 4 + step % 3), steps=15)
    assert outcome.trainer.graph.builds == 3 and outcome.launches == 2


def test_an_evicted_recording_leaves_the_others_intact(launches, model, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_RECORDINGS", 2)
    counts = [4, 4, 5, 5, 6, 5, 5, 4, 4, 4]
    outcome = compare(launches, model, lambda step: rows(step, counts[step]), steps=len(counts))
    assert outcome.trainer.graph.builds == 4 and outcome.launches == 2


def edit_settings(trainer):
    trainer.optimizer.param_groups[0].update(lr=0.3, momentum=0.5)


def end_weight_decay(trainer):
    trainer.optimizer.param_groups[0]["weight_decay"] = 0


def rebind(trainer):
    trainer.model.weights[1].data = trainer.model.weights[1].detach() * 2


def freeze(trainer):
    trainer.model.weights[0].requires_grad_(False)


def reload(trainer):
    trainer.graph.load_state_dict(copy.deepcopy(trainer.graph.state_dict()))


def forget_state(trainer):
    trainer.optimizer.state.clear()


def change_scaling(trainer):
    trainer.scaler.update(4.0)
    trainer.scaler.set_growth_factor(8.0)


def reseed(trainer):
    flow.manual_seed(2**63 + 9)


@pytest.mark.parametrize(
    "change",
    [edit_settings, end_weight_decay, rebind, freeze, reload, forget_state, change_scaling, reseed],
)
def test_a_change_between_calls_takes_effect(launches, model, change):
    def between(trainer, step):
        if step == 5:
            change(trainer)

    model = with_dropout(model) if change is reseed else model
    assert compare(launches, model, between=between, steps=11, scale=16).launches == 3


def test_betas_that_change_at_every_step_stay_captured(launches, model):
    def between(trainer, step):
        if step == 0:
            trainer.cycle = flow.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.05, 8)
        trainer.cycle.step()

    assert compare(launches, model, between=between, make_optimizer=adamw).launches == 2


def test_a_step_hook_that_is_added_after_the_capture_is_called(launches, model):
    calls = []

    def between(trainer, step):
        if step == 5:
            trainer.optimizer.register_step_post_hook(lambda *_: calls.append(trainer.is_graph))

    compare(launches, model, between=between, scale=16)
    assert calls == [False, False, True, True]


def test_a_copy_trains_by_itself(launches, model):
    class Train(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model.eval()
            self.add_optimizer(sgd(model.parameters()))

        def build(self, x):
            (loss := self.model(x).sum()).backward()
            return loss

    first = Train()
    for step in range(5):
        first(rows(step))
    second = copy.deepcopy(first)
    losses = [[graph(rows(step)).item() for graph in (first, second)] for step in range(5)]
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-5)


class Lagging(flow.optim.Optimizer):
    """Keeps each gradient, and steps by the one before."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @flow.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] * self.state[p].get("last", 0)
            self.state[p]["last"] = p.grad


def test_another_optimizer_may_keep_its_gradients(launches, model):
    assert compare(launches, model, make_optimizer=Lagging).launches == 1


def test_hooks_and_other_leaves_may_keep_their_gradients(launches, cuda):
    stepped, other = (flow.ones(4, device="cuda", requires_grad=True) for _ in range(2))
    seen = []
    stepped.register_hook(seen.append)
    graph = graph_of(lambda x: (x * (stepped + other)).sum().backward(), optimizer=sgd([stepped]))
    inputs = [rows(step).requires_grad_() for step in range(5)]
    for x in inputs:
        graph(x)
    sums = [x.detach().numpy().sum(0) for x in inputs]
    np.testing.assert_allclose([grad.numpy() for grad in seen], sums, atol=1e-5)
    np.testing.assert_allclose(other.grad.numpy(), np.sum(sums, 0), atol=1e-5)
    assert len({x.grad.sum().item() for x in inputs}) == 5 and launches


def test_a_bad_label_stops_a_captured_step(launches, model):
    trainer = Trainer(model, True, loss=lambda model, x, y: F.cross_entropy(model(x), y))
    for step in range(5):
        trainer(rows(step), flow.tensor([1] * 6, device="cuda"))
    before = model.weights[0].tolist()
    with pytest.raises(IndexError, match="9"):
        trainer(rows(0), flow.tensor([9] * 6, device="cuda")).item()
    assert model.weights[0].tolist() == before and launches


# Whole models


def classify(model, x, labels):
    return F.cross_entropy(model(x).flatten(0, -2), labels.flatten())


class Residual(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = flow.nn.ModuleList(
            flow.nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(2)
        )
        self.norms = flow.nn.ModuleList(flow.nn.BatchNorm2d(8) for _ in range(2))
        self.head = flow.nn.Linear(8, 8)

    def forward(self, x):
        x = F.max_pool2d(self.norms[0](self.convolutions[0](x)).relu(), 2)
        x = (self.norms[1](self.convolutions[1](x)) + x).relu()
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def images(step):
    return rows(step, 2, 128).reshape(2, 8, 4, 4), flow.tensor([step % 8, 1], device="cuda")


def tokens(step):
    ids = flow.tensor(np.random.default_rng(step).integers(16, size=(2, 5)), device="cuda")
    return ids[:, :-1], ids[:, 1:]


def gpt():
    return flow.models.GPT(vocab_size=16, context_length=4, width=16, layers=1, heads=2)


@pytest.mark.parametrize(
    ("make_model", "batch", "options"),
    [
        (Residual, images, {"tolerance": 5e-3}),
        (Residual, images, {"autocast": flow.float16, "scale": 128, "tolerance": 2e-2}),
        (gpt, tokens, {"autocast": flow.bfloat16, "clips": True, "tolerance": 2e-2}),
    ],
    ids=["convolutions", "convolutions in float16", "gpt"],
)
def test_whole_models(launches, make_model, batch, options):
    flow.manual_seed(0)
    outcome = compare(launches, make_model().cuda(), batch, loss=classify, steps=5, **options)
    assert outcome.launches > 0 and outcome.host_waits == 0
    # CuPy's own products cannot be captured.
    if switches.is_on("matmul"):
        # The weights' copies, forward with backward, and the optimizer's step.
        assert outcome.launches == 3 + ("scale" in options) + ("clips" in options)


# Inference


def repeated(build, *modules, calls=4):
    """A graph of `build`, once its results have been held to eager mode's."""
    graph, found = graph_of(build, *modules), []
    for run in (build, graph):
        flow.manual_seed(1)
        inputs = [rows(step) for step in range(calls)]
        with flow.no_grad():
            results = [run(x) for x in inputs]
        found.append([x.numpy() for each in (*results, inputs) for x in each])
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    return graph


def test_results_outlast_later_calls(launches, model):
    repeated(lambda x: (x, x.t(), model(x), model.weights[0][1:]), model.eval())
    assert len(launches) == 3


def test_a_written_input(launches):
    repeated(lambda x: [x.mul_(2)[1:].add_(1) + 1])
    assert len(launches) == 3


def test_random_ops_draw_what_eager_mode_draws(launches):
    def build(x):
        noise = flow.randn_like(x), flow.rand(3, device="cuda"), flow.rand(2)
        return [*noise, F.dropout(x), flow.randint(9, (5,), device="cuda"), x.sigmoid().bernoulli()]

    repeated(build)
    assert len(launches) == 3


def test_constants_are_uploaded_once(launches):
    def build(x):
        counts = flow.tensor([1.0, 2, 3, 4], device="cuda").add_(x[0])
        return [x.sin() * counts + (flow.arange(4) * 2).cuda() * flow.tensor(0.5), counts]

    repeated(build)
    assert len(launches) == 3


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: (x.cpu() * 2).cuda(),
        lambda x: x.sort(1).values,
        lambda x: x[flow.randperm(6, device="cuda")],
        lambda x: flow.cat([x] * 9)[3:9],
        lambda x: x.to(flow.device("cuda", flow.cuda.device_count() - 1)).cos().cuda(),
    ],
    ids=["the host", "a sort", "a permutation", "an upload", "another GPU"],
)
def test_work_between_segments(launches, middle):
    repeated(lambda x: [(middle(y := x.sin() + 1).exp() + y).tanh()])
    assert launches


def test_a_setting_that_kernels_read_is_captured_anew(launches, monkeypatch):
    def scaled(shard):
        return shard * (2 if switches.settings.matmul_tf32 else 3)

    graph = repeated(lambda x: [wrap(perform(Task("scaled", scaled), x._data), x._spec)])
    monkeypatch.setattr(switches.settings, "matmul_tf32", True)
    assert [graph(flow.ones(6, 4, device="cuda"))[0].max().item() for _ in range(3)] == [2] * 3


# Failures and memory


def test_a_task_that_spoils_a_capture_becomes_a_cut(launches, model):
    def waiting(shard):
        return shard * 0 + float(shard.max())

    def loss(model, x):
        peak = wrap(perform(Task("waiting", waiting), x.sin()._data), x._spec)
        return model(x + peak).square().mean()

    assert compare(launches, model, loss=loss, steps=8).launches == 3


def test_a_capture_that_keeps_failing_warns_once(launches, model, monkeypatch):
    captured = capture.CudaGraphPool._captured

    def failing(pool, work):
        if work.func.__name__ == "run_steps":
            return captured(pool, lambda: (work(), pool._stream.synchronize()))
        return captured(pool, work)

    monkeypatch.setattr(capture.CudaGraphPool, "_captured", failing)
    with pytest.warns(UserWarning, match="could not be captured") as caught:
        compare(launches, model, steps=9)
    assert len(caught) == 1 and not launches


def test_the_switch(launches, model, monkeypatch):
    off = [path for path in switches.PATHS if not switches.is_on(path)]
    monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join([*off, "graphs"]))
    compare(launches, model)
    assert not launches


def test_memory_is_near_eager_modes_and_comes_back(launches):
    def peak(is_graph):
        gc.collect()
        flow.cuda.empty_cache()
        flow.cuda.reset_peak_memory_stats()
        before = flow.cuda.memory_allocated()
        trainer = Trainer(Scales(12, 64).cuda(), is_graph)
        for step, count in enumerate([128] * 5 + [127] * 2 + [128]):
            trainer(rows(step, count, 64))
        del trainer
        gc.collect()
        assert flow.cuda.memory_allocated() - before < 4096
        return flow.cuda.max_memory_allocated() - before

    assert peak(True) < 1.2 * peak(False) and launches


# Several ranks


@pytest.mark.mpi
@pytest.mark.parametrize("pieces", [1, 2])
def test_data_parallel_replicas(launches, model, pieces):
    def replicated(model):
        return flow.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=40 / 2**20)

    options = {"wrap": replicated, "scale": 8, "clips": True, "pieces": pieces}
    outcome = compare(launches, without_statistics(model), lambda n: rows(n + RANK), **options)
    assert outcome.launches >= pieces


@pytest.mark.mpi
@pytest.mark.parametrize("is_off_on_rank_0", [False, True])
def test_a_split_batch(launches, cuda, monkeypatch, is_off_on_rank_0):
    is_off = is_off_on_rank_0 and RANK == 0
    off = [path for path in switches.PATHS if not switches.is_on(path)]
    monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join([*off, *["graphs"] * is_off]))
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 48)
    flow.manual_seed(0)
    model = flow.distribute(without_statistics(Scales(8, dropout=0.25)), everywhere("cuda"), B)

    def batch(step):
        return make(rows(step).numpy(), S(0), everywhere("cuda"))

    outcome = compare(launches, model, batch, between=lambda _, step: step == 5 and reseed(None))
    # On several ranks, each of two full buckets leaves before backward goes on.
    assert outcome.launches == (0 if is_off else 2 if WORLD == 1 else 4)


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [range(WORLD), [WORLD - 1]], ids=["everywhere", "last rank"])
def test_transfers_between_segments(launches, cuda, ranks):
    placement = flow.placement("cuda", list(ranks))
    flow.manual_seed(0)
    model = flow.distribute(without_statistics(Scales()), placement, S(0))

    def loss(model, x, labels):
        return F.cross_entropy(model(x.softmax(0)).cumsum(1), labels)

    def batch(step):
        return make(rows(step).numpy(), S(1), placement), make([step % 4] * 6, S(0), placement)

    outcome = compare(launches, model, batch, loss=loss, clips=True, steps=4)
    assert bool(outcome.launches) == (RANK in ranks)


@pytest.mark.mpi
@only_on(2)
def test_a_rank_that_captures_keeps_the_others_lineages(launches, cuda):
    """Rank 1 has no work on the GPU, and must treat a gradient on the host as rank 0 does."""
    first, second = (make([1.0, 2], B, requires_grad=True) for _ in range(2))

    def build(x):
        y = x.sin()
        (first + second).square().sum().backward()
        return y

    graph = graph_of(build, optimizer=flow.optim.SGD([first, second], lr=0.125))
    for _ in range(3):
        graph(make([0.0], B, flow.placement("cuda", [0])))
    assert (first * second).to_global(sbp=P).tolist() == [1 / 64, 1 / 16]
    assert bool(launches) == (RANK == 0)


def mean_square(stages, x):
    return through(stages, x).square().mean()


@pytest.mark.mpi
@only_on(2)
def test_micro_batches_in_a_pipeline_keep_their_own_values(launches, cuda):
    flow.manual_seed(0)
    stages = flow.nn.ModuleList(without_statistics(Scales(2, dropout=0.25)) for _ in range(2))
    stages[1].weights[1] = stages[0].weights[0]
    reference, placements = copy.deepcopy(stages), [flow.placement("cuda", [r]) for r in (0, 1)]
    for number in (1, 0):
        flow.distribute(stages[number], placements[number])
    loss = functools.partial(mean_square, stages)
    graph = Staged(stages, placements, loss, 5, recomputed=[stages[1]], clips=True)
    batches = [[rows(step, 12).numpy()] for step in range(5)]
    flow.manual_seed(1)
    losses = []
    for (x,) in batches:
        launched = len(launches)
        losses.append(graph(make(x, B, everywhere("cuda"))))
    assert len(launches) - launched >= 5 * (2 - RANK)
    flow.manual_seed(1)
    loss = functools.partial(mean_square, reference)
    expected = eager_losses(reference, loss, batches, 5, clips=True)
    np.testing.assert_allclose([each.numpy() for each in losses], expected, rtol=1e-5)
    assert_same_state(stages, reference)


@pytest.mark.mpi
@only_on(2)
def test_a_capture_keeps_no_whole_gradients_under_zero(launches, cuda, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTER_BYTES", 1)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    weights = flow.nn.ParameterList([flow.ones(64, 64) / 64 for _ in range(16)])
    stages = [flow.distribute(weights, everywhere("cuda"))]

    def loss(x):
        for weight in weights:
            x = (x.unsqueeze(1) * weight).sum(-1)
        return x.mean()

    graph = Staged(stages, [], loss, 1)
    graph.config.enable_zero(True, stage=3)
    x = make(np.ones((2, 64), "float32"), S(0), everywhere("cuda"))
    graph(x)
    before = flow.cuda.memory_allocated()
    losses = [graph(x).item() for _ in range(3)]
    assert launches and len(set(losses)) == 3
    # The captured step keeps this rank's shards of the 16 gradients, which is 8 whole ones.
    assert flow.cuda.memory_allocated() - before < (12 + 8) * 64 * 64 * 4
