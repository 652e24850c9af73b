from tests.ops.row import Row, floats

ROWS = [
    Row("sum", lambda m, x: m.sum(x), floats(5, 3), autocast="float32"),
    Row("sum:dims", lambda m, x: x.sum((0, -1), keepdim=True), floats(5, 2, 3), autocast="float32"),
]
