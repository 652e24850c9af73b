"""PyTorch's own layers that do more than call one function."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn

import distrt as flow
from tests.layouts import everywhere
from tests.torch_bridge.pairs import (
    Net,
    assert_close,
    assert_same_gradients,
    batch,
    converted,
    split,
)

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::FutureWarning")]
LENGTHS = [2, 3, 1, 3, 2]


def plain(layer, x):
    return layer(x)


def first(layer, x):
    return layer(x)[0]


def packed(layer, x):
    sequences = rnn.pack_padded_sequence(x, torch.tensor(LENGTHS), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True)[0]


def padding():
    return torch.arange(3) >= torch.tensor(LENGTHS)[:, None]


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)


LAYERS = {
    "LSTM": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2), first),
    "GRU": (lambda: nn.GRU(4, 3, batch_first=True), first),
    "packed LSTM": (lambda: nn.LSTM(4, 3, bidirectional=True), packed),
    "packed GRU": (lambda: nn.GRU(4, 3, 2), packed),
    "LSTMCell": (lambda: nn.LSTMCell(4, 3), lambda layer, x: layer(x[:, 0])[1]),
    "weight norm as a hook": (lambda: nn.utils.weight_norm(nn.Conv1d(3, 2, 2)), plain),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(3, 2, 2), dim=2), plain),
    "spectral norm as a hook": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), plain),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), plain),
    "TransformerEncoder": (
        encoder,
        lambda layer, x: layer(x, src_key_padding_mask=padding()).cumsum(2) * ~padding()[..., None],
    ),
    "MultiheadAttention": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        lambda layer, x: layer(x, x, x, key_padding_mask=padding())[0],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_trains_and_evaluates_as_in_pytorch(name):
    make, call = LAYERS[name]

    def build():
        net = Net(lambda self, x: call(self.layer, self.linear(x)))
        net.layer = make()
        return net

    reference, model = build(), flow.distribute(flow.from_torch(build()), everywhere())
    x = batch(5, 3, 4)
    for _ in range(2):
        for module, given in ((model, split(x)), (reference, x)):
            module(given).square().sum().backward()
        assert_same_gradients(model, reference)
        with torch.no_grad(), flow.no_grad():
            for parameter in (*model.parameters(), *reference.parameters()):
                parameter.mul_(0.5)
    # Without gradients and in eval mode, PyTorch takes its fast paths.
    with torch.no_grad():
        assert_close(model.eval()(split(x)), reference.eval()(x))
    exported = flow.to_torch(model)
    torch.testing.assert_close(exported(x), reference(x))


def test_a_parameter_keeps_its_gradient_and_its_hooks():
    def build():
        net, seen = Net(lambda self, x: self.linear(x)), []
        net(batch()).sum().backward()
        net.linear.weight.register_hook(lambda grad: grad * torch.arange(4))
        net.linear.bias.register_post_accumulate_grad_hook(
            lambda bias: seen.append(bias.grad.tolist())
        )
        return net, seen, net.linear.bias.register_hook(lambda grad: -grad)

    (reference, expected, their_handle), (net, seen, handle) = build(), build()
    model = flow.distribute(flow.from_torch(net), everywhere())
    for _ in range(2):
        model(split(batch())).sum().backward()
        reference(batch()).sum().backward()
        assert_same_gradients(model, reference)
        handle.remove()
        their_handle.remove()
    assert seen == expected


def test_a_backward_hook_must_be_on_the_converted_module():
    def triple(module, inputs, outputs):
        return (inputs[0] * 3,)

    reference = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model = converted(reference)
    for each in (model, reference):
        each[1].register_full_backward_hook(triple)
    model(split(batch())).sum().backward()
    reference(batch()).sum().backward()
    assert_same_gradients(model, reference)
    with pytest.raises(NotImplementedError, match="on the module that from_torch returns"):
        converted(reference)(split(batch()))
