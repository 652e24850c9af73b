from tests.ops.row import Row, floats, ints

ROWS = [
    Row("add", lambda m, a, b: m.add(a, b), floats(5, 3), floats(5, 3)),
    Row("add:broadcast", lambda m, a, b: a + b, floats(5, 1), floats(2, 1, 3)),
    Row("add:number", lambda m, a: 2.5 + a, ints(5, 3)),
    Row("add_", lambda m, a, b: a.clone().add_(b, alpha=2), floats(5, 3), floats(3)),
    Row("mul", lambda m, a, b: m.mul(a, b), floats(5, 3), floats(5, 3)),
    Row("mul_", lambda m, a, b: a.clone().mul_(b), floats(5, 3), floats()),
]
