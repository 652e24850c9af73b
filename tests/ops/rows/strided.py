"""Views that depend on how PyTorch lays a tensor out in memory."""

import numpy as np

from tests.ops.row import Row, floats, ints


def windows(m, x):
    # PyTorch loses the gradient of elements that lie outside the input, so this part has none.
    part = x.detach()[1:, 1]
    return (
        m.as_strided(x, (3, 2, 2), (2, 1, 3)),
        x.T.as_strided((4,), (3,), 2),
        part.as_strided((2, 2), (3, 1)),
        part.as_strided((), (), part.storage_offset() - 1),
        x.diagonal(-1).as_strided((2,), (8,)),
        x[2:].as_strided((2, 2), (1, 2), 7),
    )


def written(m, x):
    y = x.clone()
    view = y.as_strided((2, 2), (1, 6), 4)
    view.mul_(3)
    y.add_(1)
    return y, view


def bits(m, x):
    y = x.clone()
    y.view(m.int16)[:, ::2] = 7
    y.T.view(dtype=m.int32).add_(1)
    return y, x.view(m.uint8), x.view(m.int64), x.view(m.float32).view(m.int32)


ROWS = [
    Row("as_strided", windows, floats(5, 3), covers=["storage_offset"]),
    Row("as_strided:written", written, floats(5, 3)),
    Row("view:dtype", bits, ints(5, 4, low=1 << 24, high=1 << 29, dtype=np.int32)),
]
