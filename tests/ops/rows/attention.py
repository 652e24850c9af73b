import numpy as np

from tests.ops.row import Row, floats

NAME = "scaled_dot_product_attention"
# The second query sees no key.
VISIBLE = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)


def attend(m, *tensors, **options):
    """PyTorch's fused kernel has no second derivative, and its composed one has."""
    if m.__name__ != "torch":
        return m.nn.functional.scaled_dot_product_attention(*tensors, **options)
    with m.nn.attention.sdpa_kernel(m.nn.attention.SDPBackend.MATH):
        return m.nn.functional.scaled_dot_product_attention(*tensors, **options)


def row(variant, function, *inputs, **options):
    return Row(f"{NAME}:{variant}", function, *inputs, autocast="low", **options)


ROWS = [
    row("plain", attend, floats(3, 2, 5, 4), floats(3, 2, 3, 4), floats(3, 2, 3, 2)),
    row(
        "causal",
        lambda m, q, k, v: (
            attend(m, q, k, v, is_causal=True),
            attend(m, k, q, q, is_causal=True, scale=0.3),
        ),
        *(floats(5, 2), floats(3, 2), floats(3, 4)),
    ),
    row(
        "transposed",
        lambda m, x: attend(m, *[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2),
        floats(2, 5, 3, 2),
    ),
    row("bool_mask", attend, floats(2, 3, 2), floats(2, 5, 2), floats(2, 5, 3), VISIBLE),
    row(
        "additive_mask",
        attend,
        *(floats(3, 2, 3, 2), floats(3, 2, 5, 2), floats(3, 2, 5, 2), floats(3, 1, 1, 5)),
    ),
    row(
        "infinite_mask",
        attend,
        *(floats(3, 2), floats(5, 2), floats(5, 2), np.float32(np.where(VISIBLE, 0.5, -np.inf))),
    ),
    row("broadcast", attend, floats(3, 1, 2, 2), floats(2, 5, 2), floats(5, 3)),
    row(
        "grouped",
        lambda m, q, k, v: attend(m, q, k, v, enable_gqa=True),
        *(floats(6, 3, 2), floats(2, 5, 2), floats(3, 5, 2)),
    ),
    row(
        "grouped_and_masked",
        lambda m, q, k, v, mask: attend(m, q, k, v, mask, enable_gqa=True),
        *(floats(2, 4, 3, 2), floats(2, 2, 5, 2), floats(2, 2, 5, 3), floats(4, 1, 5)),
    ),
    row(
        "one_key_head",
        lambda m, q, k: attend(m, q, k, k, is_causal=True),
        *(floats(2, 3, 3, 2), floats(2, 1, 5, 2)),
    ),
    row(
        "dropout",
        lambda m, x: [attend(m, x, x, x, dropout_p=p) for p in (1e-12, 1.0)],
        floats(2, 3, 2),
    ),
    row("no_keys", attend, floats(2, 3, 2), floats(2, 0, 2), floats(2, 0, 3)),
]
