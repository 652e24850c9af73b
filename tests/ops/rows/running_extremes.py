import numpy as np

from tests.ops.row import Row, floats

ROWS = [
    Row(
        "cummax",
        lambda m, x: (*m.cummax(x, 0), *x.cummin(-1), *x[0, 0].cummax(0)),
        floats(5, 3),
        covers=["cummin"],
    ),
    Row(
        "cummax:ties",
        lambda m, x: (*x.cummax(1), *x.cummin(1)),
        np.array([[1, 1, 0, 1, 2, 0], [1, np.nan, 3, np.nan, 0, 5]], np.float32),
    ),
    Row("logcumsumexp", lambda m, x: (m.logcumsumexp(x, 0), x.logcumsumexp(1)), floats(5, 3)),
]
