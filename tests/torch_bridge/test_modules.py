"""The modules that `from_torch` makes, and what `to_torch` makes of them."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import distrt as flow
from tests.layouts import B, S, everywhere
from tests.torch_bridge.pairs import Net, assert_agrees, assert_close, batch, converted, split


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)])
        self.layers[2].weight = self.layers[0].weight
        self.layers[0].bias.requires_grad = False
        self.register_buffer("scale", torch.arange(4.0), persistent=False)
        self.temperature = 2.0

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.scale / self.temperature

    def head(self):
        return self.layers[-1]


def test_names_ties_and_flags_are_kept():
    reference = Tied()
    model = flow.from_torch(copy.deepcopy(reference))
    assert isinstance(model, flow.nn.Module) and repr(model) == repr(reference)
    assert list(model.state_dict()) == list(reference.state_dict())
    for kind in ("named_parameters", "named_buffers"):
        found, expected = (getattr(each, kind)() for each in (model, reference))
        assert [(n, t.requires_grad) for n, t in found] == [
            (n, t.requires_grad) for n, t in expected
        ]
    assert model.head() is model.layers[2] and model.head().weight is model.layers[0].weight
    assert [type(each).__name__ for each in model.layers[1:]] == ["BatchNorm1d", "Linear"]


@pytest.mark.mpi
def test_buffers_are_updated_over_the_whole_batch():
    reference = Tied()
    model = assert_agrees(reference, batch())
    for name, expected in reference.named_buffers():
        assert_close(model.get_buffer(name), expected)


def test_conversions_take_pytorchs_dtypes_and_devices():
    model = flow.from_torch(Tied())
    assert model.to(torch.bfloat16) is model and model.scale.dtype == flow.bfloat16
    assert model.to(torch.device("cpu"), dtype=torch.float64).head().weight.dtype == flow.float64
    assert model.to(memory_format=torch.channels_last).scale.dtype == flow.float64
    assert model.layers[1].num_batches_tracked.dtype == flow.int64
    assert model.type(torch.float16).layers[1].num_batches_tracked.dtype == flow.float16


def test_save_pretrained_asks_for_to_torch_and_keeps_the_saved_weights(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(RuntimeError, match=r"call flow.to_torch\(model\) on all ranks"):
        flow.from_torch(llama).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_attributes_and_the_training_mode_are_the_pytorch_modules():
    original = Tied()
    model = flow.from_torch(original).eval()
    assert not original.layers[1].training and not model.layers[1].training
    before = model(batch())
    model.temperature = 4.0
    assert original.temperature == 4.0 and (model(batch()) * 2).tolist() == before.tolist()
    assert flow.from_torch(original) is model
    with pytest.raises(AttributeError, match="'Tied' object has no attribute 'missing'"):
        model.missing  # noqa: B018


def test_children_can_be_replaced_from_either_side():
    model, x = flow.from_torch(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Tanh())), batch()
    model[0] = ours = flow.nn.Linear(4, 2)
    del model[1]
    model.append(nn.Linear(2, 1))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert model(x).tolist() == model[2](ours(flow.from_torch(x)).tanh()).tolist()
    model.eval()
    assert not ours.training
    with pytest.raises(TypeError, match="0 is distrt's own Linear"):
        flow.to_torch(model)


@pytest.mark.mpi
def test_a_method_may_make_new_parameters():
    def grow(self, width):
        self.linear = nn.Linear(4, width)

    model = converted(Net(grow))
    model(7)
    assert [(type(p), p.shape[0], p.sbp) for p in model.parameters()] == [
        (flow.nn.Parameter, 7, (B,))
    ] * 2


def test_hooks_of_both_libraries_run_when_a_parent_calls():
    original = nn.Sequential(nn.Identity())
    original[0].register_forward_hook(lambda module, args, out: out + torch.ones(1))
    model, seen = flow.from_torch(original), []

    def double(module, args, out):
        seen.append((module, type(out)))
        return out * 2

    model[0].register_forward_hook(double)
    assert model(flow.ones(1)).item() == model[0](flow.ones(1)).item() == 4
    assert seen == [(model[0], flow.Tensor)] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(duplicate):
    model = flow.from_torch(Tied()).eval()
    twin, expected = duplicate(model), model(batch()).tolist()
    with flow.no_grad():
        model.head().weight.zero_()
    twin.head().register_forward_hook(lambda module, args, out: -out)
    assert (-twin(batch())).tolist() == expected != model(batch()).tolist()
    assert twin.head().weight is twin.layers[0].weight


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [0, 3])
def test_to_torch_gives_the_trained_values(stage):
    reference = Tied()
    model = converted(reference, sbp=B if stage else {"layers.0.weight": S(0)})
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    if stage:
        flow.nn.parallel.enable_zero(model, optimizer, stage)
    model(split(batch())).square().mean().backward()
    optimizer.step()
    reference(batch()).square().mean().backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    result = flow.to_torch(model)
    assert type(result) is Tied and result.head().weight is result.layers[0].weight
    assert not result.layers[0].bias.requires_grad and b"distrt" not in pickle.dumps(result)
    torch.testing.assert_close(result.state_dict(), reference.state_dict())
    assert_close(model(split(batch())), result(batch()))


@pytest.mark.mpi
def test_ddp_averages_the_gradients():
    reference = Net(lambda self, x: self.linear(x))
    model = flow.nn.parallel.DistributedDataParallel(flow.from_torch(copy.deepcopy(reference)))
    rows = batch(flow.env.get_world_size(), 4)
    model(rows[flow.env.get_rank()]).sum().backward()
    reference(rows).sum(1).mean().backward()
    assert_close(model.linear.weight.grad, reference.linear.weight.grad)
    assert type(flow.to_torch(model)) is Net


def test_a_module_that_is_refused_is_unchanged():
    original = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.complex64))
    with pytest.raises(NotImplementedError, match=r"1\.weight: distrt has no complex numbers"):
        flow.from_torch(original)
    assert type(original[0](batch())) is torch.Tensor
    with pytest.raises(TypeError, match="expected a PyTorch module or tensor"):
        flow.from_torch(flow.nn.ReLU())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_share_their_memory(dtype):
    theirs = torch.zeros(2, 3, dtype=dtype).t()
    ours = flow.utils.tensor.from_torch(theirs)
    theirs[0, 1] = 1
    flow.utils.tensor.to_torch(ours)[2, 0] = 1
    assert ours.tolist() == theirs.tolist() == [[0, 1], [0, 0], [1, 0]]
    with pytest.raises(BufferError, match="to_local"):
        flow.to_torch(ours.to_global(everywhere(), B))


def test_importing_distrt_does_not_import_pytorch():
    check = "import sys, distrt; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)
