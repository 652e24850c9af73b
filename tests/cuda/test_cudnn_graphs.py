"""The real cuDNN accepts our graphs, and the stand-in spells things as it does."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import distrt as flow
from distrt._backends.cuda.compiler import Launcher
from distrt._backends.cuda.cudnn import Choice, Routine
from distrt._backends.cuda.tuned import FAMILIES
from distrt.models._gpt import Attention
from distrt.nn import functional
from distrt.nn.attention.bias import causal_lower_right
from tests.cuda.modes import HAS_GPU
from tests.cuda.tuned import switched_off

pytestmark = pytest.mark.nvidia
without_gpu = pytest.mark.skipif(HAS_GPU, reason="With a GPU, cuDNN runs the graphs instead.")

DTYPES = [flow.float32, flow.float16, flow.bfloat16]


@pytest.fixture
def problems(cuda, monkeypatch):
    """Collects what would be asked of cuDNN. Neither it nor our own kernels compute anything."""
    asked = {}
    monkeypatch.setattr(Routine, "__call__", lambda self, *_: asked.setdefault(self.problem, True))
    monkeypatch.setattr(Launcher, "__call__", lambda *_: None)
    with switched_off(*set(FAMILIES) - {"convolution", "batch_norm", "attention"}):
        yield asked


def assert_accepted(jobs, folder):
    """Each job is a problem, a choice, and whether a plan is also built."""
    path = folder / "jobs.pickle"
    path.write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-m", "tests.cuda.deviceless_cudnn", path]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def both_ways(function, *shapes, dtype):
    leaves = [flow.empty(shape, dtype=dtype, device="cuda").requires_grad_() for shape in shapes]
    out = function(*leaves)
    flow.autograd.grad(out, leaves, out.detach())


def resnet_layers():
    """One of each of ResNet-50's different layers, with the shape of one sample of its input."""
    model, layers = flow.models.resnet50(), {}

    def note(module, inputs):
        shape = tuple(inputs[0].shape[1:])
        layers[repr(module), shape] = module, shape

    for module in model.modules():
        if isinstance(module, flow.nn.Conv2d | flow.nn.BatchNorm2d):
            module.register_forward_pre_hook(note)
    model.eval()(flow.zeros(0, 3, 224, 224))
    return layers.values()


@without_gpu
def test_resnet50(problems, tmp_path):
    for module, shape in resnet_layers():
        for dtype in DTYPES:
            if isinstance(module, flow.nn.BatchNorm2d):
                both_ways(module.train().to("cuda"), (16, *shape), dtype=dtype)
                continue

            def convolve(x, weight, module=module):
                return functional.conv2d(x, weight, None, module.stride, module.padding)

            for batch in (1, 16):
                both_ways(convolve, (batch, *shape), tuple(module.weight.shape), dtype=dtype)

    nodes = [problem.node for problem in problems]
    assert nodes.count("conv_wgrad") == 23 * len(DTYPES) * 2
    assert nodes.count("batchnorm") == nodes.count("batchnorm_backward") > 0
    jobs = [(problem, Choice(), True) for problem in problems]
    for problem in problems:
        if problem.node.startswith("conv"):
            is_half = problem.outputs[0].dtype.itemsize == 2
            jobs.append((problem, Choice(tensor_cores=is_half, deterministic=True), True))
    assert_accepted(jobs, tmp_path)


@without_gpu
def test_gpt2_and_other_shapes(problems, tmp_path, monkeypatch):
    for dtype in DTYPES:
        for dropout in (0.0, 0.1):
            layer = Attention(768, 12, dropout).to("cuda", dtype)
            both_ways(layer, (1, 1024, 768), dtype=dtype)
    assert len(problems) == 8

    def attend(x):
        mask = flow.ones(2, 1, 1, 64, dtype=flow.bool, device="cuda")
        return functional.scaled_dot_product_attention(x, x, x, mask, is_causal=True)

    def convolve(x, weight):
        return functional.conv2d(x, weight, padding="same", dilation=(1, 3), groups=2)

    both_ways(attend, (2, 3, 64, 32), dtype=flow.float16)
    for dtype in (flow.float64, flow.float16):
        both_ways(convolve, (2, 8, 9, 9), (4, 4, 2, 3), dtype=dtype)
    jobs = [(problem, Choice(), True) for problem in problems]

    problems.clear()
    monkeypatch.setattr(flow.backends.cudnn, "deterministic", True)
    both_ways(Attention(768, 12, 0.1).to("cuda").bfloat16(), (1, 1024, 768), dtype=flow.bfloat16)
    jobs += [(problem, Choice(deterministic=True), True) for problem in problems]
    assert_accepted(jobs, tmp_path)


@without_gpu
def test_grouped_attention_with_a_cache_or_an_additive_mask(problems, tmp_path):
    bias = flow.zeros(2, 1, 128, 256, device="cuda")
    for mask in (causal_lower_right(128, 256), bias.bfloat16(), bias[0, 0, 0]):

        def attend(query, key, mask=mask):
            return functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)

        both_ways(attend, (2, 8, 128, 64), (2, 2, 256, 64), dtype=flow.bfloat16)
    assert len(problems) == 6
    assert_accepted([(problem, Choice(), True) for problem in problems], tmp_path)


def test_the_stand_in_has_only_real_names():
    import cudnn as real

    from tests.nvidia_standins import cudnn as standin

    assert set(vars(standin.MODULE)) <= set(dir(real))
    assert {"stream", "backend_handle"} <= set(dir(real.Handle(0)))
    for name in ("data_type", "heur_mode", "numerical_note"):
        assert set(getattr(standin, name).__members__) <= set(getattr(real, name).__members__)
    assert {name for name in vars(standin.tensor) if name[0] != "_"} <= set(dir(real.tensor))

    for name, method in vars(standin.backend_graph).items():
        if name[0] == "_" and name not in ("__init__", "_execute_with_raw_ptrs"):
            continue
        original = getattr(real._pybind_module.backend_graph, name)
        if inspect.isfunction(original):
            keywords = list(inspect.signature(original).parameters)
        else:
            keywords = re.findall(r"(\w+): ", original.__doc__)
        parameters = inspect.signature(method).parameters
        named = {key for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
        assert named <= set(keywords), name
        if name == "_execute_with_raw_ptrs":
            assert list(parameters) == keywords[: len(parameters)]
