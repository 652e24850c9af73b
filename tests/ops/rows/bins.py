import numpy as np

from tests.ops.row import Row, floats, ints


def searches(m, sequence, values):
    ordered, sorter = sequence.sort(stable=True)
    return (
        m.searchsorted(ordered, values),
        m.searchsorted(sequence, values, side="right", sorter=sorter),
        m.searchsorted(ordered[0], values / 2, out_int32=True),
        m.searchsorted(ordered[0], 1),
    )


ROWS = [
    Row(
        "histc",
        lambda m, x: (m.histc(x, 4, -1, 1), x.histc(bins=3), x[0, 0].histc(3), x[:0].histc(2)),
        floats(5, 3),
        constant=True,
    ),
    Row(
        "histc:edges",
        lambda m, x: x.histc(8, min=0, max=7),
        np.array([0, 1, 2, 3, 4, 5, 6, 7, 7, 8, -1, np.nan], np.float32),
        constant=True,
    ),
    Row("searchsorted", searches, ints(3, 7), ints(3, 5)),
    Row(
        "bucketize",
        lambda m, x, edges: m.bucketize(x, edges.sort().values, right=True),
        np.array([[0.5, np.nan, -np.inf], [np.inf, -1, 1]], np.float32),
        floats(5),
        constant=True,
    ),
]
