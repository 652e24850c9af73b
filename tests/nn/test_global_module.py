"""Modules and `flow.distribute` across ranks."""

import copy
import gc

import numpy as np
import pytest

import distrt as flow
from distrt import nn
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
    sbps,
    transfers,
)

pytestmark = pytest.mark.mpi

WHOLE = np.arange(15, dtype=np.float32).reshape(5, 3)


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        flow.manual_seed(seed)
        self.embed = nn.Embedding(5, 3)
        self.mix = nn.Linear(3, 3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", flow.randn(5))
        self.register_buffer("calls", flow.tensor(seed))

    def forward(self, ids):
        return (self.head(self.mix(self.embed(ids))) + self.offset).square().mean()


def backward(model):
    weight = model.mix.weight
    ids = [4, 0, 2]
    model(make(ids, B, weight.placement) if weight.is_global else flow.tensor(ids)).backward()


def train(model, optimizer):
    optimizer.zero_grad()
    backward(model)
    optimizer.step()


def values(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("array", [WHOLE, WHOLE.astype(np.int8), WHOLE > 6], ids=lambda a: a.dtype)
def test_distribute_takes_the_first_ranks_tensor(array):
    for placement in [*placements(), flow.placement("cpu", [WORLD - 1])]:
        is_first = placement.ranks.flat[0] == RANK
        for sbp in sbps(2, placement):
            local = flow.tensor(array if is_first else np.ones_like(array))
            result = flow.distribute(local, placement, sbp)
            local.zero_()
            assert (result.placement, result.sbp) == (placement, sbp)
            np.testing.assert_array_equal(result.numpy(), array)


def test_distribute_sends_each_rank_only_its_shard():
    with transfers() as moved:
        result = flow.distribute(flow.ones(12, 3), everywhere(), S(0))
    assert sum(transfer.nbytes for transfer in moved) <= result.to_local().numpy().nbytes


def test_the_most_literal_pattern_wins():
    patterns = {"*": S(0), "mix.weight": S(1), "mix.*": P, "off*": S(0)}
    model = flow.distribute(Tied(seed=RANK), everywhere(), patterns)
    found = {name: tensor.sbp[0] for name, tensor in model.state_dict().items()}
    assert found == {
        "offset": S(0),
        "calls": B,
        "embed.weight": S(0),
        "mix.weight": S(1),
        "mix.bias": P,
        "head.weight": S(0),
    }
    assert_close(values(model), values(Tied(seed=0)))


@pytest.mark.parametrize(
    ("sbp", "message"),
    [
        ({"mix.weight": S(0), "mixx.*": S(0)}, "'mixx.\\*' matches no parameter"),
        ({"embed.*": S(0), "head.*": S(1)}, "embed.weight and head.weight are tied"),
        (S(1), "mix.bias.*split\\(1\\)"),
    ],
)
def test_bad_patterns_change_nothing(sbp, message):
    model = Tied()
    with pytest.raises(ValueError, match=message):
        flow.distribute(model, everywhere(), sbp)
    assert all(tensor.is_local for tensor in model.state_dict().values())


def test_a_failed_to_global_changes_nothing():
    layer = nn.Linear(3, 2)
    with pytest.raises(ValueError, match=r"split\(1\).*\n.*at bias"):
        layer.to_global(everywhere(), S(1))
    assert layer.weight.is_local and layer.weight.shape == (2, 3)


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_all_raise():
    with pytest.raises(RuntimeError, match="rank 0 has a tensor of shape"):
        flow.distribute(flow.ones(2 + RANK), everywhere(), S(0))
    layer = nn.Linear(2, 2)
    if RANK == 1:
        layer.bias.grad = flow.ones(2)
    with pytest.raises(RuntimeError, match="rank 1 has bias with grad"):
        layer.to_global(everywhere(), B)


def test_training_goes_on_through_every_conversion():
    last = flow.placement("cpu", [WORLD - 1])
    conversions = [
        lambda model: flow.distribute(model, everywhere(), {"head.weight": S(0), "mix.w*": S(1)}),
        lambda model: model.double(),
        lambda model: flow.distribute(model, last, {"mix.bias": P}),
        lambda model: model.to_global(everywhere(), B),
        lambda model: model.to_local(),
        lambda model: model.to_global(everywhere(), B),
    ]
    model, reference = Tied(), Tied()
    parameters = list(model.parameters())
    optimizer, expected = (flow.optim.Adam(m.parameters(), lr=0.1) for m in (model, reference))
    train(model, optimizer)
    train(reference, expected)
    for conversion in conversions:
        optimizer.zero_grad()
        backward(model)
        assert conversion(model) is model
        for parameter in parameters:
            state = optimizer.state[parameter]
            assert parameter.grad._spec is state["exp_avg"]._spec is parameter._spec
        optimizer.step()
        train(reference, expected)
        assert_close(values(model), values(reference))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_an_optimizer_that_only_one_rank_has_collected_is_ignored():
    model = Tied()
    optimizer = flow.optim.Adam(model.parameters())
    train(model, optimizer)
    optimizer.cycle = optimizer
    del optimizer
    if RANK == 0:
        gc.collect()
    assert flow.distribute(model, everywhere(), S(0)).mix.weight.sbp == (S(0),)


def test_ranks_outside_the_placement_go_local_and_back():
    first = flow.placement("cpu", [0])
    model, reference = flow.distribute(Tied(), first), Tied()
    optimizer, expected = (flow.optim.Adam(m.parameters(), lr=0.1) for m in (model, reference))
    for _ in range(2):
        train(model, optimizer)
        train(reference, expected)
        model.to_local().to_global(first, B)
    assert_close(values(model), values(reference))


def test_to_global_joins_pieces_and_to_local_returns_them():
    layer = nn.Linear(3, 2)
    nn.init.constant_(layer.bias, RANK)
    layer.to_global(everywhere(), S(0))
    assert layer.weight.shape == (2 * WORLD, 3)
    assert layer.bias.tolist() == np.repeat(range(WORLD), 2).tolist()
    assert layer.to_local().bias.tolist() == [RANK, RANK]


def test_each_rank_seeded_with_its_number_still_has_one_model():
    flow.manual_seed(RANK)
    layer = nn.Linear(3, 2).to_global(everywhere(), B)
    before = layer.weight.numpy()
    layer(make(WHOLE, S(0))).sum().backward()
    flow.optim.SGD(layer.parameters(), lr=0.1).step()
    assert_same_on_all_ranks(layer.weight.to_local().numpy())
    np.testing.assert_allclose(layer.weight.numpy(), before - 0.1 * WHOLE.sum(0), rtol=1e-5)


def test_deepcopy_on_one_rank():
    model = flow.distribute(Tied(), everywhere(), {"embed.weight": S(0)})
    before = model.embed.weight.to_local().tolist()
    twin = copy.deepcopy(model) if RANK == 0 else None
    train(model, flow.optim.SGD(model.parameters(), lr=0.5))
    if twin is not None:
        assert twin.head.weight is twin.embed.weight
        assert (twin.embed.weight.sbp, twin.mix.weight.sbp) == ((S(0),), (B,))
        assert twin.embed.weight.to_local().tolist() == before
        assert model.embed.weight.to_local().tolist() != before


def test_load_state_dict_keeps_layouts():
    expected = values(Tied(seed=0))
    elsewhere = flow.distribute(Tied(seed=0), placements()[-1])
    for source in (Tied(seed=RANK), elsewhere, flow.distribute(Tied(0), everywhere(), S(0))):
        model = flow.distribute(Tied(seed=9), everywhere(), {"*.weight": S(1), "*.bias": P})
        model.load_state_dict(source.state_dict())
        assert (model.mix.weight.sbp, model.mix.bias.sbp) == ((S(1),), (P,))
        assert_close(values(model), expected)
    local = Tied(seed=9)
    local.load_state_dict(model.state_dict())
    assert local.mix.weight.is_local
    assert_close(values(local), expected)


def test_layers_are_created_sharded_inside_global_mode():
    def layers(sbp):
        flow.manual_seed(3)
        with flow.utils.global_view.global_mode(True, everywhere(), sbp):
            return nn.Sequential(nn.Embedding(5, 3, padding_idx=-1), nn.Linear(3, 5, device="cpu"))

    model = layers(S(0))
    assert all(p.sbp == (S(0),) for p in model.parameters())
    assert model[0].weight.tolist()[4] == [0, 0, 0]
    assert_close(values(model), values(layers(B)))
