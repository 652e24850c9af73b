"""Convolution, batch norm and attention against their plain formulas."""

import sys
import threading

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import capture, switches
from distrt._backends.cuda.tuned import attention, batch_norm
from distrt.nn import functional
from distrt.nn.attention.bias import causal_lower_right
from tests.attention_masks import masks
from tests.cuda.modes import HAS_GPU
from tests.cuda.tuned import compare, intercepting, solved_by_cudnn, switched_off

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]

HALVES = [flow.float16, flow.bfloat16]
#: Flash attention rounds its weights, and a convolution rounds before it adds its bias.
LOOSE = {flow.float64: 1e-10, flow.float32: 1e-4, flow.float16: 1e-2, flow.bfloat16: 6e-2}
CONVOLUTIONS = ["convolution", "transposed_convolution", "convolution_backward_weight"]


@pytest.fixture(autouse=True)
def _no_tf32(monkeypatch):
    monkeypatch.setattr(switches.settings, "cudnn_tf32", False)


@pytest.fixture
def library(cuda):
    """The stand-in's log and controls."""
    if HAS_GPU:
        pytest.skip("It inspects the stand-in for cuDNN.")
    return sys.modules["tests.nvidia_standins.cudnn"].state


@pytest.fixture
def solved(cuda):
    with solved_by_cudnn() as nodes:
        yield nodes


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, dtype=None):
    def run(*tensors):
        leaves = [(x if dtype is None else x.to(dtype)).requires_grad_() for x in tensors]
        out = function(*leaves)
        (weights,) = normal(tuple(out.shape))
        grad = flow.tensor(weights, device="cuda").to(out.dtype)
        return [out, *flow.autograd.grad(out, leaves, grad)]

    return run


def check(family, function, dtype, *inputs, ran=None):
    tolerances = {"rtol": LOOSE[dtype], "atol": LOOSE[dtype]}
    return compare(family, with_gradients(function, dtype), *inputs, ran=ran, **tolerances)


def convolve():
    x, weight = (flow.tensor(each, device="cuda") for each in normal((2, 4, 5, 5), (4, 4, 3, 3)))
    return functional.conv2d(x, weight)


@pytest.mark.parametrize("dtype", [*HALVES, flow.float32, flow.float64], ids=str)
def test_convolution_in_every_dtype(solved, dtype):
    x, weight, bias = normal((2, 8, 7, 6), (16, 8, 3, 3), (16,))

    def function(*operands):
        return functional.conv2d(*operands, stride=2, padding=1)

    check("convolution", function, dtype, x, weight / 8, bias, ran=CONVOLUTIONS)
    assert solved == {"conv_fprop", "conv_dgrad", "conv_wgrad"}


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(1, 3, 9, 8), (4, 3, 1, 1)], {}),
        ("conv2d", [(2, 4, 9, 8), (6, 2, 3, 2)], {"groups": 2, "dilation": (2, 1)}),
        ("conv2d", [(2, 4, 6, 6), (4, 1, 3, 3)], {"groups": 4, "stride": (1, 2)}),
        ("conv2d", [(2, 3, 6, 6), (4, 3, 2, 4)], {"padding": "same"}),
        ("conv1d", [(2, 3, 9), (4, 3, 3), (4,)], {"padding": 2}),
        ("conv_transpose1d", [(3, 5), (3, 2, 3)], {"stride": 2}),
        ("conv_transpose2d", [(2, 4, 3, 4), (4, 3, 3, 3), (6,)], {"stride": 2, "groups": 2}),
        ("conv_transpose2d", [(2, 2, 3, 4), (2, 3, 3, 3)], {"stride": 2, "output_padding": 1}),
    ],
)
def test_convolution_geometry(name, shapes, options):
    def function(*operands):
        return getattr(functional, name)(*operands, **options)

    check("convolution", function, flow.float32, *normal(*shapes), ran=CONVOLUTIONS)


def test_convolution_of_misaligned_and_broadcast_views():
    def function(memory, weight):
        x = memory[1:].reshape(2, 5, 5, 4).permute(0, 3, 1, 2)
        return functional.conv2d(x, weight.expand(3, 4, 2, 2))

    check("convolution", function, flow.float32, *normal((201,), (1, 4, 2, 2)))


def test_padding_that_cudnn_cannot_express_takes_the_formula():
    def function(x, weight):
        return functional.conv_transpose1d(x, weight, dilation=3, output_padding=2)

    check("convolution", function, flow.float32, *normal((1, 2, 4), (2, 2, 2)), ran=())


def test_pointwise_convolutions_copy_neither_weights_nor_feature_maps(library):
    x, weight = (flow.tensor(each, device="cuda") for each in normal((2, 4, 3, 3), (4, 4, 1, 1)))
    functional.conv2d(functional.conv2d(x, weight), weight)
    first, second = (run.addresses for run in library.runs)
    assert first["weight"] == second["weight"] == weight._data.data.ptr
    assert second["image"] == first[0]
    assert len(library.graphs) == 1


def test_settings_are_read_at_each_call(library, monkeypatch):
    def engines(**changes):
        for name, value in changes.items():
            monkeypatch.setattr(switches.settings, f"cudnn_{name}", value)
        library.runs.clear()
        convolve()
        return [run.engine for run in library.runs]

    assert engines() == ["plain"]
    assert engines(tf32=True) == ["atomic"]
    assert set(engines(benchmark=True)) == {"atomic", "tensor", "plain"}
    assert len(engines()) == 1
    assert engines(deterministic=True) == ["tensor"]
    assert engines(enabled=False) == []


def test_autotuning_keeps_the_result(monkeypatch):
    monkeypatch.setattr(switches.settings, "cudnn_benchmark", True)
    check("convolution", functional.conv2d, flow.float32, *normal((2, 4, 5, 5), (4, 4, 3, 3)))


def test_a_capture_uses_its_stream_and_times_nothing(cuda, library, monkeypatch):
    x, weight = (flow.ones(shape, device="cuda") for shape in [(1, 2, 1, 1), (2, 2, 1, 1)])
    monkeypatch.setattr(switches.settings, "cudnn_benchmark", True)
    with cuda.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        out = functional.conv2d(x, weight)
        graph = stream.end_capture()
    assert [run.stream for run in library.runs] == [stream.ptr]
    x.fill_(3)
    graph.launch()
    assert out.flatten().tolist() == [6, 6]


def test_each_thread_convolves_on_its_own_stream(cuda, library, monkeypatch):
    convolve()
    frontend, other = sys.modules["cudnn"], threading.Thread(target=convolve)
    set_stream = frontend.set_stream

    def interrupted(handle, stream):
        set_stream(handle, stream)
        if stream:
            other.start()
            other.join(0.2)

    monkeypatch.setattr(frontend, "set_stream", interrupted)
    with cuda.cuda.Stream() as stream:
        convolve()
    other.join()
    assert [run.stream for run in library.runs] == [0, stream.ptr, 0]


@pytest.mark.parametrize(
    ("step", "reason"),
    [("support", "no engine"), ("build", "compilation failed"), ("execute", "EXECUTION_FAILED")],
)
def test_a_declined_convolution_is_logged_and_remembered(library, step, reason, recwarn, caplog):
    caplog.set_level("INFO", "distrt")
    with switched_off("convolution"):
        expected = convolve().cpu().numpy()
    library.failing["conv_fprop"] = step
    for _ in range(2):
        np.testing.assert_array_equal(convolve().cpu().numpy(), expected)
    assert len(library.graphs) == 1
    assert not recwarn and reason in caplog.text


@pytest.mark.parametrize("fault", ["missing", "old frontend", "old library"])
def test_an_unusable_library_warns_once(library, monkeypatch, fault):
    monkeypatch.setattr(switches, "_reported", set())
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "cudnn", None)
    elif fault == "old frontend":
        monkeypatch.setattr(sys.modules["cudnn"], "__version__", "1.18.0")
    else:
        library.version = 80900
    with pytest.warns(UserWarning, match="cuDNN cannot be used") as caught:
        check("convolution", functional.conv2d, flow.float16, *normal((1, 2, 3, 3), (2, 2, 2, 2)))
    assert len(caught) == 1


def training_norm(x, weight=None, bias=None):
    return functional.batch_norm(x, None, None, weight, bias, training=True)


NORMS = ["batch_norm", "batch_norm_backward"]


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [
        (flow.float32, (3, 36, 10, 10), 3),
        (flow.float32, (70, 4), 1),
        (flow.float16, (2, 3, 5), 3),
    ],
)
def test_batch_norm(dtype, shape, count):
    inputs = normal(shape, shape[1:2], shape[1:2])[:count]
    check("batch_norm", training_norm, dtype, *inputs, ran=NORMS)


def test_batch_norm_is_precise_with_a_large_mean_and_an_outlier():
    (x,) = normal((600, 4))
    x += np.float32([1e4, 0, 0, 0])
    x[0, 1] = 1e3

    def variances(x):
        mean, variance = x.new_zeros(4), x.new_zeros(4)
        functional.batch_norm(x, mean, variance, training=True, momentum=1.0)
        return variance

    (variance,) = compare("batch_norm", variances, x)
    np.testing.assert_allclose(variance, x.astype(np.float64).var(0, ddof=1), rtol=1e-5)


@pytest.mark.parametrize("momentum", [0.25, None])
def test_running_statistics_and_evaluation(momentum):
    def function(x):
        norm = flow.nn.BatchNorm2d(4, momentum=momentum).to("cuda")
        norm(x * 3 + 1)
        results = with_gradients(norm.eval())(x)
        return [*results, norm.running_mean, norm.running_var]

    compare("batch_norm", function, *normal((2, 4, 3, 3)), ran=["batch_norm"])


def test_large_batch_norm_takes_cudnn(solved, monkeypatch):
    monkeypatch.setattr(batch_norm, "CUDNN_MIN_ELEMENTS", 1)
    inputs = normal((4, 32, 6, 6), (32,), (32,))
    for dtype in (flow.float32, flow.bfloat16):
        check("batch_norm", training_norm, dtype, *inputs, ran=NORMS)
    assert solved == {"batchnorm", "batchnorm_backward"}


@pytest.mark.parametrize("step", ["build", "execute"])
def test_batch_norm_that_cudnn_fails_takes_our_kernels(library, monkeypatch, step):
    from tests.cuda_emulator import launches

    monkeypatch.setattr(batch_norm, "CUDNN_MIN_ELEMENTS", 1)
    library.failing.update(batchnorm=step, batchnorm_backward=step)
    launches.clear()
    check("batch_norm", training_norm, flow.float32, *normal((2, 8, 3, 3), (8,), (8,)))
    assert len(library.graphs) == 2
    assert {"normalize", "input_gradient"} <= {name.partition("<")[0] for name in launches}


class Block(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = flow.nn.ModuleList(flow.nn.Conv2d(4, 4, 1) for _ in range(4))
        self.norms = flow.nn.ModuleList(flow.nn.BatchNorm2d(4) for _ in range(3))

    def forward(self, x):
        (a, b, c, d), (first, second, third) = self.convolutions, self.norms
        x = first(a(x)).relu()
        y = second(b(x)).relu()
        return d((third(c(y)) + x).relu()).square().mean()


class Step(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

    def build(self, x):
        loss = self.model(x)
        loss.backward()
        return loss


def test_a_graph_fuses_batch_norm_with_its_sum_and_relu():
    fused = set()

    def watched(build, *arguments):
        def run(*shards):
            results = kernel(*shards)
            fused.update([" ".join(stage.op.name for stage in arguments[0])] if results else [])
            return results

        kernel, is_a_fusion = build(*arguments), len(arguments) == 1
        return run if kernel and is_a_fusion else kernel

    def train(x):
        step = Step(model := Block().to("cuda"))
        return [*(step(x) for _ in range(3)), *model.parameters(), model.norms[2].running_var]

    others = "pointwise", "reductions", "multi_tensor", "random"
    with switched_off(*others), intercepting("batch_norm", watched):
        compare("batch_norm", train, *normal((2, 4, 3, 3)), rtol=1e-4, atol=1e-4)
    assert fused == {
        "batch_norm relu",
        "batch_norm add relu",
        "relu_backward batch_norm_backward",
        "add relu_backward batch_norm_backward",
    }


def everywhere(array, sbp):
    placement = flow.placement.all("cuda")
    return flow.tensor(array, placement=placement, sbp=flow.sbp.broadcast).to_global(sbp=sbp)


@pytest.mark.mpi
def test_batch_norm_of_a_split_batch():
    def function(x, weight, bias):
        whole = flow.sbp.broadcast
        leaves = (
            everywhere(x, flow.sbp.split(0)),
            everywhere(weight, whole),
            everywhere(bias, whole),
        )
        out = training_norm(*(leaf.requires_grad_() for leaf in leaves))
        results = [out, *flow.autograd.grad(out.sin().sum(), leaves)]
        return [each.to_global(sbp=whole).to_local() for each in results]

    inputs = normal((3, 4, 3, 3), (4,), (4,))
    pieces = [
        "batch_norm_stats",
        "batch_norm_gather_stats",
        "batch_norm_backward_reduce",
        "batch_norm_backward_elemt",
    ]
    ran = pieces if 1 < flow.env.get_world_size() <= 3 else None
    with switched_off("pointwise", "reductions"):
        compare("batch_norm", lambda: function(*inputs), ran=ran)


@pytest.mark.mpi
def test_replicas_take_a_deterministic_engine_without_timing(library, monkeypatch):
    monkeypatch.setattr(switches.settings, "cudnn_benchmark", True)
    monkeypatch.setattr(switches.settings, "cudnn_tf32", True)
    x, weight = normal((4, 2, 3, 3), (2, 2, 1, 1))
    weight = everywhere(weight, flow.sbp.broadcast)
    functional.conv2d(everywhere(x, flow.sbp.broadcast), weight)
    replicated = [run.engine for run in library.runs]
    assert (replicated == ["tensor"]) == (flow.env.get_world_size() > 1)
    functional.conv2d(everywhere(x, flow.sbp.split(0)), weight)
    assert "atomic" in [run.engine for run in library.runs]


ATTENTIONS = ["scaled_dot_product_attention", "attention_backward"]


def attend_to_heads(mask=None, **options):
    """The heads are views of one projection."""

    def function(x):
        query, key, value = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        given = flow.tensor(mask, device="cuda") if isinstance(mask, np.ndarray) else mask
        out = functional.scaled_dot_product_attention(query, key, value, given, **options)
        return out.transpose(1, 2).flatten(-2)

    return function


def padding_mask(length):
    """With `is_causal`, the first sample's first queries see nothing."""
    return (np.arange(length) >= np.array([[3], [0]]))[:, None, None]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (flow.bfloat16, {"is_causal": True}),
        (flow.float16, {"scale": 0.1}),
        (flow.float16, {"is_causal": True, "dropout_p": 0.25}),
        (flow.float16, {"is_causal": True, "mask": padding_mask(64)}),
    ],
)
def test_flash_attention(solved, dtype, options):
    inputs = normal((2, 64, 3 * 2 * 64))
    with switched_off("pointwise"):
        check("attention", attend_to_heads(**options), dtype, *inputs, ran=ATTENTIONS)
    assert solved == {"sdpa", "sdpa_backward"}


def test_flash_attention_reads_head_views_in_place(library):
    x = flow.tensor(normal((2, 64, 48))[0], device="cuda").half()
    out = attend_to_heads()(x)
    (run,) = library.runs
    start = x._data.data.ptr
    assert [run.addresses[name] - start for name in "qkv"] == [0, 32, 64]
    assert run.addresses[0] == out._data.data.ptr


@pytest.mark.parametrize(("query", "shared"), [((4, 64, 8), (2, 128, 8)), ((2, 64, 8), (1, 64, 8))])
def test_flash_attention_with_shared_heads(solved, query, shared):
    def function(*operands):
        return functional.scaled_dot_product_attention(*operands, enable_gqa=True)

    check("attention", function, flow.float16, *normal(query, shared, shared), ran=ATTENTIONS)
    assert solved == {"sdpa", "sdpa_backward"}


MASKS = masks(2, 2, 64, 128)
GROUPED = (2, 2, 64, 8), (2, 1, 128, 8), (2, 1, 128, 8)


def attend_with(mask, dtype=None, **options):
    def function(*operands):
        given = flow.tensor(mask, device="cuda")
        given = given.to(dtype) if dtype and given.is_floating_point() else given
        return functional.scaled_dot_product_attention(*operands, given, **options)

    return function


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", [name for name in MASKS if name != "queries only"])
def test_flash_attention_with_a_mask(solved, name, is_causal):
    """A query that loses its scores to rounding adds nothing to the gradient of the keys."""
    attend = with_gradients(attend_with(MASKS[name], is_causal=is_causal), flow.float16)

    def function(*operands):
        out, of_query, of_key, of_value = attend(*operands)
        return out, of_query, of_key[1:] if "huge" in name else of_key, of_value

    with switched_off("pointwise"):
        compare("attention", function, *normal(*GROUPED), rtol=1e-2, atol=1e-2)
    assert solved == {"sdpa", "sdpa_backward"}


@pytest.mark.parametrize(("dtype", "shift"), [(flow.float16, -3e4), (flow.bfloat16, 50.0)], ids=str)
def test_flash_attention_with_a_half_precision_mask_far_from_zero(solved, dtype, shift):
    function = attend_with(MASKS["bias"] + np.float32(shift), dtype, dropout_p=0.25)
    with switched_off("pointwise"):
        check("attention", function, dtype, *normal(*GROUPED))
    assert solved == {"sdpa", "sdpa_backward"}


def test_cudnn_gets_no_expanded_operands_and_skips_padding(library, monkeypatch):
    query, key, _ = (flow.tensor(each, device="cuda").half() for each in normal(*GROUPED))
    mask = flow.tensor(np.arange(128) < np.array([40, 99]).reshape(2, 1, 1, 1), device="cuda")
    biases, build = [], attention._Bias
    monkeypatch.setattr(attention, "_Bias", lambda *a: biases.append(build(*a)) or biases[-1])
    functional.scaled_dot_product_attention(query, key, key, mask.expand(2, 2, 64, 128))
    (run,), (bias,) = library.runs, biases
    assert run.addresses["k"] == key._data.data.ptr
    assert run.addresses["seq_len_kv"] == bias.key_counts.data.ptr
    assert bias.values.shape == (2, 1, 1, 128)
    assert bias.key_counts.get().ravel().tolist() == [40, 99]


@pytest.mark.parametrize(("queries", "keys"), [(64, 192), (128, 64)])
def test_attention_with_a_cache(solved, queries, keys):
    def function(*operands):
        mask = causal_lower_right(queries, keys)
        return functional.scaled_dot_product_attention(*operands, mask, 0.25, enable_gqa=True)

    shapes = (4, queries, 8), (2, keys, 8), (2, keys, 8)
    with switched_off("pointwise"):
        check("attention", function, flow.float16, *normal(*shapes), ran=ATTENTIONS)
    assert solved == ({"sdpa", "sdpa_backward"} if queries < keys else set())


@pytest.mark.parametrize("declined", ["sdpa", "sdpa_backward"])
def test_flash_and_products_share_their_logsumexp(library, monkeypatch, declined):
    monkeypatch.setattr(attention, "FLASH_MIN_SCORES", 1)
    library.failing[declined] = "build"
    function = attend_to_heads(padding_mask(8), is_causal=True, dropout_p=0.5)
    check("attention", function, flow.float16, *normal((2, 8, 48)))
    assert len(library.runs) == 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (flow.float32, {"is_causal": True, "dropout_p": 0.25}),
        (flow.float32, {"is_causal": True, "mask": padding_mask(35)}),
        (flow.float32, {"mask": np.where(np.tri(35, k=-1), 0, -1e30).astype(np.float32)}),
        (flow.float32, {"dropout_p": 1.0}),
        (flow.bfloat16, {}),
    ],
)
def test_attention_by_products(solved, dtype, options):
    check("attention", attend_to_heads(**options), dtype, *normal((2, 35, 30)), ran=ATTENTIONS)
    assert not solved


def test_the_gradient_of_an_additive_mask_after_flash_attention(solved):
    function = functional.scaled_dot_product_attention
    with switched_off("pointwise"):
        check("attention", function, flow.float16, *normal(*GROUPED, (2, 1, 128)), ran=ATTENTIONS)
    assert solved == {"sdpa"}


def test_the_gradient_of_an_additive_mask():
    inputs = normal((2, 3, 4), (2, 5, 4), (2, 5, 6), (3, 5))
    function = functional.scaled_dot_product_attention
    check("attention", function, flow.float32, *inputs, ran=ATTENTIONS)


@pytest.mark.mpi
def test_causal_attention_of_split_queries(solved):
    def function():
        query, key = normal(*[(1, 64 * flow.env.get_world_size(), 8)] * 2)
        query = everywhere(query, flow.sbp.split(1)).half().requires_grad_()
        key = everywhere(key, flow.sbp.broadcast).half().requires_grad_()
        out = functional.scaled_dot_product_attention(query, key, key, is_causal=True)
        results = [out, *flow.autograd.grad(out, [query, key], out.detach())]
        return [each.to_global(sbp=flow.sbp.broadcast).to_local() for each in results]

    with switched_off("pointwise"):
        compare("attention", function, rtol=1e-2, atol=1e-2)
    assert solved == {"sdpa", "sdpa_backward"}


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [flow.float32, flow.float16], ids=str)
@pytest.mark.parametrize("name", [None, "left padding", "bias", "huge padding"])
def test_ring_attention(solved, name, dtype, monkeypatch):
    monkeypatch.setattr(attention, "FLASH_MIN_SCORES", 0)
    length = 16 * flow.env.get_world_size()
    mask = masks(2, 2, length, length).get(name)

    def results(sbp):
        shapes = [(2, heads, length, 8) for heads in (2, 1, 1, 2)]
        *leaves, grad = (everywhere(x, sbp).to(dtype).requires_grad_() for x in normal(*shapes))
        given = None if mask is None else everywhere(mask, flow.sbp.broadcast)
        flow.manual_seed(0)
        out = functional.scaled_dot_product_attention(*leaves, given, 0.25, is_causal=True)
        found = [out, *flow.autograd.grad(out, leaves, grad.detach())]
        return [each.detach().float().numpy() for each in found]

    with switched_off("pointwise", "reductions"):
        found = results(flow.sbp.split(2))
        assert solved == ({"sdpa", "sdpa_backward"} if dtype is flow.float16 else set())
        for got, want in zip(found, results(flow.sbp.broadcast), strict=True):
            np.testing.assert_allclose(got, want, LOOSE[dtype], LOOSE[dtype], equal_nan=False)


class Attending(flow.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.gain = dtype, flow.nn.Parameter(flow.ones(48))
        self.register_buffer("mask", flow.zeros(64).masked_fill(flow.arange(64) < 3, -np.inf))

    def forward(self, x):
        attend = attend_to_heads(self.mask, is_causal=True, dropout_p=0.5)
        return attend((x * self.gain).to(self.dtype)).float().square().mean()


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_captured_attention_draws_a_new_mask_at_each_replay(dtype, monkeypatch):
    launches, launch = [], capture._Graph.launch
    monkeypatch.setattr(capture._Graph, "launch", lambda *a: launches.append(1) or launch(*a))

    def train(x):
        step = Step(model := Attending(dtype).to("cuda"))
        return [flow.stack([step(x) for _ in range(4)]), model.gain]

    with switched_off("pointwise", "reductions", "multi_tensor"):
        losses, _ = compare("attention", train, *normal((1, 64, 48)), rtol=5e-3, atol=1e-4)
    assert launches
    assert np.abs(np.diff(losses)).max() > 0.02 * losses[0]
