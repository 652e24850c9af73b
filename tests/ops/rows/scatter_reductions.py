import numpy as np

from tests.ops.row import Row, floats, ints

REDUCTIONS = "sum", "mean", "prod", "amax", "amin"


def scattered(m, x, index, source):
    return [
        m.scatter_reduce(x, 0, index, source, reduce, include_self=include_self)
        for reduce in REDUCTIONS
        for include_self in (True, False)
    ]


def in_place(m, x, index, source):
    return (
        x.clone().scatter_reduce_(1, index.expand(5, 4), source, "amax"),
        x.clone().index_reduce_(1, index, source, "prod", include_self=False),
        m.index_reduce(x, -1, index, source, "mean"),
    )


def bags(m, ids, table, sizes, weights):
    bag, offsets = m.nn.functional.embedding_bag, sizes.cumsum(0) - sizes
    return (
        bag(ids, table, offsets),
        bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
        bag(ids.reshape(2, 3), table, mode="max", padding_idx=1),
        m.nn.EmbeddingBag.from_pretrained(table.detach(), mode="max")(ids, offsets),
    )


def embedding_options(m, ids, table):
    embedding, shortened = m.nn.functional.embedding, table.detach().clone()
    return (
        embedding(ids, table, scale_grad_by_freq=True),
        embedding(ids, shortened, max_norm=2.0, norm_type=1.0),
        shortened,
    )


ROWS = [
    Row("scatter_reduce", scattered, floats(5, 3), ints(4, 3, low=0, high=3), floats(4, 3)),
    Row("scatter_reduce:integers", scattered, ints(5), ints(7, low=0, high=3), ints(7)),
    Row(
        "scatter_reduce:ties and zeros",
        lambda m, x, index, source: [x.scatter_reduce(0, index, source, r) for r in REDUCTIONS],
        np.array([2, 0, 3, 0], np.float32),
        np.array([0, 0, 1, 2, 2, 3]),
        np.array([2, 0, 4, 0, 0, 0], np.float32),
        twice=False,
    ),
    Row(
        "index_reduce",
        in_place,
        floats(5, 3),
        ints(4, low=0, high=2),
        floats(5, 4),
        covers=["scatter_reduce_", "index_reduce_"],
    ),
    Row(
        "embedding_bag",
        bags,
        ints(6, low=0, high=5),
        floats(5, 3),
        np.array([2, 0, 4]),
        floats(6),
        twice=False,
    ),
    Row(
        "embedding:options", embedding_options, ints(2, 3, low=0, high=4), floats(5, 3), twice=False
    ),
]
