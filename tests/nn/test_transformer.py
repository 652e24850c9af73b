"""Multi-head attention and the transformer's layers, against PyTorch with the same weights."""

import copy
import fnmatch

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import B, S, everywhere, make, transfers

RNG = np.random.default_rng(0)
BATCH, LENGTH, KEYS, WIDTH, HEADS = 3, 5, 4, 8, 2


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


X, MEMORY = normal(BATCH, LENGTH, WIDTH), normal(BATCH, KEYS, WIDTH)
CAUSAL = ~np.tri(LENGTH, dtype=bool)
PADDING = np.arange(LENGTH) >= np.array([[5], [2], [4]])
HINTED = {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False}


def attention(**options):
    return lambda nn: nn.MultiheadAttention(WIDTH, HEADS, **options)


def encoder(nn):
    layer = nn.TransformerEncoderLayer(
        WIDTH, HEADS, 6, 0.0, "gelu", batch_first=True, norm_first=True
    )
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)


# Each is a module, its positional inputs and its keywords.
CASES = {
    "length first": (attention(), [X, X, X], {}),
    "masks": (
        attention(batch_first=True),
        [X, X, X],
        {"attn_mask": CAUSAL, "key_padding_mask": PADDING, "average_attn_weights": False},
    ),
    "causal": (attention(batch_first=True, bias=False), [X, X, X], HINTED),
    "causal and padded": (
        attention(batch_first=True),
        [X, X, X],
        {**HINTED, "key_padding_mask": PADDING},
    ),
    "causal and padded, with a zero key": (
        attention(batch_first=True, add_zero_attn=True),
        [X, X, X],
        {**HINTED, "key_padding_mask": PADDING},
    ),
    "other widths": (
        attention(batch_first=True, kdim=3, vdim=5),
        [X, MEMORY[..., :3], MEMORY[..., 3:]],
        {"attn_mask": normal(BATCH * HEADS, LENGTH, KEYS), "need_weights": False},
    ),
    "unbatched": (
        attention(),
        [X[0], MEMORY[0], MEMORY[1]],
        {"attn_mask": normal(HEADS, LENGTH, KEYS), "key_padding_mask": normal(KEYS)},
    ),
    "added keys": (
        attention(batch_first=True, add_bias_kv=True, add_zero_attn=True),
        [X, X, X],
        {"key_padding_mask": PADDING},
    ),
    "encoder layer": (lambda nn: nn.TransformerEncoderLayer(WIDTH, HEADS, 6, 0.0), [X], {}),
    "encoder": (encoder, [X], {"mask": CAUSAL, "src_key_padding_mask": PADDING}),
    "transformer": (
        lambda nn: nn.Transformer(WIDTH, HEADS, 1, 1, 6, 0.0, batch_first=True),
        [MEMORY, X],
        {"tgt_mask": CAUSAL, "memory_key_padding_mask": PADDING[:, :KEYS]},
    ),
}
TENSOR_PARALLEL = {
    "*proj_weight": S(0),
    "*out_proj.weight": S(1),
    "*linear1.*": S(0),
    "*linear2.weight": S(1),
}


def results(module, inputs, keywords, tensor):
    """The outputs, and the gradients of the inputs and the parameters."""
    inputs = [tensor(x).requires_grad_() for x in inputs]
    keywords = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in keywords.items()}
    outputs = module(*inputs, **keywords)
    outputs = [x for x in outputs if x is not None] if isinstance(outputs, tuple) else [outputs]
    sum(x.sin().sum() for x in outputs).backward()
    grads = [x.grad for x in (*inputs, *module.parameters())]
    return [x.detach().numpy() for x in (*outputs, *grads)]


def twins(build):
    theirs, ours = build(torch.nn), build(flow.nn)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(1)
    weights = {k: rng.uniform(-1, 1, v.shape).astype("f") for k, v in theirs.state_dict().items()}
    theirs.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    ours.load_state_dict({name: flow.tensor(value) for name, value in weights.items()})
    return ours, theirs


def assert_close(found, expected):
    for got, want in zip(found, expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=2e-5 * max(1, np.abs(want).max()))


def split_weights(module):
    names = [name for name, _ in module.named_parameters()]
    sbp = {glob: split for glob, split in TENSOR_PARALLEL.items() if fnmatch.filter(names, glob)}
    return flow.distribute(copy.deepcopy(module), everywhere(), sbp)


@pytest.mark.mpi
@pytest.mark.parametrize(("build", "inputs", "keywords"), CASES.values(), ids=CASES)
def test_matches_pytorch_whole_and_sharded(build, inputs, keywords):
    ours, theirs = twins(build)
    expected = results(theirs, inputs, keywords, torch.tensor)
    for module, tensor in [
        (copy.deepcopy(ours), flow.tensor),
        (copy.deepcopy(ours).to_global(everywhere(), B), lambda x: make(x, S(0))),
        (split_weights(ours), lambda x: make(x, B)),
    ]:
        assert_close(results(module, inputs, keywords, tensor), expected)


@pytest.mark.mpi
def test_a_split_batch_passes_an_encoder_without_moving():
    module = encoder(flow.nn).to_global(everywhere(), B)
    with transfers() as moved:
        out = module(make(X, S(0)), make(CAUSAL, B), make(PADDING, S(0)))
    assert (out.sbp, moved) == ((S(0),), [])


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, S(0), S(1)], ids=str)
def test_dropout_does_not_depend_on_the_layout(sbp):
    flow.manual_seed(0)
    layer = flow.nn.TransformerEncoderLayer(WIDTH, HEADS, 6, 0.3, batch_first=True)
    sharded = split_weights(layer)
    flow.manual_seed(1)
    expected = results(layer, [X], {}, flow.tensor)
    assert not np.allclose(layer.eval()(flow.tensor(X)).numpy(), expected[0])
    flow.manual_seed(1)
    assert_close(results(sharded, [X], {}, lambda x: make(x, sbp)), expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_autocast_gives_a_low_precision_output(need_weights):
    module, x = attention(batch_first=True, add_bias_kv=True)(flow.nn), flow.tensor(X)
    arguments = (x, x, x, flow.tensor(PADDING), need_weights)
    with flow.autocast("cpu", flow.float16):
        out, _ = module(*arguments)
    assert out.dtype is flow.float16
    np.testing.assert_allclose(out.numpy(), module(*arguments)[0].numpy(), atol=1e-2)


@pytest.mark.mpi
def test_the_causal_mask_can_be_global():
    mask = flow.nn.Transformer.generate_square_subsequent_mask(3, placement=everywhere(), sbp=S(0))
    assert mask.tolist() == torch.nn.Transformer.generate_square_subsequent_mask(3).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x, x[0], x[0]), "3 dimensions"),
        (lambda f, x: f(x, x[..., :4], x), "last sizes"),
        (lambda f, x: f(x, x, x[:2]), "as many values as keys"),
        (lambda f, x: f(x, x[:, :1], x[:, :1]), "batch"),
        (lambda f, x: f(x, x, x, is_causal=True), "there is none"),
        (lambda f, x: f(x, x, x, attn_mask=flow.ones(1, 3)), r"\(3, 3\) or \(10, 3, 3\)"),
        (
            lambda f, x: f(x, x, x, flow.ones(3, 5)),
            r"key_padding_mask must have the shape \(5, 3\)",
        ),
        (lambda f, x: f(x, x, x, flow.ones(5, 3).long()), "bool or floating point"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(RuntimeError, match=f"^MultiheadAttention: .*{message}"):
        call(attention()(flow.nn), flow.tensor(X))


def test_bad_options():
    with pytest.raises(AssertionError, match="8 and 3"):
        flow.nn.MultiheadAttention(8, 3)
    with pytest.raises(RuntimeError, match="'swish'"):
        flow.nn.TransformerEncoderLayer(8, 2, activation="swish")
