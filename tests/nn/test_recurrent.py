"""The recurrent layers, packed sequences and weight normalization, against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import B, S, everywhere, make, transfers
from tests.nn.test_spatial import assert_close, twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections", "ignore:`torch.nn.utils.weight_norm` is deprecated"
)

#: How to build each layer, the shape of its input, and the dimension of the batch in that.
LAYERS = {
    "lstm": (lambda nn: nn.LSTM(2, 4, 2, bidirectional=True), (4, 3, 2), 1),
    "projected": (lambda nn: nn.LSTM(2, 4, 2, False, True, proj_size=3), (3, 4, 2), 0),
    "gru": (lambda nn: nn.GRU(2, 3, batch_first=True, bidirectional=True), (1, 4, 2), 0),
    "rnn": (lambda nn: nn.RNN(2, 3, 2, "relu", False), (4, 3, 2), 1),
    "lstm cell": (lambda nn: nn.LSTMCell(2, 4), (3, 2), 0),
    "gru cell": (lambda nn: nn.GRUCell(2, 4, bias=False), (3, 2), 0),
    "rnn cell": (lambda nn: nn.RNNCell(2, 4, nonlinearity="relu"), (3, 2), 0),
}
every_layer = pytest.mark.parametrize(("build", "shape", "dim"), LAYERS.values(), ids=LAYERS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def leaves(result):
    return [t for each in result for t in leaves(each)] if type(result) is tuple else [result]


def called_twice(layer, x):
    """The results of a call from zeros, and of one that goes on from its state."""
    first = layer(x)
    return leaves((first, layer(x, first if "Cell" in type(layer).__name__ else first[1])))


def assert_same_training(found, expected, ours, theirs):
    for mine, other in zip(found, expected, strict=True):
        assert_close(mine, other)
    for results in found, expected:
        sum(each.sin().sum() for each in results).backward()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, other.grad)


@pytest.mark.mpi
@every_layer
def test_a_split_batch_stays_split(build, shape, dim):
    ours, theirs = twins(build)
    ours.to_global(everywhere(), B)
    x = make(normal(*shape), S(dim))
    with transfers() as moved:
        found = called_twice(ours, x)
    assert (found[0].sbp, moved) == ((S(dim),), [])
    assert_same_training(found, called_twice(theirs, torch.tensor(normal(*shape))), ours, theirs)


@every_layer
def test_an_input_without_a_batch(build, shape, dim):
    ours, theirs = twins(build)
    x = normal(*shape).take(0, dim)
    found = called_twice(pickle.loads(pickle.dumps(ours)), flow.tensor(x))
    for mine, other in zip(found, called_twice(theirs, torch.tensor(x)), strict=True):
        assert_close(mine, other)
    assert repr(ours) == repr(theirs)


@pytest.mark.mpi
@pytest.mark.parametrize(("lengths", "batch_first"), [([4, 2, 2], False), ([1, 3, 2], True)])
def test_packed_sequences(lengths, batch_first):
    def run(m, layer, x):
        rnn, is_sorted = m.nn.utils.rnn, lengths[0] == max(lengths)
        packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=is_sorted)
        output, state = layer(packed, layer(packed)[1])
        padded, found_lengths = rnn.pad_packed_sequence(output, batch_first, -1.0, total_length=5)
        assert found_lengths.tolist() == lengths
        return [padded, *state]

    ours, theirs = twins(LAYERS["lstm"][0])
    ours.to_global(everywhere(), B)
    x = normal(3, 4, 2) if batch_first else normal(4, 3, 2)
    found, expected = run(flow, ours, make(x, S(0))), run(torch, theirs, torch.tensor(x))
    assert_same_training(found, expected, ours, theirs)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence(side):
    found, expected = (
        m.nn.utils.rnn.pad_sequence([m.tensor(normal(n, 2)) for n in (2, 3, 0)], False, 7, side)
        for m in (flow, torch)
    )
    assert_close(found, expected)


def test_dropout_is_between_the_layers_and_only_in_training():
    layer, x = flow.nn.GRU(2, 3, 2, dropout=1), flow.tensor(normal(4, 3, 2))
    (output, state), (other_output, other_state) = layer(x), layer(-x)
    assert output.equal(other_output) and output.all()
    assert not state[0].equal(other_state[0])
    assert not layer.eval()(x)[0].equal(output)


@pytest.mark.mpi
def test_zero_gathers_the_weights_once_for_all_steps():
    layer = flow.nn.LSTM(2, 32, batch_first=True).to_global(everywhere(), B)
    flow.nn.parallel.enable_zero(
        layer, flow.optim.SGD(layer.parameters(), lr=1), stage=3, prefetch_bytes=0
    )
    counts = []
    for steps in 2, 5:
        with transfers() as moved:
            layer(make(normal(4, steps, 2), S(0)))[0].sum().backward()
        counts.append(len(moved))
    assert counts[0] == counts[1]


def normalized_gru(nn):
    layer = nn.utils.weight_norm(nn.GRU(2, 3, batch_first=True), "weight_hh_l0")
    return nn.utils.weight_norm(layer, "weight_ih_l0", None)


@pytest.mark.mpi
@pytest.mark.parametrize("zero_stage", [0, 3])
def test_training_a_normalized_layer_in_a_graph(zero_stage):
    class Step(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.layer = ours
            self.add_optimizer(flow.optim.SGD(ours.parameters(), lr=0.5))
            self.config.set_gradient_accumulation_steps(2)
            self.config.enable_zero(bool(zero_stage), stage=zero_stage or 1, shard_min_size=1)

        def build(self, x):
            loss = self.layer(x)[0].square().mean()
            loss.backward()
            return loss

    ours, theirs = twins(normalized_gru)
    ours.to_global(everywhere(), B)
    step, optimizer = Step(), torch.optim.SGD(theirs.parameters(), lr=0.5)
    for scale in 1, 2:
        step(make(normal(24, 3, 2) * scale, S(0)))
        optimizer.zero_grad()
        theirs(torch.tensor(normal(24, 3, 2) * scale))[0].square().mean().backward()
        optimizer.step()
    for name, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], value)


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("sbp", [B, S(0), S(1)])
def test_weight_norm_of_a_global_layer(dim, sbp):
    ours, theirs = twins(lambda nn: nn.Conv1d(2, 3, 2, bias=False))
    flow.distribute(ours, everywhere(), {"weight": sbp})
    flow.nn.utils.weight_norm(ours, dim=dim)
    torch.nn.utils.weight_norm(theirs, dim=dim)
    assert ours.weight_g.sbp in [(B,), (sbp,)]
    x = normal(3, 2, 5)
    assert_same_training([ours(make(x, S(0)))], [theirs(torch.tensor(x))], ours, theirs)
    flow.nn.utils.remove_weight_norm(ours)
    assert (type(ours), ours.weight.sbp) == (flow.nn.Conv1d, (sbp,))
    assert_close(ours.get_parameter("weight"), theirs.weight)


def test_a_normalized_weight_follows_its_parameters_into_copies():
    layer = normalized_gru(flow.nn)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        twin.weight_hh_l0_g.detach().mul_(2)
        assert twin.weight_hh_l0.allclose(2 * layer.weight_hh_l0)
        flow.nn.utils.remove_weight_norm(twin, "weight_hh_l0")
        assert twin.weight_ih_l0.equal(layer.weight_ih_l0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda nn, t: nn.LSTM(2, 3, proj_size=3), ValueError, "proj_size"),
        (lambda nn, t: nn.GRU(2, 3, proj_size=1), ValueError, "proj_size"),
        (lambda nn, t: nn.RNN(2, 3, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda nn, t: nn.GRU(2, 3, dropout=2), ValueError, "dropout"),
        (lambda nn, t: nn.GRU(2, 3)(t(2)), ValueError, "3 dimensions"),
        (lambda nn, t: nn.GRU(2, 3)(t(0, 1, 2)), RuntimeError, "one time step"),
        (lambda nn, t: nn.GRU(2, 3)(t(4, 5, 2), t(1, 1, 3)), RuntimeError, r"\(5, 3\), not \(1, 3"),
        (lambda nn, t: nn.GRU(2, 3)(t(4, 5, 2), t(2, 5, 3)), RuntimeError, "1 layers"),
        (lambda nn, t: nn.LSTMCell(2, 3)(t(5, 2), t(5, 3)), TypeError, "pair"),
        (lambda nn, t: nn.utils.rnn.pack_padded_sequence(t(3, 2), [1, 2]), RuntimeError, "descend"),
        (lambda nn, t: nn.utils.rnn.pack_padded_sequence(t(3, 2), [4, 2]), RuntimeError, "1 to 3"),
        (
            lambda nn, t: nn.utils.weight_norm(normalized_gru(nn), "weight_hh_l0"),
            RuntimeError,
            "already normalized",
        ),
        (lambda nn, t: nn.utils.remove_weight_norm(nn.Linear(1, 1)), ValueError, "not normalized"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.nn, flow.ones)
