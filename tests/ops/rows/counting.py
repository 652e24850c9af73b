import numpy as np

from tests.ops.row import Row, floats, ints


def linalg_norms(m, x):
    return (
        m.linalg.vector_norm(x),
        m.linalg.vector_norm(x, ord=3, dim=(0, 2), keepdim=True),
        m.linalg.norm(x),
        m.linalg.norm(x, 1, axis=-1),
        m.linalg.norm(x[0], "fro"),
        m.linalg.norm(x[0], 1),
        m.linalg.norm(x, -np.inf, (2, 0), keepdim=True),
    )


ROWS = [
    Row(
        "bincount",
        lambda m, x, w: (m.bincount(x), x.bincount(w, minlength=9), x[:0].bincount(minlength=2)),
        ints(7, low=0),
        floats(7),
        constant=True,
    ),
    Row(
        "unique",
        lambda m, x: (m.unique(x[:0]), *x.unique(return_inverse=True, return_counts=True)),
        ints(5, 3),
    ),
    Row(
        "isin",
        lambda m, x, y: (m.isin(x, y), m.isin(x, 2, invert=True), m.isin(1, y)),
        ints(5, 3),
        ints(2, 2),
    ),
    Row(
        "median",
        lambda m, x: (m.median(x), *x.median(0), *x.median(dim=-1, keepdim=True)),
        floats(5, 4),
    ),
    Row("median:ties", lambda m, x: x.median(), np.array([2, 1, 2, 5, 2], np.float32)),
    Row(
        "median:nan",
        lambda m, x: (x.median(), *x.median(1)),
        np.array([[2, np.nan, 1], [3, 1, 2]], np.float32),
    ),
    Row(
        "diff",
        lambda m, x: (m.diff(x), x.diff(2, 0, x[:1], x[3:]), x.diff(9), x.diff(0), (x > 0).diff()),
        floats(5, 3),
    ),
    Row("norm:linalg", linalg_norms, floats(5, 3, 2), autocast="float32"),
    Row(
        "cdist",
        lambda m, a, b: (
            m.cdist(a, b),
            m.cdist(a, b, p=1),
            m.cdist(a, b, compute_mode="use_mm_for_euclid_dist"),
        ),
        floats(2, 5, 3),
        floats(2, 3),
        autocast="float32",
        twice=False,
    ),
    Row(
        "pairwise_distance",
        lambda m, a, b: (
            m.pairwise_distance(a, b),
            m.nn.PairwiseDistance(1, keepdim=True)(a, b),
            m.nn.CosineSimilarity(-1)(a, b),
        ),
        floats(5, 3),
        floats(3),
        autocast="float32",
    ),
    Row(
        "unique_consecutive",
        lambda m, x: (
            *m.unique_consecutive(x, True, True),
            *x.unique_consecutive(return_inverse=True, return_counts=True, dim=-1),
            x[:0].unique_consecutive(),
        ),
        np.array([[1, 1, 2, 2, 1], [1, 1, 2, 3, 3]]),
    ),
    Row(
        "kthvalue", lambda m, x: (*m.kthvalue(x, 2), *x.kthvalue(4, 0, keepdim=True)), floats(5, 3)
    ),
    Row("unravel_index", lambda m, x: m.unravel_index(x, (2, 3, 4)), ints(5, low=0, high=24)),
]
