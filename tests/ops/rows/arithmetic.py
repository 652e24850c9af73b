import ml_dtypes
import numpy as np

from tests.ops.row import Row, bools, floats, ints, positive
from tests.ops.spellings import each, each_inplace, operators

DIVISORS = np.array([-3, 2, 4])

ROWS = [
    Row("add", lambda m, a, b: m.add(a, b), floats(5, 3), floats(5, 3)),
    Row("add:broadcast", lambda m, a, b: a + b, floats(5, 1), floats(2, 1, 3)),
    Row(
        "add:number",
        lambda m, a: (2.5 + a, a - 1, a * np.float64(2), a / 2, np.int32(3) - a),
        ints(5, 3),
    ),
    Row("add:bool", lambda m, a, b: (a + b, a * b, a + 1, a / 2), bools(5, 3), bools(3)),
    Row(
        "add:alpha",
        lambda m, a, b: (m.add(a, b, alpha=2), m.sub(a, b, alpha=0.5), m.rsub(a, b, alpha=3)),
        floats(5, 3),
        floats(3),
        covers=["sub", "rsub"],
    ),
    Row("result_type", lambda m, a: a.to(m.result_type(a, 0.5)), ints(3)),
    Row("add_", lambda m, a, b: a.clone().add_(b, alpha=2), floats(5, 3), floats(3)),
    each("sub", "sub subtract", floats(5, 3), floats(5, 3)),
    each("mul", "mul multiply", floats(5, 3), floats(5, 3)),
    Row(
        "mul:half",
        lambda m, a, b: (a * b, a / b, a * 0.1 + 1),
        floats(5, 3, dtype=ml_dtypes.bfloat16),
        positive(),
        tolerance=3e-2,
    ),
    each_inplace(
        "mul_",
        "mul_ multiply_ sub_ subtract_ div_ divide_ true_divide_",
        floats(5, 3),
        positive(),
    ),
    operators("__add__", "add sub mul", floats(5, 3), floats(3), number=3),
    operators("__truediv__", "truediv pow", positive(5), positive(5), number=3, autocast=False),
    Row(
        "neg",
        lambda m, a: (m.neg(a), m.negative(a), -a, +a, m.positive(a), a.clone().neg_().negative_()),
        floats(5, 3),
        covers=["negative", "__neg__", "__pos__", "positive", "neg_", "negative_"],
    ),
    each("div", "div divide true_divide", floats(5, 3), positive(5, 3)),
    Row("div:number", lambda m, a: a / 4, floats(5, 3)),
    Row("div:zero", lambda m, a: a / 0, floats(5, 3), constant=True),
    Row("__rtruediv__", lambda m, a: 2 / a, positive(5, 3), autocast="float32"),
    Row(
        "div:rounding",
        lambda m, a, b: [m.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")],
        floats(5, 3),
        floats(3),
    ),
    each("remainder", "remainder fmod", floats(5, 3), floats(3)),
    Row(
        "floor_divide",
        lambda m, a, b: (m.floor_divide(a, b), a.div(b, rounding_mode="trunc"), a.fmod(b), a % -2),
        ints(5, 3, low=-9, high=10),
        DIVISORS,
    ),
    each_inplace("floor_divide_", "floor_divide_ remainder_ fmod_", ints(5, 3), DIVISORS),
    operators("__floordiv__", "floordiv mod", ints(5, 3, dtype=np.int32), DIVISORS, number=-7),
    Row("pow", lambda m, a, b: m.pow(a, b), positive(5, 3), floats(3), autocast="float32"),
    Row(
        "pow:number",
        lambda m, a: (m.square(a), m.pow(2, a), *(a**n for n in (0, 1, 3, 0.5, -0.5, -1.5))),
        positive(5),
        autocast="float32",
        covers=["square"],
    ),
    Row("pow:integers", lambda m, a, b: (a**b, a**2, 2**b), ints(5, 3), np.array([-3, -2, 3])),
    Row("pow_", lambda m, a: a.clone().pow_(3).square_(), floats(5), covers=["square_"]),
    Row(
        "addcmul",
        lambda m, x, a, b: (m.addcmul(x, a, b, value=0.5), x.clone().addcmul_(a, b)),
        floats(5, 3),
        floats(5, 3),
        floats(3),
        covers=["addcmul_"],
    ),
    Row(
        "addcdiv",
        lambda m, x, a, b: (m.addcdiv(x, a, b, value=-2), x.clone().addcdiv_(a, b)),
        floats(5, 3),
        floats(5, 3),
        positive(3),
        covers=["addcdiv_"],
    ),
    Row(
        "lerp",
        lambda m, a, b, weight: (m.lerp(a, b, weight), a.clone().lerp_(b, 0.75)),
        floats(5, 3),
        floats(5, 3),
        floats(3),
        covers=["lerp_"],
    ),
]
