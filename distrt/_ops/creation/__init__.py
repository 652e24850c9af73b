"""The functions that create tensors: from data, filled with a value, ranges and random ones."""

from distrt._core.random import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from distrt._ops.creation.data import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DataMethods,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
    as_tensor,
    tensor,
)
from distrt._ops.creation.filled import (
    FillMethods,
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from distrt._ops.creation.limits import e, finfo, get_default_dtype, iinfo, inf, nan, pi
from distrt._ops.creation.random import (
    RandomMethods,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
)
from distrt._ops.creation.ranges import arange, eye, linspace, logspace
from distrt._ops.creation.sampling import SamplingMethods, bernoulli, multinomial, normal

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
    "arange",
    "as_tensor",
    "bernoulli",
    "default_generator",
    "e",
    "empty",
    "empty_like",
    "eye",
    "finfo",
    "full",
    "full_like",
    "get_default_dtype",
    "get_rng_state",
    "iinfo",
    "inf",
    "initial_seed",
    "linspace",
    "logspace",
    "manual_seed",
    "multinomial",
    "nan",
    "normal",
    "ones",
    "ones_like",
    "pi",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "seed",
    "set_rng_state",
    "tensor",
    "zeros",
    "zeros_like",
]


class CreationMethods(DataMethods, RandomMethods, FillMethods, SamplingMethods):
    pass
