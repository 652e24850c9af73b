"""PyTorch wants rows of 16 bytes, and leaves what lies beyond the last offset uninitialised."""

import numpy as np

from tests.ops.row import Row, floats

#: The sizes of the groups. A Graph's test reverses them, and so replays with other offsets.
SIZES = np.array([3, 0, 1, 4])


def grouped(m, a, b, sizes):
    return m.nn.functional.grouped_mm(a, b, offs=sizes.cumsum(0, dtype=m.int32))


ROWS = [
    Row("grouped_mm:rows", grouped, floats(8, 4), floats(4, 4, 8), SIZES),
    Row(
        "grouped_mm:transposed weights",
        lambda m, a, b, sizes: grouped(m, a, b.mT, sizes),
        floats(8, 4),
        floats(4, 8, 4),
        SIZES,
    ),
    Row("grouped_mm:columns", grouped, floats(4, 4, 4), floats(4, 8), SIZES),
    Row("grouped_mm:inner", grouped, floats(4, 8), floats(8, 4), SIZES),
    Row(
        "grouped_mm:batch",
        lambda m, a, b: m.nn.functional.grouped_mm(a, b),
        floats(3, 4, 8),
        floats(3, 8, 4),
    ),
]
