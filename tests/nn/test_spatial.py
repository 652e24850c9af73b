"""The layers for images and sequences, against PyTorch's."""

import math

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import B, S, everywhere, make

SEQUENCES, IMAGES, VOLUMES = (3, 4, 7), (3, 4, 5, 6), (3, 4, 2, 4, 6)
LAYERS = [
    (lambda nn: nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect"), SEQUENCES),
    (lambda nn: nn.Conv2d(4, 6, (3, 2), 2, (2, 1), groups=2, padding_mode="circular"), IMAGES),
    (lambda nn: nn.Conv2d(4, 2, 3, 1, 1, 2, bias=False, padding_mode="replicate"), IMAGES),
    (lambda nn: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), SEQUENCES),
    (lambda nn: nn.ConvTranspose2d(4, 3, 2, (2, 1), dilation=2), IMAGES),
    (lambda nn: nn.MaxPool1d(2, ceil_mode=True), SEQUENCES),
    (lambda nn: nn.MaxPool2d(3, 2, 1, 2), IMAGES),
    (lambda nn: nn.AvgPool1d(3, 2, 1, count_include_pad=False), SEQUENCES),
    (lambda nn: nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), IMAGES),
    (lambda nn: nn.AdaptiveAvgPool1d(3), SEQUENCES),
    (lambda nn: nn.AdaptiveAvgPool2d((None, 4)), IMAGES),
    (lambda nn: nn.AdaptiveMaxPool1d(3), SEQUENCES),
    (lambda nn: nn.AdaptiveMaxPool2d(2), IMAGES),
    (lambda nn: nn.Upsample(scale_factor=1.5, mode="bilinear", align_corners=True), IMAGES),
    (lambda nn: nn.ZeroPad2d((1, 0, -1, 2)), IMAGES),
    (lambda nn: nn.BatchNorm1d(4, momentum=None), (3, 4)),
    (lambda nn: nn.BatchNorm1d(4, affine=False, track_running_stats=False), SEQUENCES),
    (lambda nn: nn.BatchNorm2d(4, 0.1, 0.3, bias=False), IMAGES),
    (lambda nn: nn.GroupNorm(2, 4), IMAGES),
    (lambda nn: nn.InstanceNorm1d(3), (3, 7)),
    (lambda nn: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGES),
    (lambda nn: nn.LocalResponseNorm(3, 0.5), IMAGES),
    (lambda nn: nn.Conv3d(4, 2, 3, padding=1, padding_mode="replicate"), VOLUMES),
    (lambda nn: nn.Conv3d(4, 3, 2, 2), VOLUMES),
    (lambda nn: nn.ConvTranspose3d(4, 2, 2, (1, 2, 1), groups=2), VOLUMES),
    (lambda nn: nn.MaxPool3d((1, 2, 3)), VOLUMES),
    (lambda nn: nn.AvgPool3d(2, padding=1), VOLUMES),
    (lambda nn: nn.AdaptiveAvgPool3d((None, 3, 1)), VOLUMES),
    (lambda nn: nn.AdaptiveMaxPool3d(2), VOLUMES),
    (lambda nn: nn.BatchNorm3d(4), VOLUMES),
    (lambda nn: nn.InstanceNorm3d(4, affine=True), VOLUMES),
]


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-4)


def twins(build):
    torch.manual_seed(0)
    ours, theirs = build(flow.nn), build(torch.nn)
    ours.load_state_dict({k: flow.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    return ours, theirs


@pytest.mark.mpi
@pytest.mark.parametrize(("build", "shape"), LAYERS, ids=[repr(b(torch.nn)) for b, _ in LAYERS])
def test_training_and_evaluation_on_a_split_batch(build, shape):
    ours, theirs = twins(build)
    ours.to_global(everywhere(), B)
    rng = np.random.default_rng(0)
    for training in (True, True, False):
        values = rng.standard_normal(shape, np.float32)
        x, reference = make(values, S(0), requires_grad=True), torch.tensor(values).requires_grad_()
        found, expected = ours.train(training)(x), theirs.train(training)(reference)
        assert_close(found, expected)
        found.sin().sum().backward()
        expected.sin().sum().backward()
        assert_close(x.grad, reference.grad)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in ours.state_dict().items():
        assert value.sbp == (B,)
        assert_close(value, theirs.state_dict()[name])
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, other.grad)


def test_output_size_chooses_the_output_padding():
    ours, theirs = twins(lambda nn: nn.ConvTranspose2d(2, 1, 3, stride=(2, 3), padding=1))
    for size in [(5, 7), (6, 9), (1, 1, 6, 8)]:
        assert_close(ours(flow.ones(1, 2, 3, 3), size), theirs(torch.ones(1, 2, 3, 3), size))
    for size in [(7, 7), (4, 7), (5,)]:
        with pytest.raises(ValueError, match="output_size"):
            ours(flow.ones(1, 2, 3, 3), size)


@pytest.mark.parametrize("layer", [flow.nn.Conv2d, flow.nn.ConvTranspose2d])
def test_convolutions_start_uniform_within_their_fan_in(layer):
    flow.manual_seed(0)
    conv = layer(40, 80, 3, groups=2)
    bound = 1 / math.sqrt(conv.weight[0].numel())
    for parameter in conv.parameters():
        assert 0.8 * bound < parameter.abs().max().item() <= bound


def test_a_refused_batch_changes_nothing():
    norm = flow.nn.BatchNorm1d(2)
    for shape, error in [((1, 2), ValueError), ((2, 3), RuntimeError), ((2,), ValueError)]:
        with pytest.raises(error):
            norm(flow.ones(shape))
    assert [buffer.tolist() for buffer in norm.buffers()] == [[0, 0], [1, 1], 0]


@pytest.mark.parametrize("low", [flow.float16, flow.bfloat16])
def test_batch_norm_keeps_float32_state_under_autocast(low):
    model = flow.nn.Sequential(flow.nn.Conv2d(2, 3, 1), flow.nn.BatchNorm2d(3))
    with flow.autocast("cpu", low):
        out = model(flow.randn(2, 2, 3, 3))
    out.backward(out.detach())
    assert out.dtype == low
    state = [model[1].running_var, *(parameter.grad for parameter in model.parameters())]
    assert {each.dtype for each in state} == {flow.float32}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda nn: nn.Conv2d(3, 4, 1, groups=2), "groups"),
        (lambda nn: nn.Conv2d(3, 4, 1, stride=2, padding="same"), "stride"),
        (lambda nn: nn.Conv2d(3, 4, 1, padding="full"), "full"),
        (lambda nn: nn.Conv1d(3, 4, 1, padding_mode="wrap"), "padding_mode"),
        (lambda nn: nn.ConvTranspose2d(3, 4, 1, padding_mode="reflect"), "padding_mode"),
        (lambda nn: nn.GroupNorm(2, 3), "num_groups"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build(flow.nn)
