import copy
import functools
import gc
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt import _transport as transport
from distrt import nn
from distrt._core.dispatch import foreach
from distrt._core.distributed import buckets
from distrt._core.state import state as modes
from distrt.nn.parallel import enable_zero
from distrt.utils.checkpoint import checkpoint
from distrt.utils.global_view import global_mode
from tests.checkpoint.support import from_all_ranks
from tests.layouts import (
    RANK,
    WORLD,
    B,
    P,
    S,
    assert_same_on_all_ranks,
    everywhere,
    make,
    placements,
    transfers,
)

every_stage = pytest.mark.parametrize("stage", [1, 2, 3])
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def on(*counts):
    """A test for these rank counts. On the others it is not collected."""
    return lambda test: pytest.mark.mpi(test) if WORLD in counts else None


def held(tensor):
    return 0 if tensor._data is None else tensor._data.size


def states(optimizer):
    return [v for state in optimizer.state.values() for k, v in state.items() if k != "step"]


# GPT


def gpt(**sizes):
    flow.manual_seed(0)
    sizes = {"vocab_size": 13, "context_length": 8, "width": 8, "layers": 1, "heads": 2} | sizes
    return flow.models.GPT(**sizes)


def adam(model):
    # The keys' bias has a gradient of rounding errors, which a small eps would blow up.
    return flow.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)


def tokens(step, placement=None, sbp=None):
    ids = np.random.default_rng(step).integers(13, size=(6, 6))
    return flow.tensor(ids) if placement is None else make(ids, sbp, placement)


def gpt_loss(model, ids):
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def train(model, optimizer, steps, *where):
    losses = []
    for step in steps:
        flow.manual_seed(step)
        optimizer.zero_grad()
        for half in (2 * step, 2 * step + 1):
            loss = gpt_loss(model, tokens(half, *where))
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append((loss.item(), norm.item()))
    return losses


@functools.cache
def losses_of_one_rank():
    model = gpt()
    return train(model, adam(model), range(4))


def job(stage, mesh_axis=None, ranks=None, device="cpu"):
    """With a `mesh_axis`, the other axis of a 2x2 mesh has tensor parallelism."""
    model = gpt()
    if mesh_axis is None:
        where = flow.placement(device, ranks or list(range(WORLD))), S(0)
        flow.distribute(model, where[0])
    else:
        where = flow.placement(device, [[0, 1], [2, 3]]), ((S(0), B), (B, S(0)))[mesh_axis]
        flow.distribute(model, where[0], model.tensor_parallel_sbp(2, 1 - mesh_axis))
    optimizer = adam(model)
    if stage:
        enable_zero(model, optimizer, stage, mesh_axis or 0)
    return model, optimizer, where


@on(1, 4)
@every_stage
@pytest.mark.parametrize("mesh_axis", [None, 0, 1] if WORLD == 4 else [None])
def test_gpt_has_the_losses_of_one_rank(stage, mesh_axis):
    model, optimizer, where = job(stage, mesh_axis)
    with mock.patch.object(foreach, "update", side_effect=AssertionError("not batched")):
        close(train(model, optimizer, range(2), *where), losses_of_one_rank()[:2])
    weight = model.blocks[0].mlp.hidden.weight
    partition = weight.numel() // WORLD
    whole = weight.numel() // (1 if mesh_axis is None else 2)
    assert held(optimizer.state[weight]["exp_avg"]) == partition
    assert held(weight.grad) == (partition if stage >= 2 else whole)
    assert held(weight) == (partition if stage == 3 else whole)


@on(4)
@pytest.mark.parametrize(
    "jobs",
    [[(3,), (1, None, [3, 0, 1]), (2, 0), (0,)], [(0,), (2,), (3, 1), (1,)]],
    ids=["from stage 3", "from none"],
)
def test_a_checkpoint_resumes_under_any_stage_and_rank_count(jobs, tmp_path):
    folder = from_all_ranks(tmp_path)[0]
    for step, arguments in enumerate(jobs):
        model, optimizer, where = job(*arguments)
        state = {"model": model, "optimizer": optimizer}
        if step:
            flow.checkpoint.load(folder / str(step - 1), state)
            if arguments[0]:
                assert 2 * sum(map(held, states(optimizer))) < sum(
                    x.numel() for x in states(optimizer)
                )
        close(train(model, optimizer, [step], *where), [losses_of_one_rank()[step]])
        flow.checkpoint.save(folder / str(step), state)


@on(2)
@every_stage
def test_a_graph_has_the_losses_of_one_rank(stage):
    model, optimizer, where = job(stage)

    class Step(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model
            self.add_optimizer(optimizer)

        def build(self, first, second):
            (gpt_loss(self.model, first) + (loss := gpt_loss(self.model, second))).backward()
            return loss, nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    graph = Step()
    for step in range(3):
        flow.manual_seed(step)
        results = graph(tokens(2 * step, *where), tokens(2 * step + 1, *where))
        close([each.item() for each in results], losses_of_one_rank()[step])


@on(2)
@pytest.mark.parametrize("from_files", [False, True])
def test_a_graph_is_sharded_before_its_state_is_loaded(from_files, tmp_path):
    class Step(nn.Graph):
        def __init__(self):
            super().__init__()
            self.layer = flow.distribute(nn.Linear(2, 4, bias=False), everywhere())
            self.optimizer = flow.optim.Adam(self.layer.parameters())
            self.add_optimizer(self.optimizer)

    saved, graph = Step(), Step()
    saved.layer.weight.sum().backward()
    saved.optimizer.step()
    graph.config.enable_zero(True, stage=3)
    if from_files:
        folder = from_all_ranks(tmp_path)[0] / "run"
        flow.checkpoint.save(folder, {"graph": saved})
        flow.checkpoint.load(folder, {"graph": graph})
    else:
        graph.load_state_dict(saved.state_dict())
    assert list(map(held, [graph.layer.weight, *states(graph.optimizer)])) == [4, 4, 4]
    assert graph.layer.weight.tolist() == saved.layer.weight.tolist()


@on(2)
@every_stage
def test_autocast_scaling_and_recomputation_are_as_without_zero(stage):
    def run(stage):
        model, optimizer, where = job(stage)
        scaler, losses = flow.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-34), []
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            with flow.autocast("cpu", dtype=flow.float16):
                loss = checkpoint(gpt_loss, model, tokens(step, *where))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append((loss.item(), scaler.get_scale()))
        return losses

    losses = run(stage)
    assert losses[0][1] == 64
    close(losses, run(0))


@on(2)
def test_stage_3_gathers_in_low_precision_and_caches_only_shards():
    layer = flow.distribute(nn.Linear(8, 8, bias=False), everywhere())
    enable_zero(layer, None, 3)
    x = make(np.ones((2, 8), "float32"), S(0), requires_grad=True)
    with flow.autocast("cpu", dtype=flow.bfloat16), transfers() as found:
        flow.autograd.grad(layer(x).sum(), x)
        assert max(entry.result.size for entry in modes.cast_cache.values()) == 32
    assert [(each.kind, each.nbytes) for each in found] == [("all_gather", 128)] * 2


@on(4)
def test_a_model_that_is_created_split_is_never_whole(monkeypatch):
    monkeypatch.setattr(buckets, "SCATTER_BYTES", 1 << 14)
    ids = tokens(0, everywhere(), S(0))[:4, :3].to_global(sbp=S(0))

    def peak_and_size():
        gc.collect()
        tracemalloc.start()
        with global_mode(True, everywhere(), S(0)):
            model = gpt(width=256, layers=3, dropout=0.0)
        with transfers() as found:
            enable_zero(model, None, 3)
        assert not found
        gpt_loss(model, ids).backward()
        model.generate(ids, 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, sum(4 * p.numel() for p in model.parameters())

    # The first run loads the kernels.
    with mock.patch.object(tracemalloc, "start"):
        peak_and_size()
    peak, whole = peak_and_size()
    # A quarter each of parameters and gradients, and one layer's whole weight and gradient.
    assert 0.5 * whole < peak < 0.85 * whole


@on(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_a_step_has_one_gather_and_backward_one_reduction(stage):
    model, optimizer, where = job(stage)
    loss = gpt_loss(model, tokens(0, *where))
    with transfers() as found:
        loss.backward()
        optimizer.step()
    assert [each.kind for each in found] == [
        ("all_reduce", "reduce_scatter")[stage - 1],
        "all_gather",
    ]


# Uses of a parameter


class Scale(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


USES = {
    "linear": lambda x, w: nn.functional.linear(x, w),
    "transposed": lambda x, w: x @ w.T,
    "few rows": lambda x, w: x @ w[1:3].T,
    "most rows": lambda x, w: x @ w[:11].T,
    "columns": lambda x, w: x @ w[:, 2:],
    "one row": lambda x, w: x * w[3],
    "one element": lambda x, w: x * w[3, 1],
    "chunks": lambda x, w: x @ w.chunk(2)[1].T,
    "reshaped": lambda x, w: x @ w.view(-1).view(12, 12),
    "detached": lambda x, w: x @ w.detach() + x @ w.data + x @ w,
    "cast": lambda x, w: x.double() @ w.double(),
    "scaled": lambda x, w: x @ (2 * w),
    "normalised": lambda x, w: x @ w.softmax(0),
    "lookup": lambda x, w: nn.functional.embedding(x.argmax(1), w) * x,
    "indexed": lambda x, w: w[x.argmax(1)] * x,
    "like": lambda x, w: x @ (w + flow.ones_like(w) + flow.full_like(w, 2, dtype=w.dtype)),
    "new": lambda x, w: x @ w @ w.new_ones(12, 12),
    "function": Scale.apply,
}


@on(3)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_under_stage_3_activations_stay_as_in_data_parallelism(use):
    rng = np.random.default_rng(0)
    inputs, values = (rng.normal(size=(n, 12)).astype("float32") for n in (5, 12))
    outcomes = []
    for is_sharded in (False, True):
        x, holder = make(inputs, S(0), requires_grad=True), nn.ParameterList([make(values, B)])
        if is_sharded:
            enable_zero(holder, None, 3)
        with transfers() as found:
            y = use(x, holder[0])
            with flow.no_grad():
                assert use(x, holder[0]).sbp == y.sbp == (S(0),)
            y.square().sum().backward()
        assert not [each for each in found if "(5, " in each.description]
        outcomes.append([each.numpy() for each in (y, x.grad, holder[0].grad)])
    for plain, sharded in zip(*outcomes, strict=True):
        np.testing.assert_allclose(sharded, plain, rtol=1e-4, atol=1e-3)


@on(2)
@pytest.mark.parametrize("name", ["linear", "transposed", "most rows", "chunks", "cast"])
def test_the_tape_keeps_only_shards(name):
    holder = flow.distribute(nn.ParameterList([flow.ones(12, 12)]), everywhere())
    enable_zero(holder, None, 3)
    y = USES[name](make(np.ones((2, 12), "float32"), S(0), requires_grad=True), holder[0])
    weights = [x for x, _ in y.grad_fn.saved_tensors() if x.shape != (2, 12)]
    assert [2 * held(x) for x in weights] == [weights[0].numel()]


@on(2)
def test_writes_and_state_dicts_work_on_shards():
    layer = flow.distribute(nn.Linear(3, 4), everywhere())
    enable_zero(layer, None, 3)
    twin, weight = copy.deepcopy(layer), layer.weight
    with transfers() as found, flow.no_grad():
        nn.init.trunc_normal_(weight)
        nn.init.kaiming_normal_(weight).copy_(flow.rand_like(weight))
        nn.init.ones_(weight).mul_(3).clamp_(max=2)
        weight.data.T.add_(1)
        weight[1] = 7
        twin.load_state_dict(layer.state_dict())
        twin.weight.lerp_(weight, 0.5)
    assert not found
    assert twin.weight[:, 0].tolist() == [3, 7, 3, 3]
    weight.data = weight.data * 2
    with flow.no_grad():
        weight[2:].zero_()
    assert (held(weight), weight[:, 0].tolist()) == (6, [6, 14, 0, 0])

    y = layer(make(np.ones((2, 3), "float32"), S(0), requires_grad=True))
    nn.init.zeros_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


# Awkward models and optimizers


class Awkward(nn.Module):
    """Uneven, empty and strided shards, and parameters that are 0-d, frozen, unused or tied."""

    def __init__(self):
        super().__init__()
        flow.manual_seed(1)
        self.first, self.second, self.unused = nn.Linear(6, 5), nn.Linear(5, 1), nn.Linear(2, 2)
        self.gain = nn.Parameter(flow.tensor(1.5))
        self.frozen = nn.Parameter(flow.rand(5), requires_grad=False)
        self.nothing = nn.Parameter(flow.zeros(0, 3))
        self.again = self.first.weight

    def forward(self, x):
        hidden = (self.first(x) * self.frozen).tanh() + x @ self.again.T
        return (self.second(hidden) * self.gain).square().mean() + self.nothing.sum()


class Lars(flow.optim.Optimizer):
    """A user's optimizer, with norms, a write to the gradient and an assignment to `.data`."""

    def __init__(self, params):
        super().__init__(params, {})

    @flow.no_grad()
    def step(self, closure=None):
        with flow.enable_grad():
            loss = closure()
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            velocity = self.state[p].setdefault("velocity", flow.zeros_like(p))
            velocity.mul_(0.5).add_(p.grad.add_(0.1 * p) / (1 + p.norm()))
            p.data = p.data - 0.1 * velocity
        return loss


OPTIMIZERS = {"sgd": functools.partial(flow.optim.SGD, lr=0.005, momentum=0.9), "user's": Lars}


def step(model, optimizer):
    values = np.linspace(-1, 2, 42, dtype="float32").reshape(7, 6)
    x = flow.tensor(values) if model.gain.is_local else make(values, S(0), model.gain.placement)

    def closure():
        optimizer.zero_grad()
        loss = model(x.to(model.gain.dtype))
        loss.backward()
        return loss

    return optimizer.step(closure).item()


@on(3)
@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("placement", [*placements(), flow.placement("cpu", [WORLD - 1])], ids=str)
def test_the_stage_can_change_between_any_two_steps(kind, placement):
    local, model = Awkward(), flow.distribute(Awkward(), placement)
    reference, optimizer = kind(local.parameters()), kind(model.parameters())
    for stage in (0, 1, 1, 2, 3, 3, 1, 3, 2):
        if stage:
            enable_zero(model, optimizer, stage)
            if local.first.weight.grad is not None:
                close(model.first.weight.grad.numpy(), local.first.weight.grad.numpy())
        close(step(model, optimizer), step(local, reference))
        assert stage == 0 or all(x.sbp != (B,) for x in states(optimizer) if x.numel() > 1)
    for ours, theirs in zip(model.parameters(), local.parameters(), strict=True):
        close(ours.numpy(), theirs.numpy())
    if placement == everywhere():
        assert_same_on_all_ranks(model.first.weight.to_local().numpy())


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda pair: pickle.loads(pickle.dumps(pair)),
    "dtype": lambda pair: (pair[0].double(), pair[1]),
    "placement": lambda pair: (pair[0].to_global(flow.placement("cpu", [1, 0])), pair[1]),
    "state dict": lambda pair: pair[1].load_state_dict(pair[1].state_dict()) or pair,
}


@on(2)
@every_stage
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_stage_outlasts(change, stage):
    local, model = Awkward(), flow.distribute(Awkward(), everywhere())
    reference, optimizer = (OPTIMIZERS["sgd"](each.parameters()) for each in (local, model))
    enable_zero(model, optimizer, stage)
    for _ in range(2):
        close(step(model, optimizer), step(local, reference))
        model, optimizer = change((model, optimizer))
    close(step(model, optimizer), step(local, reference))
    weight = model.first.weight
    sizes = [held(x) for x in (optimizer.state[weight]["momentum_buffer"], weight.grad, weight)]
    assert sizes == [15] * stage + [30] * (3 - stage)
    assert (2 * weight).sbp == (B,)


@on(4)
@every_stage
def test_parameters_on_several_placements_and_a_later_group(stage):
    halves = [flow.placement("cpu", ranks) for ranks in ([0, 1], [2, 3])]
    flow.manual_seed(2)
    local = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    layers = [flow.distribute(copy.deepcopy(x), at) for x, at in zip(local, halves, strict=True)]
    reference, optimizer = adam(local), adam(layers[0])
    enable_zero(layers[0], optimizer, stage)
    optimizer.add_param_group({"params": layers[1].parameters()})
    x = np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4)
    for _ in range(2):
        local(flow.tensor(x)).square().sum().backward()
        layers[1](
            layers[0](make(x, S(0), halves[0])).to_global(halves[1])
        ).square().sum().backward()
        reference.step()
        optimizer.step()
    close(layers[0].weight.numpy(), local[0].weight.numpy())
    close(layers[1].weight.numpy(), local[1].weight.numpy())
    assert sum(map(held, states(optimizer))) == 20


@on(2)
@every_stage
def test_a_users_step_moves_nothing_but_the_shares(stage):
    class Sign(flow.optim.Optimizer):
        @flow.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                mean = self.state[p].setdefault("mean", flow.zeros_like(p))
                p -= mean.lerp_(p.grad, 0.5).sign() + 0.5 * p

    holder = flow.distribute(nn.ParameterList([flow.ones(4), flow.ones(3, 2)]), everywhere())
    optimizer = Sign(holder.parameters(), {})
    enable_zero(holder, optimizer, stage)
    if stage == 3:
        optimizer.state[holder[0]]["mean"] = flow.zeros_like(holder[0])
    for p in holder:
        p.grad = flow.ones_like(p)
    with transfers() as found:
        optimizer.step()
    assert [each.kind for each in found] == ["all_gather"] * (stage < 3)
    assert list(map(held, states(optimizer))) == [2, 3]
    assert holder[1].tolist() == [[-0.5, -0.5]] * 3


@on(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_a_users_step_may_write_through_an_older_alias(stage):
    holder = flow.distribute(nn.ParameterList([flow.ones(3, 2)]), everywhere())
    weight, values = holder[0], holder[0].data

    class Direct(flow.optim.Optimizer):
        def step(self):
            values.sub_(weight.grad)

    optimizer = Direct([weight], {})
    enable_zero(holder, optimizer, stage)
    (3 * weight).sum().backward()
    optimizer.step()
    assert weight.to_local().tolist() == [[-2, -2]] * 3


@on(2)
@every_stage
def test_ranks_that_took_different_steps_are_found_out(stage):
    model = flow.distribute(Awkward(), everywhere())
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1 + RANK)
    enable_zero(model, optimizer, stage)
    with pytest.raises(transport.DivergenceError):
        step(model, optimizer)
        step(model, optimizer)


def test_bad_arguments_change_nothing():
    model = nn.Sequential(flow.distribute(nn.Linear(2, 2), everywhere()), nn.Linear(2, 2))
    optimizer = adam(model[0])
    with pytest.raises(RuntimeError, match=r"1\.weight is a local tensor.*flow\.distribute"):
        enable_zero(model, optimizer, 3)
    with pytest.raises(ValueError, match="stage must be 1, 2 or 3, not 0"):
        enable_zero(model[0], optimizer, 0)
    with pytest.raises(IndexError, match="mesh_axis 1 is out of range for weight"):
        enable_zero(model[0], optimizer, 3, mesh_axis=1)
    with pytest.raises(TypeError, match="optimizer must be"):
        enable_zero(model[0], 3)
    with pytest.raises(RuntimeError, match="partial sum"):
        enable_zero(flow.distribute(nn.Linear(2, 2), everywhere(), P), None)
    assert model[0].weight.sbp == (B,)
    enable_zero(model[0], optimizer)
    with pytest.raises(RuntimeError, match="add_param_group: a parameter is a local"):
        optimizer.add_param_group({"params": model[1].parameters()})
    assert len(optimizer.param_groups) == 1
