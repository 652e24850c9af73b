import ml_dtypes
import numpy as np

from tests.ops.row import Row, bools, floats, ints

INF, NAN = np.inf, np.nan
TIES = np.float32([[1, 3, 3], [3, -2, -2], [0.5, 3, -2], [1, 1, 1], [3, 0.5, -2]])
NANS = np.float32([[1, NAN, 3], [INF, -2, NAN], [-INF, -INF, -INF], [1, NAN, NAN], [3, 2, 1]])
ZEROS = np.float32([[2, 0, 3], [0, -2, 0], [0.5, 3, -2], [1.5, 0, 1], [3, 0, -1]])


def wide(name, function, *inputs, **options):
    return Row(name, function, *inputs, autocast="float32", **options)


def extremes(m, x):
    return (
        x.max(),
        m.min(x),
        x.amax(0),
        m.amin(x, (0, 1), True),
        *m.max(x, 0),
        *x.min(dim=1, keepdim=True),
    )


def positions(m, x):
    return x.argmax(), m.argmin(x, keepdim=True), m.argmax(x, 0), x.argmin(-1, True)


def stable_sorts(m, x):
    return (
        *x.sort(dim=0, stable=True),
        *m.sort(x, dim=1, descending=True, stable=True),
        m.argsort(x, dim=0, descending=True, stable=True),
    )


def of_a_scalar(m, x):
    return (
        *(x.mean(0), x.amax(-1), x.max(), *x.min(0, True), x.argmax(0), x.any(0)),
        *(*x.sort(), *x.topk(1), x.var(correction=0)),
    )


def of_nothing(m, x):
    return (
        *(x.sum(1), x.prod(1), x.prod(0), x.logsumexp(1), x.norm(dim=1)),
        *(x.cumsum(1), x.cumprod(0), x.any(1), x.all(), x.argmax(0)),
    )


def scans_in_place(m, x):
    return x.clone().cumsum_(0), x.clone().cumprod_(1)


ROWS = [
    wide("sum", lambda m, x: m.sum(x), floats(5, 3)),
    wide("sum:dims", lambda m, x: (x.sum((0, -1), keepdim=True), x.sum(1)), floats(5, 2, 3)),
    Row(
        "sum:integers",
        lambda m, x: (x.sum(), (x > 0).sum(0), x.sum(1, dtype=m.int8), x.sum(dtype=m.float64)),
        ints(5, 3, low=50, high=120, dtype=np.int8),
    ),
    Row(
        "sum_to_size",
        lambda m, x: (x.sum_to_size(2, 1), x.sum_to_size((3,)), x.sum_to_size(5, 2, 3)),
        floats(5, 2, 3),
    ),
    Row("mean", lambda m, x: (m.mean(x), x.mean((0, 2)), x.mean(-2, True)), floats(5, 2, 3)),
    Row("mean:dtype", lambda m, x: x.mean(0, dtype=m.float64), ints(5, 3)),
    Row(
        "mean:half",
        lambda m, x: (x.mean(0), x.sum(1), x.var(0), x.amax(1), x.norm(), x.cumsum(0), x.prod(1)),
        floats(5, 3, dtype=ml_dtypes.bfloat16),
        autocast=False,
        twice=False,
    ),
    Row("mean:0-d", of_a_scalar, floats()),
    wide(
        "sum:0-d",
        lambda m, x: (x.sum(0), x.prod(), x.cumsum(0), x.cumprod(-1), x.norm(), x.logsumexp(0)),
        floats(),
    ),
    wide("sum:empty", of_nothing, floats(3, 0), twice=False),
    Row(
        "mean:empty",
        lambda m, x: (x.mean(1), x.mean(), x.amax(0), *x.min(0), *x.sort(), *x.topk(2, 0)),
        floats(3, 0),
    ),
    Row("mean:axis", lambda m, x: (x.mean(axis=1, keepdims=True), *x.max(axis=0)), floats(5, 3)),
    Row(
        "nansum",
        lambda m, x: (m.nansum(x, 1), x.nanmean(0, True), m.nanmean(x)),
        np.float32([[1, NAN, 3], [2, -2, NAN]]),
        covers=["nanmean"],
    ),
    wide("dist", lambda m, a, b: (m.dist(a, b), a.dist(b, 1)), floats(5, 3), floats(3)),
    Row("count_nonzero", lambda m, x: (m.count_nonzero(x), x.count_nonzero(0)), ZEROS),
    Row(
        "var",
        lambda m, x: (
            m.var(x),
            x.var(0, False),
            x.std((0, 2), correction=2, keepdim=True),
            x.std(False),
        ),
        floats(5, 2, 3),
        covers=["std"],
    ),
    Row(
        "var_mean",
        lambda m, x: (*m.var_mean(x, 1, keepdim=True), *m.std_mean(x, 0, unbiased=False)),
        floats(5, 3),
        covers=["std_mean"],
    ),
    Row("std:constant", lambda m, x: m.std(x, 1), TIES, twice=False),
    Row("max", extremes, floats(5, 2, 3), covers=["min", "amax", "amin"]),
    Row("max:ties", extremes, TIES),
    Row("max:nan", extremes, NANS, twice=False),
    Row("max:integers", extremes, ints(3, 2, low=-9, high=-6, dtype=np.int8)),
    Row("max:bool", extremes, bools(3, 2)),
    Row("max:two tensors", lambda m, a, b: (m.max(a, b), a.min(other=b)), floats(5, 3), floats(3)),
    Row("argmax", positions, ints(3, 2, 5, low=0, high=3), covers=["argmin"]),
    Row("argmax:nan", positions, NANS),
    Row(
        "any",
        lambda m, x: (m.any(x), m.all(x), x.any(0), x.all(1, True), x.all((0, 1)), x.any(())),
        ZEROS,
        covers=["all"],
    ),
    Row("any:uint8", lambda m, x: (x.any(0), x.all(1)), ints(3, 2, low=0, high=3, dtype=np.uint8)),
    wide(
        "logsumexp",
        lambda m, x: (m.logsumexp(x, (0, 2)), x.logsumexp(1, True)),
        floats(5, 2, 3, low=-120, high=120),
        twice=False,
    ),
    wide("logsumexp:small", lambda m, x: x.logsumexp(0), floats(5, 3)),
    wide(
        "logsumexp:infinite",
        lambda m, x: x.logsumexp(1),
        np.float32([[-INF, -INF, -INF], [-INF, -INF, 1], [INF, 0, 1]]),
        twice=False,
    ),
    Row("logsumexp:integers", lambda m, x: x.logsumexp(0), ints(5, 3)),
    wide(
        "norm",
        lambda m, x: (m.norm(x), x.norm(1, 0), x.norm(3, (0, 1), True), x.norm(-1.5, dim=1)),
        floats(5, 3),
    ),
    wide(
        "norm:extremes",
        lambda m, x: (x.norm(INF), x.norm(-INF, 0), x.norm(0, 1)),
        TIES,
        twice=False,
    ),
    wide(
        "norm:zeros",
        lambda m, x: [x.norm(p, 1) for p in (0, 0.5, 1, 2, 3, INF)],
        np.float32([[0, 0, 0], [0, 2, -1]]),
        twice=False,
    ),
    wide(
        "normalize",
        lambda m, x: (m.nn.functional.normalize(x), m.nn.functional.normalize(x, 1, 0, eps=4)),
        floats(5, 3),
    ),
    wide(
        "cosine_similarity",
        lambda m, a, b: (m.cosine_similarity(a, b), m.nn.functional.cosine_similarity(a, b, -1)),
        floats(2, 1, 3),
        floats(5, 3),
    ),
    wide("prod", lambda m, x: (m.prod(x), x.prod(0), x.prod(-1, True)), floats(3, 2)),
    wide("prod:zeros", lambda m, x: (x.prod(), x.prod(0), x.prod(1)), ZEROS),
    wide("cumsum", lambda m, x: (m.cumsum(x, 0), x.cumsum(-1)), floats(5, 2, 3)),
    wide("cumprod", lambda m, x: (m.cumprod(x, 0), x.cumprod(1)), floats(5, 3)),
    wide("cumprod:zeros", lambda m, x: (x.cumprod(0), x.cumprod(1)), ZEROS),
    Row(
        "cumsum:integers",
        lambda m, x: (x.cumsum(0), (x > 0).cumsum(1), x.cumprod(0), x.prod(1, dtype=m.int16)),
        ints(5, 3, dtype=np.int8),
    ),
    Row("cumsum_", scans_in_place, floats(5, 3), covers=["cumprod_"]),
    Row("sort", stable_sorts, TIES, covers=["argsort"]),
    Row("sort:nan", stable_sorts, NANS),
    Row("sort:bool", stable_sorts, bools(5, 3)),
    Row(
        "topk",
        lambda m, x: (*m.topk(x, 2, 0), *x.topk(1), *x.topk(7, 0, largest=False), *x.topk(0)),
        floats(9, 3),
    ),
]
