import numpy as np

from tests.ops.row import Row, floats, ints, positive
from tests.ops.spellings import each, each_inplace


def fractions(*shape):
    return floats(*shape, low=0.1, high=0.9)


ROWS = [
    each("exp", "exp expm1 sinh cosh", floats(5, 3), autocast="float32"),
    each("log", "log log2 log10 log1p rsqrt reciprocal", positive(5), autocast="float32"),
    each("asin", "asin acos tan erfinv", fractions(5), autocast="float32"),
    each("sqrt", "sqrt exp2 atanh logit", fractions(5)),
    each("sigmoid", "sigmoid tanh", floats(5, 3)),
    each("sigmoid:half", "sigmoid tanh erf", floats(5, dtype=np.float16), tolerance=4e-3),
    each("sin", "sin cos atan asinh deg2rad rad2deg", floats(5)),
    each("sin:integers", "sin exp sigmoid reciprocal", ints(5)),
    each("erf", "erf erfc", floats(5, 3, low=-4, high=4)),
    each("acosh", "acosh arccosh", floats(5, low=1.5, high=4)),
    each("arcsin", "arcsin arccos arctan arcsinh arctanh", fractions(3), autocast=False),
    each_inplace("exp_", "exp_ exp2_ expm1_ log_ log2_ log10_ log1p_ sqrt_ rsqrt_", positive(3)),
    each_inplace("sin_", "sin_ cos_ tan_ asin_ acos_ atan_ deg2rad_ rad2deg_", fractions(3)),
    each_inplace("sinh_", "sinh_ cosh_ tanh_ sigmoid_ logit_", fractions(3)),
    each_inplace("erf_", "erf_ erfc_ erfinv_ reciprocal_", fractions(3)),
    # PyTorch has no derivatives of these three.
    Row(
        "acosh_",
        lambda m, x: ((x + 1).acosh_(), x.clone().asinh_(), x.clone().atanh_()),
        fractions(3),
        constant=True,
        covers=["asinh_", "atanh_"],
    ),
    Row("logit:eps", lambda m, x: m.logit(x, 0.2), floats(5, 3, low=-0.2, high=1.2)),
    each("abs", "abs absolute sign sgn floor ceil trunc fix round frac", floats(5)),
    each("abs:integers", "abs sign floor round", ints(5, dtype=np.int16)),
    each_inplace("abs_", "abs_ sign_ floor_ ceil_ trunc_ round_ frac_", floats(5)),
    Row(
        "round:decimals",
        lambda m, x: (x.round(decimals=1), x.round(decimals=-1), abs(x) * x),
        floats(5, 3, low=-30, high=30),
        covers=["__abs__"],
    ),
    each("atan2", "atan2 arctan2 hypot logaddexp copysign", floats(5, 3), floats(3)),
    each_inplace("atan2_", "atan2_ hypot_ copysign_ xlogy_", floats(3), positive(3)),
    Row(
        "xlogy",
        lambda m, x, y: (m.xlogy(x, y), m.xlogy(2, y), m.xlogy(x, 3)),
        floats(5, 3),
        positive(3),
    ),
    Row(
        "sinc",
        lambda m, x: (m.special.sinc(x), x.clone().sinc_()),
        np.array([0, 0.5, -1, 2.25], np.float32),
        twice=False,
        covers=["sinc_"],
    ),
]
