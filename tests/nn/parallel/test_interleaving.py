"""Stages whose placements repeat, in `Pipeline` and in a graph, against one rank."""

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from tests.graph.staged import Staged, assert_same_state, eager_losses, momentum, through
from tests.graph.test_stages import Noting
from tests.layouts import RANK, WORLD, B, make, only_on

pytestmark = pytest.mark.mpi
mse = nn.functional.mse_loss
CYCLES = {4: [[[0], [1], [2], [3]], [[0, 1], [2, 3]]]}.get(WORLD, [[[r] for r in range(WORLD)]])
in_both_modes = pytest.mark.parametrize("as_graph", [False, True], ids=["eager", "graph"])


def trainer(stages, cycle, pieces, as_graph):
    """A function that takes a step on a batch, and returns its loss."""
    placements = [flow.placement("cpu", cycle[n % len(cycle)]) for n in range(len(stages))]
    for stage, placement in zip(stages, placements, strict=True):
        flow.distribute(stage, placement)
    if as_graph:

        def loss(x, y):
            return mse(through(stages, x), y.to_global(placements[-1], B))

        graph = Staged(stages, placements, loss, pieces)
        return lambda *batch: graph(*(make(x, B) for x in batch)).mean().item()
    pipeline = nn.parallel.Pipeline(stages, mse, pieces, interleave=True)
    optimizer = momentum(pipeline)

    def step(*batch):
        optimizer.zero_grad()
        loss = pipeline.step(*(make(x, B) for x in batch))
        optimizer.step()
        return loss.item()

    return step


def layers(count, first_to_drop):
    flow.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3 * (n >= first_to_drop)), nn.Tanh())
            for n in range(count)
        )
    )


@only_on(2, 3, 4)
@in_both_modes
@pytest.mark.parametrize("cycle", CYCLES, ids=str)
@pytest.mark.parametrize(
    ("laps", "extra", "pieces", "first_to_drop"),
    [(2, 0, 4, 0), (2, 0, 1, 0), (3, 0, 5, 3), (2, 1, 9, 0), (1, 1, 3, 99)],
)
def test_the_losses_are_those_of_one_rank(cycle, laps, extra, pieces, first_to_drop, as_graph):
    reference, model = (layers(laps * len(cycle) + extra, first_to_drop) for _ in range(2))
    batches = np.random.default_rng(0).standard_normal((2, 2, 2 * pieces, 3), np.float32)
    flow.manual_seed(1)
    expected = eager_losses(reference, lambda x, y: mse(reference(x), y), batches, pieces)
    step = trainer(list(model), cycle, pieces, as_graph)
    flow.manual_seed(1)
    np.testing.assert_allclose([step(*batch) for batch in batches], expected.mean(1), 1e-5)
    assert_same_state(model, reference)


@only_on(2)
@in_both_modes
def test_the_order_is_megatrons(as_graph):
    log = []
    stages = [Noting(log) for _ in range(4)]
    for stage in stages[2:]:
        stage.note = lambda letter, x, note=stage.note: note(letter.lower(), x)
    step = trainer(stages, CYCLES[0], 4, as_graph)
    for _ in range(2):
        log.clear()
        step(*np.ones((2, 4, 2), "float32"))
    # Capitals are a rank's first stage.
    assert "".join(log) == ["FFffFbFbfBfBbbBB", "FFfbfbFBFBfbfbBB"][RANK]


@only_on(2)
def test_by_default_a_stage_may_leave_a_tensor_for_a_later_one():
    left = []
    stages = [nn.Linear(2, 2) for _ in range(4)]
    stages[0].register_forward_hook(lambda module, args, out: left.append(args[0]))
    stages[2].register_forward_hook(lambda module, args, out: out * left[-1])
    for number, stage in enumerate(stages):
        flow.distribute(stage, flow.placement("cpu", [number % 2]))
    x = make(np.arange(16, dtype="float32").reshape(8, 2), B)
    whole, pieces = (nn.parallel.Pipeline(stages, mse, n).step(x, x).item() for n in (1, 4))
    assert pieces == pytest.approx(whole, rel=1e-5)
