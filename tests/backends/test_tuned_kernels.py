"""The tuned CPU kernels against the plain formulas. `compared` makes the comparisons."""

import math

import numpy as np
import pytest

import distrt as flow
from distrt._backends.context import KernelContext
from distrt._backends.cpu import cpu_backend, tuned
from distrt._core.dispatch.kernels import build_kernel
from distrt._ops.attention import AttentionDropoutMask
from distrt.nn.attention.bias import causal_lower_right
from tests.attention_masks import masks
from tests.backends.tuned import compared
from tests.layouts import B, S, make, placements, sbps

F = flow.nn.functional
NON_FINITE = [math.nan, math.inf, -math.inf]
every_dtype = pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.float16], ids=str)


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def leaf(array, dtype=flow.float32):
    return flow.tensor(array).to(dtype).requires_grad_()


def spoiled(array):
    """`array` with a NaN in row 0, an infinity in the rows 1 and 2, and only -inf in row 3."""
    array[(0, 1, 2), ..., (0, -1, 1)] = np.reshape(NON_FINITE, [3] + [1] * (array.ndim - 2))
    array[3] = -math.inf
    return array


def backward(result):
    grad = values(*result.shape, seed=9)
    grad = flow.tensor(grad) if result.is_local else make(grad, result.sbp, result.placement)
    result.backward(grad.to(result.dtype))


@every_dtype
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(dtype, approximate):
    extremes = [0, 1e-30, 1e4, -1e4, 1e30, -1e30, *NON_FINITE]
    x = np.append(np.linspace(-15, 15, 992), extremes).astype(np.float32).reshape(7, 11, 13)
    with compared() as names:
        backward(F.gelu(leaf(x, dtype), approximate=approximate))
    assert names >= {"gelu", "gelu_backward"}


def test_gelu_keeps_its_digits_in_the_tail():
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    exact = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    with compared():
        np.testing.assert_allclose(F.gelu(flow.tensor(x)).numpy(), exact, rtol=5e-6)


@every_dtype
@pytest.mark.parametrize("shape", [(70, 2, 37), (5, 3, 16), (4, 1, 3)])
def test_norms(dtype, shape):
    with compared() as names:
        for x in (values(*shape) + 1, spoiled(values(*shape))):
            for features in (shape[-1:], shape[-2:]):
                weight, bias = (leaf(values(*features, seed=seed), dtype) for seed in (1, 2))
                backward(F.layer_norm(leaf(x, dtype), features, weight, bias))
                backward(F.layer_norm(leaf(x, dtype), features, eps=0.5))
                backward(F.rms_norm(leaf(x, dtype), features, weight))
    assert names >= {"layer_norm", "rms_norm", "norm_backward"}


@every_dtype
@pytest.mark.parametrize("width", [2, 16, 75])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(dtype, width, name):
    x = spoiled(values(7, 3, width))
    x[4] -= 1000
    x[5] *= 50
    with compared() as names:
        backward(getattr(F, name)(leaf(x, dtype), -1))
        backward(getattr(F, name)(leaf(x, dtype).transpose(0, 2), 0))
    assert names >= {name, f"{name}_backward"}


@every_dtype
@pytest.mark.parametrize("ignored", [-100, 2])
def test_cross_entropy(dtype, ignored):
    x = spoiled(values(7, 3, 37))
    x[4] += 1000
    labels = np.random.default_rng(0).integers(37, size=(7, 3))
    labels[:, 0], labels[5, 1:] = ignored, (0, 36)
    with compared() as names:
        scores, target = leaf(x, dtype).transpose(1, 2), flow.tensor(labels)
        backward(F.cross_entropy(scores, target, ignore_index=ignored, reduction="none"))
        F.cross_entropy(leaf(x[6], dtype), flow.tensor([1, 2, 3], dtype=flow.uint8)).backward()
    assert names >= {"cross_entropy", "cross_entropy_backward"}


def target_options(kind, convert):
    weight = convert(np.abs(values(37))) if kind == "weights" else None
    return {"weight": weight, "label_smoothing": 0.2 * (kind == "smoothing"), "ignore_index": 2}


every_target = pytest.mark.parametrize("kind", ["plain", "weights", "smoothing"])
SOME_LABELS = np.array([0, 36, 2, 18, 19, 7, 33])


@every_target
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_cross_entropy_that_writes_its_gradient_over_the_logits(dtype, kind):
    options = target_options(kind, lambda array: flow.tensor(array).to(dtype))
    x, table = leaf(values(7, 3), dtype), leaf(values(37, 3), dtype)
    with compared() as names:
        F.linear_cross_entropy(x, table, flow.tensor(SOME_LABELS), **options)
    assert "cross_entropy" in names


@pytest.mark.mpi
@every_target
def test_cross_entropy_of_split_classes(kind):
    x = values(7, 37)
    if kind != "smoothing":
        x[1, :-1] = -math.inf
    with compared() as names:
        scores, labels = make(x, S(1), requires_grad=True), make(SOME_LABELS, B)
        options = target_options(kind, lambda array: make(array, B))
        backward(F.cross_entropy(scores, labels, reduction="none", **options))
    assert names >= {"cross_entropy_blocks", "cross_entropy_backward"}


ATTENTION = {"scaled_dot_product_attention", "attention_backward"}


def attend(batch, queries, keys, width, value_width, convert=leaf, **options):
    sizes = (queries, width), (keys, width), (keys, value_width)
    inputs = [convert(values(*batch, *size, seed=seed)) for seed, size in enumerate(sizes)]
    backward(F.scaled_dot_product_attention(*inputs, **options))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    "sizes",
    [
        ((2, 3), 37, 37, 16, 16),
        ((), 9, 50, 5, 33),
        ((2,), 41, 3, 1, 1),
        ((2, 1, 2), 70, 300, 20, 7),
    ],
    ids=str,
)
def test_attention(sizes, dropout_p, is_causal):
    with compared() as names:
        attend(*sizes, dropout_p=dropout_p, is_causal=is_causal)
    assert names >= ATTENTION


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
def test_attention_in_half_precision(dtype):
    with compared() as names:
        attend((2, 3), 19, 19, 20, 20, lambda x: leaf(x, dtype), is_causal=True, scale=0.1)
    assert names >= ATTENTION


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", masks(2, 3, 45, 150))
def test_attention_with_a_mask(name, is_causal):
    mask = flow.tensor(masks(2, 3, 45, 150)[name])
    with compared() as names:
        attend((2, 3), 45, 150, 8, 5, attn_mask=mask, is_causal=is_causal)
    assert names >= ATTENTION


@pytest.mark.parametrize("shape", [(2, 1, 3, 1, 40), (2, 1, 35, 40), (40,), ()], ids=str)
def test_the_gradient_of_a_mask_with_dropout(shape):
    mask = leaf(values(*shape) if shape else np.float32(1))
    with compared() as names:
        attend((2, 2, 3), 35, 40, 6, 6, attn_mask=mask, dropout_p=0.3, is_causal=True)
    assert names >= ATTENTION and mask.grad is not None


@pytest.mark.parametrize(("queries", "keys"), [(9, 140), (40, 73), (75, 20)])
def test_attention_with_a_cache(queries, keys):
    with compared() as names:
        attend((2,), queries, keys, 70, 35, attn_mask=causal_lower_right(queries, keys))
    assert names >= ATTENTION


@pytest.mark.parametrize(("batch", "heads"), [((), 1), ((1,), 2), ((4,), 2), ((2, 2), 1)])
def test_attention_with_grouped_heads(batch, heads):
    query, key = leaf(values(*batch, 6, 35, 5)), leaf(values(*batch, heads, 37, 5))
    with compared() as names:
        backward(F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True))
    assert names >= ATTENTION


@pytest.mark.parametrize("hidden", [False, -math.inf, -1e9])
def test_attention_skips_the_tiles_that_a_mask_hides(hidden, monkeypatch):
    """Any product with the hidden keys would give NaN."""
    monkeypatch.setattr(tuned, "MIN_ELEMENTS", 1)
    visible = np.arange(112) // 16 % 3 == 1
    query, key = values(3, 47, 9), values(3, 112, 9)
    expected = F.scaled_dot_product_attention(leaf(query), *[leaf(key[:, visible])] * 2)
    key[:, ~visible] = math.nan
    mask = visible if hidden is False else np.float32(np.where(visible, 0, hidden))
    query, key = leaf(query), leaf(key)
    backward(found := F.scaled_dot_product_attention(query, key, key, flow.tensor(mask)))
    np.testing.assert_allclose(found.detach().numpy(), expected.detach().numpy(), atol=1e-5)
    assert query.grad.isfinite().all() and not key.grad.numpy()[:, ~visible].any()


def test_attention_gives_everything_in_the_order_of_a_projection():
    packed = leaf(values(2, 19, 3, 4, 5))
    inputs = [part.transpose(1, 2) for part in packed.unbind(2)]
    with compared() as names:
        out = F.scaled_dot_product_attention(*inputs, is_causal=True)
        results = [out, *flow.autograd.grad(out, inputs, out.detach())]
    assert names >= ATTENTION
    assert all(each.transpose(1, 2)._data.flags.c_contiguous for each in results)


@pytest.mark.parametrize("position", range(3))
def test_a_nan_spoils_its_own_head_only(position):
    inputs = [values(2, 3, 19, 5, seed=seed) for seed in range(3)]
    inputs[position][0, 1, -1, -1] = math.nan
    with compared() as names:
        result = F.scaled_dot_product_attention(*map(leaf, inputs))
        backward(result)
    assert names >= ATTENTION
    assert result.isnan().flatten(2).any(2).tolist() == [[False, True, False], [False] * 3]


@every_dtype
@pytest.mark.parametrize("p", [1e-9, 0.3, 1.0])
def test_dropout_is_bit_identical(dtype, p):
    flow.manual_seed(2**64 - 12345)
    with compared() as names:
        backward(F.dropout(leaf(spoiled(values(5, 3, 333)), dtype), p))
    assert names >= {"dropout"}


def test_dropout_far_into_a_huge_tensor():
    class Shard:
        shape, ndim, dtype = (3, 2**40 + 1), 2, flow.bool
        box, local_shape = (range(1, 3), range(2**39, 2**39 + 99)), (2, 99)
        is_number = False

    op = AttentionDropoutMask(spec=Shard)
    ctx, key = KernelContext(cpu_backend, [], [Shard]), (7, 2**40 + 3, 0.5)
    with compared():
        assert tuned.kernel_for(op, ctx) is not None
        np.testing.assert_array_equal(build_kernel(op, ctx, [])(*key), op.kernel(ctx, *key))


@every_dtype
def test_embedding_backward(dtype):
    ids = flow.tensor(np.random.default_rng(0).integers(7, size=(5, 9)))
    with compared() as names:
        backward(F.embedding(ids, leaf(values(8, 37), dtype)))
        backward(F.embedding(ids.int(), leaf(values(8, 37), dtype), padding_idx=3))
    assert names >= {"embedding_backward"}


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"weight_decay": 0.5, "betas": (0.5, 0.6), "eps": 0.1}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_optimizer_steps(dtype, kind, options):
    weight = leaf(spoiled(values(5, 3, 7)), dtype)
    optimizer = getattr(flow.optim, kind)([weight], lr=flow.tensor(0.1), **options)
    scaler = flow.amp.GradScaler("cpu", init_scale=2.0)
    with compared() as names:
        for step, factor in enumerate([math.inf, 1, 1, math.inf, 1]):
            scaler.scale(flow.ones(()))
            weight.grad = flow.tensor(factor * values(5, 3, 7, seed=step)).to(dtype)
            scaler.step(optimizer)
            scaler.update()
    assert names >= {"sgd_step" if kind == "SGD" else "adam_step"}


@pytest.mark.parametrize("half", [flow.float16, flow.bfloat16], ids=str)
def test_casts_are_exact_for_every_value_and_every_tie(half):
    def assert_same(array, dtype):
        assert array.size >= tuned.MIN_ELEMENTS
        with np.errstate(all="ignore"):
            actual, expected = cpu_backend.cast(array, dtype), array.astype(dtype._numpy)
            is_number = expected == expected
            np.testing.assert_array_equal(actual == actual, is_number)
        assert actual.strides == expected.strides
        assert actual[is_number].tobytes() == expected[is_number].tobytes()

    every = np.arange(2**16, dtype=np.uint16).view(half._numpy)
    assert_same(every, flow.float32)
    assert_same(every.reshape(16, 64, 64).transpose(2, 0, 1)[:, ::-1, 1:], flow.float32)
    # Every tie of either dtype is a float32 whose last 12 bits are zero.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    for bits in (ties, ties + 1, ties - 1):
        assert_same(bits.view(np.float32)[:-3], half)


def test_what_the_kernels_do_not_handle_gets_the_formula():
    x = leaf(values(2, 9, 17))
    with compared() as names:
        F.gelu(x.double())
        F.gelu(x[:0])
        F.softmax(x, 1)
        F.scaled_dot_product_attention(x[:, :1], x, x).sum().backward()
        flow.optim.Adam([x], amsgrad=True).step()
    assert names.isdisjoint({"gelu", "softmax", "adam_step", *ATTENTION})


@pytest.mark.mpi
@pytest.mark.parametrize("placement", placements(), ids=str)
def test_kernels_that_use_their_shards_offsets(placement):
    def spread(array, sbp):
        return make(array, sbp, placement, requires_grad=True)

    axes = placement.ranks.ndim
    ids = make(np.random.default_rng(0).integers(7, size=(5, 9)), (B,) * axes, placement)
    with compared() as names:
        for sbp in sbps(3, placement):
            F.dropout(spread(values(5, 3, 71), sbp), 0.3)
        for sbp in sbps(2, placement):
            F.embedding(ids, spread(values(7, 19), sbp), padding_idx=5).square().sum().backward()
        for dim in range(3):
            query = spread(values(4, 5, 41, 6), (S(dim),) * axes)
            key = spread(values(4, 5, 35, 6), (S(dim) if dim < 2 else B,) * axes)
            backward(F.scaled_dot_product_attention(query, key, key, None, 0.3, is_causal=True))
            mask = make(masks(4, 5, 41, 35)["random"], (B,) * axes, placement)
            for given in (mask, causal_lower_right(41, 35)):
                backward(F.scaled_dot_product_attention(query, key[:, :1], key[:, :1], given))
    is_member = flow.env.get_rank() in placement.ranks
    expected = {"dropout", "attention_dropout_mask", "embedding_backward", *ATTENTION}
    assert names >= expected if is_member else not names
