import ml_dtypes
import numpy as np

from tests.ops.row import Row, bools, floats, ints

SPECIAL = np.array([[-np.inf, 1], [np.nan, np.inf], [2, -np.inf]], np.float32)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def basic_reads(m, x):
    return (
        x[-1],
        x[1:4],
        x[::2, None, 1],
        x[..., 1:],
        x[4:2],
        x[3, 0, 1],
        x[:, -9:9],
        x[1::3, ..., 0],
    )


def basic_writes(m, x, y):
    return (
        assigned(x, 3, y),
        assigned(x, np.s_[::2], y[:, None]),
        assigned(x, np.s_[1:4, None, 1], y[None, :, None]),
        assigned(x, np.s_[..., 1:], 7),
        assigned(x, ..., y),
        assigned(x, np.s_[4, 0], y[1]),
    )


def shifted(m, x):
    x = x.clone()
    x[1:] += 1
    x[:2] = x[3:]
    x[[0, 4]] *= 2
    return x


def array_reads(m, x, rows, columns):
    return x[rows], x[:, columns], x[rows, columns], x[rows, :, columns], x[1, :, columns]


def host_reads(m, x):
    return (
        x[[4, 0, -1]],
        x[:, np.array([[1], [0]]), None, [2, 0]],
        x[[]],
        x[[True, False, True, False, True], 1:],
        x[True, ..., [1]],
        x[1:, np.eye(2, 3, dtype=bool)],
        x[False],
    )


def array_writes(m, x, rows, y):
    return (
        assigned(x, rows, y),
        assigned(x, (rows, slice(None), [2, 0, 1]), y[0]),
        assigned(x, (slice(1, None), 0, rows % 3), 5.0),
    )


def mask_writes(m, x, mask, y):
    return (
        assigned(x, mask, -1.5),
        assigned(x, [True, False, False, True, True], y),
        assigned(x, (slice(None), mask[0]), y[1]),
        assigned(x, np.eye(5, 3, dtype=bool), y),
    )


def along(m, x, index, y):
    return (
        m.index_add(x, 0, index, y, alpha=2),
        x.clone().index_add_(1, index[:2] % 3, x[:, :2]),
        m.index_fill(x, 0, index, y[0, 0]),
        x.clone().index_fill_(1, index[:1] - 5, 2),
    )


def scatters(m, x, index, y):
    return (
        m.scatter(x, 0, index, y),
        x.scatter(0, index[:, :2], y.detach()),
        x.clone().scatter_(0, index, 1.5),
        x.clone().scatter_(1, index[:1] % 3, value=2),
    )


def other_dtypes(m, index, *tensors):
    return [
        result
        for x in tensors
        for result in (
            x[index],
            x.gather(0, index[:, None]),
            x.index_add(0, index, x),
            assigned(x, index[:1], 1),
            assigned(x, 1, x[0]),
        )
    ]


def embeddings(m, ids, table):
    embedding = m.nn.functional.embedding
    padded = embedding(ids.int(), table, -2)
    return embedding(ids, table), padded * padded, embedding(ids[0, 0], table)


ROWS = [
    Row("__getitem__", basic_reads, floats(5, 2, 3)),
    Row(
        "__getitem__:arrays",
        array_reads,
        floats(5, 3, 4),
        ints(3, 1, high=5),
        ints(2, low=-3, high=3),
    ),
    Row("__getitem__:host", host_reads, floats(5, 2, 3)),
    Row("__getitem__:scalar", lambda m, x, i: (x[i], x[:i, i > 0]), floats(5, 3), np.array(2)),
    Row(
        "__getitem__:mask",
        lambda m, x, mask: (x[mask], x[mask[:, 0]], x[:, mask[0], 1], x[mask & False]),
        floats(5, 3, 2),
        bools(5, 3),
    ),
    Row(
        "__getitem__:special",
        lambda m, x, i: (x[i], x[1], x.gather(0, i[:, None])),
        SPECIAL,
        np.array([1, 0, 2, 0]),
        constant=True,
    ),
    Row("__contains__", lambda m, x: x[int(3 in x) + 2 * int(9 in x)], np.array([0, 1, 2, 3])),
    Row("__setitem__", basic_writes, floats(5, 3), floats(3)),
    Row("__setitem__:itself", shifted, floats(5, 3)),
    Row("__setitem__:arrays", array_writes, floats(5, 2, 3), np.array([4, -1, 1]), floats(2, 1)),
    Row("__setitem__:mask", mask_writes, floats(5, 3), bools(5, 3), floats(3)),
    Row(
        "__setitem__:counted",
        lambda m, x, mask, y: (assigned(x, mask[:, 0], y), assigned(x, mask, x[mask] * 2)),
        floats(5, 3),
        bools(5, 3),
        floats(3),
    ),
    Row(
        "__setitem__:constant",
        lambda m, x, mask, y: (*mask_writes(m, x, mask, y), *basic_writes(m, x, y)),
        floats(5, 3),
        bools(5, 3),
        floats(3),
        constant=True,
    ),
    Row(
        "index_put",
        lambda m, x, i, j, y: (
            m.index_put(x, (i, j), y, accumulate=True),
            x.clone().index_put_((i,), y[:, None]),
        ),
        floats(5, 3),
        np.array([4, 0, -1, 2]),
        np.array([1, 2, 1, -3]),
        floats(4),
        covers=["index_put_"],
    ),
    Row(
        "index_select",
        lambda m, x, i: (
            m.index_select(x, 0, i),
            x.index_select(-1, i[0] % 3),
            x[0, 0].index_select(0, i[:1] * 0),
        ),
        floats(5, 3),
        ints(7, low=0, high=5, dtype=np.int32),
    ),
    Row(
        "index_add",
        along,
        floats(5, 3),
        np.array([4, 0, 4, 2]),
        floats(4, 3),
        covers=["index_add_", "index_fill", "index_fill_"],
    ),
    Row(
        "index_copy",
        lambda m, x, i, y: (m.index_copy(x, 0, i, y), x.T.clone().index_copy_(1, i, y.T)),
        floats(5, 3),
        np.array([4, 1]),
        floats(2, 3),
        covers=["index_copy_"],
    ),
    Row(
        "gather",
        lambda m, x, i: (
            m.gather(x, 0, i),
            x.gather(1, i),
            x.gather(1, i[:1, :1]),
            x[0, 0].gather(0, i[0, 0] * 0),
        ),
        floats(5, 3),
        ints(5, 3, low=0, high=3),
    ),
    Row(
        "take_along_dim",
        lambda m, x, i: (
            m.take_along_dim(x, i, 0),
            x[:1].take_along_dim(i, 1),
            x.take_along_dim(i),
        ),
        floats(5, 3),
        ints(4, 1, low=0, high=3),
    ),
    Row(
        "scatter",
        scatters,
        floats(5, 3),
        np.array([[4, 0, 2], [4, 3, 1]]),
        floats(2, 3),
        covers=["scatter_"],
    ),
    Row(
        "scatter_add",
        lambda m, x, i, y: (
            m.scatter_add(x, 1, i, y),
            x.clone().scatter_add_(0, i[:, :2], y[:, :2]),
        ),
        floats(5, 3),
        ints(5, 4, low=0, high=3),
        floats(5, 4),
        covers=["scatter_add_"],
    ),
    Row(
        "index_add:dtypes",
        other_dtypes,
        np.array([2, 0, 2]),
        bools(3, 2),
        ints(3, 2, dtype=np.int16),
        floats(3, 2, dtype=ml_dtypes.bfloat16),
    ),
    Row(
        "one_hot",
        lambda m, x: (m.nn.functional.one_hot(x, 4), m.nn.functional.one_hot(x[0, 0], 7)),
        ints(5, 3, low=0, high=4),
    ),
    Row("one_hot:counted", lambda m, x: m.nn.functional.one_hot(x), ints(5, 3, low=0, high=4)),
    Row(
        "nonzero",
        lambda m, x: (
            m.nonzero(x),
            *x.nonzero(as_tuple=True),
            x[0].nonzero(),
            *m.where(x > 0),
            m.argwhere(x),
            (x[0, 0] * 0 + 1).nonzero(),
        ),
        ints(5, 3, low=-1, high=2),
        covers=["argwhere"],
    ),
    Row(
        "masked_select",
        lambda m, x, mask: (
            m.masked_select(x, mask),
            m.masked_scatter(x, mask, x.T * 2),
            x.clone().masked_scatter_(mask, x * 3),
        ),
        floats(5, 3),
        np.array([True, False, True]),
        covers=["masked_scatter", "masked_scatter_"],
    ),
    Row("embedding", embeddings, ints(3, 4, low=0, high=5), floats(5, 3)),
    Row("embedding:half", embeddings, ints(3, 4, low=0, high=5), floats(5, 3, dtype=np.float16)),
]
