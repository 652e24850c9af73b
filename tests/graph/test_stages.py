"""Pipelines, ZeRO and recomputation in a graph, against one rank's eager training."""

import copy
import functools

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from distrt._core.distributed import buckets
from distrt._core.tasks import Effect, Task, perform
from distrt.nn.graph import GraphModule
from tests.checkpoint.support import from_all_ranks
from tests.graph.staged import Staged, assert_same_state, eager_losses, peak_bytes, through
from tests.layouts import RANK, WORLD, B, S, everywhere, make, only_on, transfers

F = nn.functional
pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error:nn.Graph")]
APART = [[rank] for rank in range(WORLD)]
PAIRS = [[0, 1], [2, 3]]


def on(ranks):
    return [flow.placement("cpu", each) for each in ranks]


def beside(x, other):
    return x.to_global(placement=other.placement, sbp=B) if x.is_global else x


# GPT


def gpt():
    flow.manual_seed(0)
    return flow.models.GPT(vocab_size=11, context_length=4, width=8, layers=4, heads=2, dropout=0.2)


def text(step):
    ids = np.random.default_rng(step).integers(11, size=(7, 5))
    return ids[:, :-1], ids[:, 1:]


def next_token_loss(stages, x, y):
    logits = through(stages, x)
    return F.cross_entropy(logits.flatten(0, 1), beside(y.flatten(), logits))


@functools.cache
def on_one_rank():
    model = gpt()
    loss = functools.partial(next_token_loss, [model])
    flow.manual_seed(1)
    return model, eager_losses(model, loss, list(map(text, range(3))), 5, clips=True)


def gpt_graph(ranks, *, splits_model=False, zero=None, recomputes=False):
    model, placements = gpt(), on(ranks)
    sbp = model.tensor_parallel_sbp(placements[0].ranks.ndim) if splits_model else B
    stages = model.pipeline_stages(placements, sbp)
    loss = functools.partial(next_token_loss, stages)
    recomputed = [model.blocks, model.head] if recomputes else []
    graph = Staged(stages, placements, loss, 5, recomputed=recomputed, clips=True)
    if zero:
        graph.config.enable_zero(True, stage=zero)
    flow.manual_seed(1)
    return model, graph


def train(graph, steps):
    return [graph(*(make(each, S(0)) for each in text(step))).numpy() for step in steps]


@only_on(4)
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (APART, {"recomputes": True}),
        (PAIRS, {"zero": 1}),
        (PAIRS, {"zero": 3, "recomputes": True}),
        (PAIRS, {"splits_model": True}),
        ([PAIRS], {"splits_model": True, "zero": 2}),
    ],
    ids=str,
)
def test_gpt_has_one_ranks_losses(ranks, options):
    reference, expected = on_one_rank()
    model, graph = gpt_graph(ranks, **options)
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=64))
    np.testing.assert_allclose(train(graph, range(3)), expected, rtol=1e-5)
    assert_same_state(model, reference)
    if zero := options.get("zero"):
        weight = model.blocks[0].mlp.hidden.weight
        state = next(iter(graph._optimizers)).state[weight]["momentum_buffer"]
        assert (state.sbp[0] is B, weight.sbp[0] is B) == (False, zero < 3)


@only_on(2)
def test_a_checkpoint_of_a_pipeline_resumes_under_zero(tmp_path):
    path = from_all_ranks(tmp_path)[0] / "saved"
    _, pipeline = gpt_graph(APART)
    train(pipeline, [0])
    flow.checkpoint.save(path, {"graph": pipeline})
    _, sharded = gpt_graph([[0, 1]] * 2, zero=3)
    flow.checkpoint.load(path, {"graph": sharded})
    np.testing.assert_allclose(train(sharded, [1, 2]), on_one_rank()[1][1:], rtol=1e-5)


@only_on(2)
def test_autocast_gives_one_ranks_losses():
    found = []
    for ranks, options in [([[0]], {}), (APART, {"zero": 3, "recomputes": True})]:
        _, graph = gpt_graph(ranks, **options)
        graph.config.enable_amp(True, dtype=flow.bfloat16)
        found.append(train(graph, range(2)))
    np.testing.assert_allclose(*found, rtol=2e-3)
    assert not np.allclose(found[0], on_one_rank()[1][:2], rtol=1e-5)


# The schedule


class Noting(nn.Linear):
    """Notes each forward and backward pass that this rank computes, in replays too."""

    def __init__(self, log):
        super().__init__(2, 2)
        # A graph would record again whenever a list among the attributes had changed.
        self.write = log.append

    def note(self, letter, x):
        task = Task("note", lambda shard: self.write(letter), Effect.ALWAYS)
        if x._data is not None:
            perform(task, x._data)

    def forward(self, x):
        self.note("F", y := super().forward(x))
        y.register_hook(functools.partial(self.note, "B"))
        return y


@only_on(4)
@pytest.mark.parametrize("pieces", [2, 6])
def test_the_order_is_one_forward_one_backward(pieces):
    log, placements = [], on(APART)
    stages = [flow.distribute(Noting(log), placement) for placement in placements]
    graph = Staged(stages, placements, lambda x: through(stages, x).sum(), pieces)
    x = make(np.ones((7, 2), "float32"), B)
    graph(x)
    log.clear()
    graph(x)
    ahead = min(WORLD - 1 - RANK, pieces)
    assert "".join(log) == "F" * ahead + "FB" * (pieces - ahead) + "B" * ahead


class Tied(nn.Module):
    """Moves its own activations and its shared weight, and tells the loss to every rank."""

    def __init__(self):
        super().__init__()
        flow.manual_seed(0)
        self.first, self.middle, self.last = nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, y):
        x = self.middle(beside(self.first(x), self.middle.weight)).tanh()
        x = self.last(beside(x, self.last.weight))
        loss = F.cross_entropy(F.linear(x, beside(self.first.weight, x)), beside(y, x))
        return loss.to_global(placement=everywhere(), sbp=B) if loss.is_global else loss


def tied_graph(pieces):
    model = Tied()
    for number, stage in enumerate(model.children()):
        flow.distribute(stage, flow.placement("cpu", [number % WORLD]))
    return model, Staged(list(model.children()), [None] * 3, model, pieces)


def labelled(step):
    return np.random.default_rng(step).integers(5, size=(2, 8))


def from_rank_0(batch):
    return [make(each, B, flow.placement("cpu", [0])) for each in batch]


@only_on(1, 2, 3)
def test_a_model_that_makes_its_own_moves():
    reference, (model, graph), batches = Tied(), tied_graph(3), list(map(labelled, range(3)))
    losses = [graph(*from_rank_0(batch)).numpy() for batch in batches]
    np.testing.assert_allclose(losses, eager_losses(reference, reference, batches, 3), rtol=1e-5)
    assert_same_state(model, reference)


@only_on(3)
def test_only_neighbours_meet_during_the_schedule():
    _, graph = tied_graph(4)
    inputs = from_rank_0(labelled(0))
    graph(*inputs)
    with transfers() as found:
        graph(*inputs)
    kinds = {"float32 (5, 3)": "w", "int64 (2,)": "y", "float32 (2, 3)": "x", "float32 ()": "l"}
    seen = "".join(v for each in found for k, v in kinds.items() if k in each.description)
    assert seen.replace("l", "") == ("x" * 16 if RANK == 1 else f"wyyyy{'x' * 8}w")
    # In its last backward pass, the middle stage gets the batch's count of labels from the last.
    schedule = seen[seen.index("x") : seen.rindex("x") + 1]
    assert schedule == ("x" * 15 + "lx" if RANK == 1 else "x" * 8) and seen.endswith("llll")


@only_on(2, 3)
def test_a_bad_label_raises_everywhere_and_changes_nothing():
    reference, (model, graph), (x, y) = Tied(), tied_graph(4), labelled(0)
    for _ in range(2):
        with pytest.raises(IndexError, match="9"):
            graph(*from_rank_0([x, np.where(np.arange(8) == 5, 9, y)]))
    assert_same_state(model, reference)
    expected = eager_losses(reference, reference, [(x, y)], 4)[0]
    np.testing.assert_allclose(graph(*from_rank_0([x, y])).numpy(), expected, rtol=1e-5)


def rows(step):
    return [np.random.default_rng(step).normal(size=(7, 2)).astype("float32")]


def compare_on_two_stages(stages, loss, **options):
    reference, placements = nn.ModuleList(copy.deepcopy(stages)), on([[0], [1]])
    stages = list(map(flow.distribute, stages, placements))
    graph = Staged(stages, placements, functools.partial(loss, stages), 3, **options)
    batches = list(map(rows, range(2)))
    losses = [graph(make(x, S(0))).numpy() for (x,) in batches]
    expected = eager_losses(reference, functools.partial(loss, reference), batches, 3)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_state(graph.stages, reference, 1e-4)


def squares(stages, x):
    return through(stages, x).square().mean()


@only_on(2)
@pytest.mark.parametrize("recomputes", [False, True])
def test_running_statistics_are_written_once_and_in_order(recomputes):
    flow.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()) for _ in range(2)]
    compare_on_two_stages(stages, squares, recomputed=stages if recomputes else ())


@only_on(2)
def test_a_frozen_first_stage():
    flow.manual_seed(0)
    compare_on_two_stages([nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)], squares)


@only_on(2)
def test_a_stage_may_contain_a_later_one():
    flow.manual_seed(0)
    outer = nn.Sequential(nn.Linear(2, 2), inner := nn.Linear(2, 2))
    reference, placements = copy.deepcopy(outer), on(APART)
    list(map(flow.distribute, outer, placements))
    graph = Staged([outer, inner], placements, functools.partial(squares, [outer]), 3)
    expected = eager_losses(reference, functools.partial(squares, [reference]), [rows(0)], 3)
    np.testing.assert_allclose(graph(make(rows(0)[0], B)).numpy(), expected[0], rtol=1e-5)
    assert_same_state(outer, reference)


class Counting(nn.Linear):
    """Its backward pass needs a buffer that the next forward pass changes."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("count", flow.zeros(()))

    def forward(self, x):
        self.count.add_(0.25)
        y = super().forward(x)
        y.register_hook(lambda grad: grad * self.count)
        return y


@only_on(2)
def test_micro_batches_that_must_not_overlap_run_in_turn():
    flow.manual_seed(0)
    with pytest.warns(UserWarning, match="one after another"):
        compare_on_two_stages([Counting(), nn.Linear(2, 2)], squares)


@only_on(2)
def test_an_input_gets_its_gradient():
    flow.manual_seed(0)
    stages, placements = [nn.Linear(2, 2), nn.Linear(2, 2)], on(APART)
    whole, x = flow.tensor(rows(0)[0], requires_grad=True), make(rows(0)[0], S(0))
    squares(copy.deepcopy(stages), whole).backward()
    stages = list(map(flow.distribute, stages, placements))
    Staged(stages, placements, functools.partial(squares, stages), 3)(x.requires_grad_())
    np.testing.assert_allclose(x.grad.numpy(), whole.grad.numpy(), rtol=1e-5, atol=1e-7)


@only_on(2)
def test_a_stage_has_one_placement():
    class Twice(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            for placement in on(APART):
                nn.Tanh().to(GraphModule).set_stage(0, placement)

    with pytest.raises(ValueError, match="stage 0 is on both"):
        Twice()()


# Memory


@only_on(2)
def test_zero_3_frees_each_gathered_parameter(monkeypatch):
    monkeypatch.setattr(buckets, "SCATTER_BYTES", 1)
    layers = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(12)])
    stages = [flow.distribute(layers, everywhere())]
    graph = Staged(stages, [], functools.partial(squares, stages), 2)
    graph.config.enable_zero(True, stage=3)
    weight_bytes = 256 * 256 * 4
    # The gradients' shards make up six weights. Keeping the gathered ones would add twelve.
    assert peak_bytes(graph, make(np.ones((4, 256), "float32"), S(0))) < 12 * weight_bytes
