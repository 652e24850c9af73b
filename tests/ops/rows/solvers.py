import numpy as np

from tests.ops.row import Row, floats


def invertible(*batch, size):
    return lambda rng: floats(*batch, size, size)(rng) / size + 3 * np.eye(size, dtype=np.float32)


def triangular(m, a, b):
    return (
        m.linalg.solve_triangular(a, b, upper=True),
        m.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        m.linalg.solve_triangular(a[0], b.mT, upper=False, left=False),
    )


ROWS = [
    Row("solve_triangular", triangular, invertible(2, size=5), floats(3, 1, 5, 2)),
    Row(
        "solve",
        lambda m, a, b: (m.linalg.solve(a, b), m.linalg.solve(a, b[:, 0])),
        invertible(2, size=3),
        floats(3, 5),
    ),
    Row(
        "cholesky",
        lambda m, a: (*m.linalg.cholesky_ex(a), m.linalg.cholesky(a[0], upper=True)),
        invertible(3, size=4),
    ),
    Row("inverse", lambda m, a: (m.linalg.inv(a), a[0].inverse()), invertible(3, size=3)),
    Row(
        "cross",
        lambda m, a, b: (m.linalg.cross(a, b), a.cross(b, dim=1)),
        floats(5, 3),
        floats(1, 3),
    ),
]
