import numpy as np

from tests.ops.row import Row, bools, floats, ints
from tests.ops.spellings import each, each_inplace, operators

SPECIAL = np.array([[1, np.inf, -0.5], [-np.inf, np.nan, 0]], np.float32)


def steps(*shape):
    """Floats with many ties."""
    return ints(*shape, low=-2, high=3, dtype=np.float32)


ROWS = [
    each(
        "eq",
        "eq ne lt le gt ge not_equal less less_equal greater greater_equal",
        steps(5, 3),
        ints(3, low=-1, high=2),
    ),
    Row(
        "__eq__",
        lambda m, a: (a == 1, a != 1, a < 0.5, a <= 1, a > 0, a >= 0),
        ints(5, 3),
        covers=["__ne__", "__lt__", "__le__", "__gt__", "__ge__"],
    ),
    each_inplace("eq_", "eq_ ne_ lt_ le_ gt_ ge_", ints(5), ints(5)),
    each("isnan", "isnan isinf isfinite isposinf isneginf signbit", SPECIAL),
    Row(
        "isclose",
        lambda m, a, b: (m.isclose(a, b), m.isclose(a, b, 0.3, 0.5, equal_nan=True)),
        SPECIAL,
        np.array([[1.5, np.inf, 2], [np.inf, np.nan, 0]], np.float32),
    ),
    Row(
        "equal",
        lambda m, a, b: [
            a + answer
            for answer in (m.equal(a, b), a.equal(a), m.allclose(a, b), a.allclose(b, atol=1))
        ],
        np.array([1, 2, 3]),
        np.array([1, 2, 4]),
        covers=["allclose"],
    ),
    each("logical_and", "logical_and logical_or logical_xor", steps(5, 3), bools(3)),
    each_inplace(
        "logical_and_",
        "logical_and_ logical_or_ logical_xor_ bitwise_and_ bitwise_or_ bitwise_xor_",
        bools(5),
        bools(5),
    ),
    Row(
        "logical_not",
        lambda m, a: (m.logical_not(a), m.bitwise_not(a), ~a.clone().logical_not_().bitwise_not_()),
        ints(5, 3),
        covers=["bitwise_not", "__invert__", "logical_not_", "bitwise_not_"],
    ),
    each(
        "bitwise_and",
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
        ints(5, 3, dtype=np.int8),
        np.array([-1, 2, 9], np.int8),
    ),
    each_inplace(
        "bitwise_left_shift_", "bitwise_left_shift_ bitwise_right_shift_", ints(5), np.array(2)
    ),
    operators("__and__", "and or xor lshift rshift", ints(5), ints(5, low=0), number=6),
    Row("where", lambda m, c, a, b: m.where(c, a, b), bools(5, 3), floats(5, 3), floats(3)),
    Row(
        "where:number",
        lambda m, c, a: (m.where(c, 1.5, 0), m.where(c, 2, a), a.where(c, 0.5)),
        bools(5, 3),
        ints(3),
    ),
    Row(
        "masked_fill",
        lambda m, x, mask, value: (
            m.masked_fill(x, mask, -np.inf),
            x.masked_fill(mask, value),
            x.clone().masked_fill_(mask, 2),
        ),
        floats(5, 3),
        bools(5, 1),
        floats(),
        covers=["masked_fill_"],
    ),
    each("maximum", "maximum minimum", steps(5, 3), steps(3)),
    Row(
        "clamp",
        lambda m, x: (m.clamp(x, -1, 1), m.clip(x, 1, 0), m.clamp_min(x, 0), m.clamp_max(x, 0)),
        steps(5, 3),
        covers=["clip", "clamp_min", "clamp_max"],
    ),
    Row(
        "clamp:tensors",
        lambda m, x, low, high: (x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)),
        steps(5, 3),
        steps(5, 3),
        steps(3),
    ),
    Row(
        "clamp_",
        lambda m, x: x.clone().clamp_(max=1.5).clip_(-1.5).clamp_min_(-1).clamp_max_(1),
        floats(5, 3),
        covers=["clip_", "clamp_min_", "clamp_max_"],
    ),
    Row(
        "nan_to_num",
        lambda m, x: (m.nan_to_num(x, 2.0, 3.0, -4.0), x.clone().nan_to_num_(posinf=7, neginf=1)),
        SPECIAL,
        covers=["nan_to_num_"],
    ),
]
