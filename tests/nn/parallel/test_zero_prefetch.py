"""ZeRO-3 gathers parameters ahead of their use, and sums gradients behind backward."""

import copy
import functools
import gc
import pickle
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import distrt as flow
from distrt import _transport as transport
from distrt import nn
from distrt._core.distributed import buckets
from distrt.nn.parallel import enable_zero
from distrt.utils.checkpoint import checkpoint
from tests.layouts import RANK, WORLD, B, S, everywhere, make
from tests.nn.parallel.test_zero import on

pytestmark = pytest.mark.mpi
several = on(2, 3, 4)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
WIDTH = 7
#: A bucket then takes about one block.
SMALL = 1400


@pytest.fixture(autouse=True)
def small_gradient_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "SCATTER_BYTES", 150)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(width), nn.Linear(width, width)
        self.matrix = nn.Parameter(flow.randn(width, width) / width)
        # Most ranks have an empty shard of it.
        self.gain = nn.Parameter(flow.ones(1))

    def forward(self, x):
        return x + self.layer(self.norm(x)).tanh() @ self.matrix.T * self.gain


class Net(nn.Module):
    """Its embedding is also its head, and one block is frozen."""

    def __init__(self, width=WIDTH, depth=5, vocabulary=11):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList([Block(width) for _ in range(depth)])
        self.blocks[1].requires_grad_(False)
        self.order, self.recomputes = range(depth), False

    def forward(self, ids):
        x = self.table(ids)
        for block in (self.blocks[n] for n in self.order):
            x = checkpoint(block, x) if self.recomputes else block(x)
        return nn.functional.cross_entropy(nn.functional.linear(x, self.table.weight), ids)


class Train(nn.Graph):
    def __init__(self, model, optimizer, accumulation=1):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)
        self.config.set_gradient_accumulation_steps(accumulation)

    def build(self, ids):
        loss = self.model(ids)
        loss.backward()
        return loss


def job(prefetch_bytes, placement=None, sbp=None, mesh_axis=0, **sizes):
    """A model and its optimizer. With `prefetch_bytes` of False, they do not use ZeRO."""
    flow.manual_seed(0)
    model = flow.distribute(Net(**sizes), placement or everywhere(), sbp or {})
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    if prefetch_bytes is not False:
        enable_zero(model, optimizer, 3, mesh_axis, prefetch_bytes=prefetch_bytes)
    return model, optimizer


def batch(step=0, sbp=None, placement=None):
    return make(np.random.default_rng(step).integers(11, size=12), sbp or S(0), placement)


def eager_step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    optimizer.step()
    return loss


def stepper(model, optimizer, is_graph):
    return Train(model, optimizer) if is_graph else functools.partial(eager_step, model, optimizer)


def assert_as_without_zero(run, *where, **options):
    """`run(model, optimizer)` must give the same losses and weights as without ZeRO."""
    outcomes = []
    for prefetch_bytes in (False, SMALL, None):
        model, optimizer = job(prefetch_bytes, *where)
        losses = [loss.item() for loss in run(model, optimizer)]
        outcomes.append([*losses, *np.concatenate([p.numpy().ravel() for p in model.parameters()])])
    close(outcomes[1], outcomes[0], **options)
    close(outcomes[2], outcomes[0], **options)


def peak_of(step):
    """The most memory that a step has allocated at once."""
    gc.collect()
    tracemalloc.start()
    step(batch())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def gathers(trace):
    return [event for event in trace.events if event.kind == "all_gather"]


@several
@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("mode", ["plain", "autocast", "recomputed"])
def test_all_gathers_are_bucketed_and_in_the_background(mode, is_graph):
    found = {}
    for prefetch_bytes in (0, SMALL):
        model, optimizer = job(prefetch_bytes)
        model.recomputes = mode == "recomputed"
        if mode == "autocast":
            model.forward = flow.autocast("cpu", dtype=flow.bfloat16)(model.forward)
        step = stepper(model, optimizer, is_graph)
        step(batch())
        with flow.debug.trace() as trace:
            step(batch())
        found[prefetch_bytes] = gathers(trace), [p.numpy() for p in model.parameters()]
        scatters = [e.in_background for e in trace.events if e.kind == "reduce_scatter"]
        assert sum(scatters) >= 4 if prefetch_bytes else not any(scatters)
    (blocking, wanted), (prefetched, weights) = found.values()
    assert not any(event.in_background for event in blocking)
    assert all(e.in_background and e.explicit and "ahead" in e.reason for e in prefetched)
    assert {event.in_backward for event in prefetched} == {False, True}
    assert sum(e.nbytes for e in prefetched) == sum(e.nbytes for e in blocking)
    assert len(prefetched) < 0.6 * len(blocking)
    for first, second in zip(weights, wanted, strict=True):
        np.testing.assert_array_equal(first, second)


@several
def test_two_models_may_take_turns_without_backward():
    models = []
    with flow.no_grad():
        for _ in range(2):
            models.append(job(SMALL)[0])
            models[-1](batch())
        with flow.debug.trace() as trace:
            for number in (0, 1, 1, 0):
                models[number](batch())
    assert {event.in_background for event in gathers(trace)} == {True}


@several
def test_a_pipeline_prefetches_within_each_stage():
    def run(prefetch_bytes):
        flow.manual_seed(0)
        # Both stages have all ranks, as they do when a pipeline interleaves.
        stages = [nn.Sequential(Block(WIDTH), Block(WIDTH)) for _ in range(2)]
        model = flow.distribute(nn.ModuleList(stages), everywhere())
        enable_zero(model, None, 3, prefetch_bytes=prefetch_bytes)
        pipeline = nn.parallel.Pipeline(stages, nn.functional.mse_loss, 3)
        x = make(np.random.default_rng(0).normal(size=(12, WIDTH)).astype("float32"), S(0))
        with flow.debug.trace() as trace:
            for _ in range(2):
                pipeline.step(x, -x)
        assert any(event.in_background for event in gathers(trace)) == bool(prefetch_bytes)
        return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])

    close(run(SMALL), run(0))


def test_control_flow_may_change_between_steps():
    orders = [range(5), range(5), [0, 2, 4], [4, 3, 2, 1, 0], [0, 0, 1, 0], [], range(5), range(5)]

    def run(model, optimizer):
        for step, model.order in enumerate(orders):
            model.recomputes = step % 3 == 2
            with flow.no_grad():
                yield model(batch(step))
            model(batch(step)).backward()
            yield eager_step(model, optimizer, batch(step))

    assert_as_without_zero(run)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_may_end_in_an_exception(in_backward):
    def fail(*arguments):
        raise KeyError

    def hook(module, inputs, output):
        if not in_backward:
            fail()
        output.register_hook(fail)

    def run(model, optimizer):
        for step in range(4):
            if step != 2:
                with model.blocks[2].register_forward_hook(hook), suppress(KeyError):
                    eager_step(model, optimizer, batch(step))
            yield eager_step(model, optimizer, batch(step))

    assert_as_without_zero(run)


def through_numpy(weight):
    weight.to_local().numpy()[...] *= 0.5


def replace(weight):
    weight.data = weight.detach().clone().mul_(0.5)


WRITES = {
    "in place": lambda weight: weight.mul_(0.5),
    "data": lambda weight: weight.data.T.mul_(0.5),
    "local": lambda weight: weight.to_local().mul_(0.5),
    "numpy": through_numpy,
    "replaced": replace,
}


@pytest.mark.parametrize(
    ("name", "is_graph"), [*((name, False) for name in WRITES), ("in place", True), ("data", True)]
)
def test_a_parameter_may_be_written_after_it_was_prefetched(name, is_graph):
    def run(model, optimizer):
        @flow.no_grad()
        def write(block, inputs):
            WRITES[name](block.matrix)

        model.blocks[3].register_forward_pre_hook(write)
        step = stepper(model, optimizer, is_graph)
        return [step(batch(n)) for n in range(3)]

    assert_as_without_zero(run)


def test_backward_reads_the_cast_that_forward_made():
    def run(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            with flow.autocast("cpu", dtype=flow.bfloat16):
                loss = model(batch(step))
            model.blocks[3].layer.weight.data.mul_(-1 if step else 1)
            loss.backward()
            optimizer.step()
            yield loss

    assert_as_without_zero(run, atol=2e-3)


@pytest.mark.parametrize("is_graph", [False, True])
def test_one_rank_alone_may_write_its_shard_between_steps_or_in_each(is_graph):
    @flow.no_grad()
    def write(block, inputs):
        if RANK == 0:
            block.matrix.to_local().mul_(0.5)

    def run(prefetch_bytes):
        model, optimizer = job(prefetch_bytes)
        model.blocks[3].register_forward_pre_hook(write)
        step, losses = stepper(model, optimizer, is_graph), []
        for number in range(3):
            with flow.no_grad():
                losses += [model(batch()).item(), model(batch()).item()]
                for parameter in model.parameters() if RANK == 0 else ():
                    parameter.to_local().mul_(0.9)
            losses.append(step(batch(number)).item())
        return losses

    assert run(SMALL) == run(0)


def test_a_parameter_may_be_collected_on_some_ranks_only():
    def run(model, optimizer):
        with flow.no_grad():
            model(batch())
            optimizer.param_groups.clear()
            kept = [model.blocks.pop(2)][: RANK % 2]
            model.order = range(4)
            gc.collect()
            yield from (model(batch()) for _ in range(2))
            del kept

    assert_as_without_zero(run)


def test_a_graph_accumulates_micro_batches():
    def run(model, optimizer):
        graph = Train(model, optimizer, accumulation=3)
        return [graph(batch(step)).mean() for step in range(2)]

    assert_as_without_zero(run)


@on(4)
@pytest.mark.parametrize("is_graph", [False, True])
def test_a_mesh_with_tensor_parallelism(is_graph):
    mesh = flow.placement("cpu", [[0, 1], [2, 3]])
    splits = {"*.layer.weight": (B, S(0)), "*.layer.bias": (B, S(0)), "*.matrix": (B, S(1))}

    def run(model, optimizer):
        step = stepper(model, optimizer, is_graph)
        return [step(batch(n, (S(0), B), mesh)) for n in range(3)]

    assert_as_without_zero(run, mesh, splits)


@several
def test_ranks_outside_the_placement_take_no_part():
    some = flow.placement("cpu", list(range(1, WORLD)))
    losses = []
    for prefetch_bytes in (0, SMALL):
        graph = Train(*job(prefetch_bytes, some))
        found = [graph(batch(step, S(0), some)) for step in range(3)]
        losses.append([loss.to_global(everywhere(), B).item() for loss in found])
    assert losses[0] == losses[1]


@several
def test_training_goes_on_after_the_ranks_have_diverged():
    model, _ = job(SMALL)
    with flow.no_grad():
        wanted = [model(batch()).item() for _ in range(2)]
        lineage = model.table.weight._lineage
        model.table.weight._lineage += RANK
        with pytest.raises(transport.DivergenceError):
            model(batch())
        model.table.weight._lineage = lineage
        assert [model(batch()).item() for _ in range(2)] == wanted


@on(2)
@pytest.mark.parametrize("is_graph", [False, True])
def test_the_memory_is_bounded(is_graph):
    def peak(prefetch_bytes):
        step = stepper(*job(prefetch_bytes, width=256, depth=12), is_graph)
        step(batch())
        return peak_of(step)

    # The model has 6 MiB.
    blocking = peak(0)
    assert 0 < peak(1 << 20) - blocking < 1 << 20
    assert peak(16 << 20) - blocking > 2 << 20


@on(2)
@pytest.mark.parametrize("is_graph", [False, True])
def test_a_tied_weights_gradient_is_whole_at_most_twice(is_graph):
    model, optimizer = job(None, width=256, depth=2, vocabulary=1024)
    model.order = []
    step = stepper(model, optimizer, is_graph)
    step(batch())
    model.zero_grad()
    assert peak_of(step) < 2.6 * 4 * model.table.weight.numel()


@several
def test_a_gradient_that_two_weights_share_is_not_added_to():
    holder = flow.distribute(nn.ParameterList([flow.ones(6), flow.ones(6)]), everywhere())
    enable_zero(holder, None, 2)
    x = make(np.ones((4, 6), "float32"), S(0))
    (x * (holder[0] + holder[1]) + x * holder[0]).sum().backward()
    assert [p.grad.tolist() for p in holder] == [[8] * 6, [4] * 6]


@several
def test_the_setting_outlasts_copies():
    model, _ = job(SMALL)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double()):
        twin(batch())
        with flow.debug.trace() as trace:
            twin(batch()).backward()
        assert any(event.in_background for event in gathers(trace))


def test_bad_settings():
    model, optimizer = job(False)
    with pytest.raises(ValueError, match="prefetch_bytes must not be negative"):
        enable_zero(model, optimizer, 3, prefetch_bytes=-1)
    with pytest.raises(TypeError, match="prefetch_bytes must be an integer or None"):
        nn.Graph().config.enable_zero(stage=3, prefetch_bytes=1.5)
