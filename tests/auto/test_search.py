"""`flow.auto.search` in real jobs."""

import copy
import dataclasses
import re
import signal

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from tests.auto.models import gpt, mlp, next_token, squared_error, train
from tests.checkpoint.support import from_all_ranks
from tests.layouts import WORLD, B, S, everywhere, only_on

pytestmark = pytest.mark.mpi


def tokens(rows=12):
    return flow.tensor(np.random.default_rng(0).integers(23, size=(rows, 64)))


@only_on(2, 4)
def test_a_wide_layer_with_few_rows_gets_tensor_parallelism():
    x = flow.ones(4, 256)
    strategy = flow.auto.search(mlp(), squared_error, (x,), everywhere())
    assert all(other == strategy for other in from_all_ranks(strategy))
    assert (strategy.batch_sbp, strategy.zero_stage, strategy.recompute) == ((B,), 0, [])
    assert strategy.sbp == {"0.weight": (S(0),), "0.bias": (S(0),), "2.weight": (S(1),)}
    expected = train(mlp(), squared_error, (x,))
    assert train(mlp(), squared_error, (x,), strategy) == pytest.approx(expected, abs=1e-5)


@only_on(3)
def test_a_narrow_layer_with_many_rows_gets_data_parallelism_on_the_ranks_given():
    ranks = flow.placement("cpu", [[2], [1]])
    strategy = flow.auto.search(mlp(8, 8), squared_error, (flow.ones(1 << 16, 8),), ranks)
    assert strategy.placement == flow.placement("cpu", [1, 2])
    assert (strategy.batch_sbp, strategy.sbp) == ((S(0),), {})


@only_on(2)
@pytest.mark.parametrize("batch_first", [False, True])
def test_data_parallelism_splits_the_samples_wherever_they_are(batch_first):
    model = nn.TransformerEncoderLayer(8, 1, 8, batch_first=batch_first)
    strategy = flow.auto.search(model, squared_error, (flow.ones(256, 256, 8),), everywhere())
    assert strategy.batch_sbp == (S(0) if batch_first else S(1),)


@only_on(1, 2)
def test_less_memory_costs_time_and_changes_no_value():
    loose = flow.auto.search(gpt(), next_token, (tokens(),), everywhere())
    limit = int(0.6 * loose.peak_bytes)
    tight = flow.auto.search(gpt(), next_token, (tokens(),), everywhere(), memory=limit)
    assert tight.recompute and not loose.recompute
    assert tight.peak_bytes <= limit and tight.step_seconds > loose.step_seconds
    expected = train(gpt(), next_token, (tokens(),))
    assert train(gpt(), next_token, (tokens(),), tight) == pytest.approx(expected, abs=1e-5)


@only_on(1, 2)
def test_the_smallest_peak_of_the_error_does_fit():
    arguments = mlp(), squared_error, (flow.ones(64, 256),), everywhere()
    with pytest.raises(RuntimeError, match=r"nothing fits in 1.0 KiB.*of optimizer state") as error:
        flow.auto.search(*arguments, memory=1024)
    smallest = int(re.search(r"(\d+) bytes", str(error.value))[1])
    assert flow.auto.search(*arguments, memory=smallest).peak_bytes == smallest


@only_on(1, 2)
def test_the_search_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    flow.distribute(model, everywhere())
    optimizer = flow.optim.AdamW(model.parameters())
    nn.parallel.enable_zero(model, optimizer, stage=3)
    x = flow.randn(6, 8, placement=everywhere(), sbp=S(0))
    squared_error(model, x).backward()
    optimizer.step()
    calls = []

    def loss_fn(model, x):
        calls.append(x)
        return squared_error(model, x)

    def snapshot():
        moments = [each for state in optimizer.state.values() for each in state.values()]
        gradients = [parameter.grad for parameter in model.parameters()]
        tensors = [*model.state_dict().values(), *gradients, *moments]
        return [(each._spec, each.tolist()) for each in tensors], flow.get_rng_state().tolist()

    before = snapshot()
    with flow.debug.trace() as trace, flow.no_grad():
        flow.auto.search(model, loss_fn, (x,), everywhere())
    assert snapshot() == before and not calls and not trace.events


@only_on(1)
@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_module_that_writes_to_its_state_or_its_input_is_not_recomputed(is_buffer):
    class Counting(nn.Sequential):
        def forward(self, x):
            self.count += 1
            return super().forward(x)

    def block(kind, *first):
        return kind(*first, nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8))

    model = nn.Sequential(
        block(Counting), block(nn.Sequential, nn.ReLU(True)), *(block(nn.Sequential) for _ in "abc")
    )
    if is_buffer:
        model[0].register_buffer("count", flow.zeros(()))
    else:
        model[0].count = 0
    arguments = model, squared_error, (flow.ones(4096, 8),), everywhere()
    limit = 0.8 * flow.auto.search(*arguments).peak_bytes
    chosen = flow.auto.search(*arguments, memory=limit).recompute
    assert "2" in chosen and not {"0", "1"} & set(chosen)


@only_on(4)
def test_a_mesh_that_the_models_code_cannot_use_is_passed_over():
    scale = flow.ones(256, placement=everywhere(), sbp=B)

    def loss_fn(model, batch):
        return squared_error(model, batch["x"] * scale) * batch["weight"] * batch["number"]

    batch = {"x": flow.ones(512, 256), "weight": flow.ones(()), "number": 2}
    assert flow.auto.search(mlp(), loss_fn, (batch,), everywhere()).placement == everywhere()


@only_on(2)
@pytest.mark.parametrize("is_pinned", [False, True])
def test_code_that_takes_shards_gets_those_of_a_split_batch(is_pinned):
    def loss_fn(model, x):
        y = model(x).to_global(sbp=S(0)) if is_pinned else model(x)
        return (x * y.to_local().square().to_global(everywhere(), S(0))).sum()

    model, x = mlp(), flow.ones(4, 256)
    expected = model(x).square().sum().item()
    strategy = flow.auto.search(model, loss_fn, (x,), everywhere(), memory=float("inf"))
    assert train(model, loss_fn, (x,), strategy, 1) == pytest.approx([expected], rel=1e-5)
    assert strategy.sbp or not is_pinned


@only_on(1)
def test_a_fork_does_not_run_the_programs_signal_handler(tmp_path):
    def loss_fn(model, x):
        signal.raise_signal(signal.SIGTERM)
        return squared_error(model, x)

    before = signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "saved").touch())
    try:
        flow.auto.search(mlp(4, 4), loss_fn, (flow.ones(2, 4),), everywhere())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert not (tmp_path / "saved").exists()


@only_on(2)
def test_a_model_of_pytorch_without_values():
    import torch

    def make():
        layers = [torch.nn.Linear(256, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 256)]
        return flow.from_torch(torch.nn.Sequential(*layers))

    with torch.device("meta"):
        empty = make()
    strategy = flow.auto.search(empty, squared_error, (torch.ones(4, 256),), everywhere())
    assert strategy.sbp["2.weight"] == (S(1),) and empty[0].weight.is_meta
    torch.manual_seed(0)
    model, batch = make(), (flow.ones(4, 256),)
    expected = train(copy.deepcopy(model), squared_error, batch)
    strategy = dataclasses.replace(strategy, recompute=["1"])
    assert train(model, squared_error, batch, strategy) == pytest.approx(expected, abs=1e-5)


@only_on(1, 2)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": None}, TypeError, "model must be a flow.nn.Module"),
        ({"model": nn.GELU()}, ValueError, "no parameter that requires grad"),
        ({"loss_fn": None}, TypeError, "loss_fn must be a function"),
        ({"loss_fn": lambda model, x: model(x)}, RuntimeError, "tensor of one element"),
        ({"loss_fn": lambda model, x: 1 / 0}, RuntimeError, "(?s)test_search.py.*ZeroDivision"),
        ({"batch": flow.ones(2, 4)}, TypeError, r"a tuple such as \(x,\)"),
        ({"batch": (np.ones((2, 4)),)}, TypeError, "not ndarray. Convert it"),
        ({"batch": ()}, ValueError, "holds no tensor"),
        ({"placement": [0]}, TypeError, "must be a flow.placement"),
        ({"memory": "1 GiB"}, TypeError, "a number of bytes"),
        ({"memory": 0}, ValueError, "above 0"),
        ({"memory": 0.5}, RuntimeError, "nothing fits"),
    ],
)
def test_bad_input_raises_on_every_rank(changes, error, message):
    good = {"model": mlp(4, 4), "loss_fn": squared_error, "batch": (flow.ones(2, 4),)}
    with pytest.raises(error, match=message):
        flow.auto.search(**good | {"placement": everywhere()} | changes)


@only_on(1)
def test_a_data_parallel_wrapper_is_refused():
    model = nn.parallel.DistributedDataParallel(mlp(4, 4))
    with pytest.raises(TypeError, match="Pass the module without it"):
        flow.auto.search(model, squared_error, (flow.ones(2, 4),), everywhere())


@only_on(2)
def test_ranks_with_different_batches_get_an_error():
    x = flow.ones(2 + flow.env.get_rank(), 4)
    with pytest.raises(RuntimeError, match=rf"rank {WORLD - 1} has a batch of shape \(3, 4\)"):
        flow.auto.search(mlp(4, 4), squared_error, (x,), everywhere())
