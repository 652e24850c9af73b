"""Special functions, under the names that `torch.special` has for them."""

from distrt._ops.elementwise import erf, erfc, erfinv, exp2, expm1, log1p, logit, sinc, xlogy
from distrt._ops.elementwise import sigmoid as expit
from distrt._ops.normalization import log_softmax, softmax
from distrt._ops.reductions import logsumexp

__all__ = [
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "log1p",
    "log_softmax",
    "logit",
    "logsumexp",
    "sinc",
    "softmax",
    "xlogy",
]
