from tests.ops.row import Row, floats


def write_through_views(m, x, y):
    base = x.clone()
    view = base.permute(1, 0).reshape(3, 2, 2)
    view.mul_(y)
    base.add_(1)
    return base, view


ROWS = [
    Row("reshape", lambda m, x: m.reshape(x, (2, 6, -1)), floats(12, 5)),
    Row("reshape:merge", lambda m, x: x.reshape(1, -1, 3), floats(4, 1, 5, 3)),
    Row("reshape:write", write_through_views, floats(4, 3), floats(2, 2)),
    Row("permute", lambda m, x: m.permute(x, (2, 0, 1)), floats(5, 2, 3)),
    Row("expand", lambda m, x: x.expand(2, -1, 3), floats(5, 1)),
    Row("contiguous", lambda m, x: x.permute(1, 0).contiguous(), floats(5, 3)),
]
