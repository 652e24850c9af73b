import math

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file

import distrt as flow
from distrt import _transport as transport
from distrt.models._resnet import ResNet, resnet50
from tests.layouts import RANK, B, S, everywhere, make
from tests.models import torch_resnet

PRETRAINED = "timm/resnet50.a1_in1k"


def from_every_rank(value):
    return transport.current.gather_objects(
        transport.world_group(), transport.CollectiveDescriptor("test"), value
    )


def load(model, arrays):
    model.load_state_dict({name: flow.from_numpy(array) for name, array in arrays.items()})
    return model.to_global(everywhere(), B)


def test_resnet50_starts_like_torchvision():
    flow.manual_seed(0)
    model = resnet50()
    with torch.device("meta"):
        reference = torch_resnet.resnet50()
    shapes = [[(k, tuple(v.shape)) for k, v in m.state_dict().items()] for m in (model, reference)]
    assert shapes[0] == shapes[1]
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
    for module in model.modules():
        if isinstance(module, flow.nn.Conv2d):
            fan_out = module.out_channels * math.prod(module.kernel_size)
            assert module.weight.std().item() == pytest.approx(math.sqrt(2 / fan_out), rel=0.05)
        elif isinstance(module, flow.nn.BatchNorm2d):
            assert (module.weight == 1).all() and (module.bias == 0).all()


@pytest.mark.mpi
def test_a_training_step_on_a_split_batch():
    """In float64, where rounding cannot move a ReLU or a maximum to its other side."""
    torch.manual_seed(0)
    theirs = torch_resnet.ResNet((1, 2, 1, 1), 5, width=2).double()
    ours = ResNet((1, 2, 1, 1), 5, width=2).double()
    load(ours, {name: value.numpy() for name, value in theirs.state_dict().items()})
    images, labels = np.random.default_rng(0).standard_normal((3, 3, 37, 40)), np.array([4, 0, 2])

    def step(m, model, x, y):
        optimizer = m.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loss = m.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return {"loss": loss.detach(), **model.state_dict()}

    found = step(flow, ours, make(images, S(0)), make(labels, S(0)))
    for name, want in step(torch, theirs, torch.tensor(images), torch.tensor(labels)).items():
        assert found[name].sbp == (B,)
        np.testing.assert_allclose(found[name].numpy(), want.numpy(), atol=1e-8, err_msg=name)


def pretrained_weights():
    try:
        path, problem = hf_hub_download(PRETRAINED, "model.safetensors"), None
    except LocalEntryNotFoundError as error:
        path, problem = None, f"the hub cannot be reached for {PRETRAINED}: {error}"
    for reason in filter(None, from_every_rank(problem)):
        pytest.skip(reason)
    return load_file(path)


def logits_in_pytorch(weights, images):
    with torch.device("meta"):
        model = torch_resnet.resnet50().eval()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()}, assign=True)
    with torch.no_grad():
        return model(torch.tensor(images)).numpy()


@pytest.mark.mpi
def test_pretrained_logits_on_a_split_batch():
    weights = pretrained_weights()
    patches = np.random.default_rng(0).standard_normal((3, 3, 6, 6), np.float32)
    images = patches.repeat(16, axis=2).repeat(16, axis=3)
    expected = from_every_rank(logits_in_pytorch(weights, images) if RANK == 0 else None)[0]
    assert np.abs(expected[0] - expected[1]).max() > 0.5
    with flow.no_grad():
        logits = load(resnet50(), weights).eval()(make(images, S(0)))
    assert logits.sbp == (S(0),)
    np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=1e-3)
