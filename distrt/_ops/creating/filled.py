"""Making tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.dispatch import apply
from distrt._core.host import agreed_digest, from_whole
from distrt._core.op import Number, Source
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers
from distrt._ops.creating.options import Options, finish, new_spec


class Full(Source):
    computes = False

    def cast(self, value: Spec) -> DType:
        return self.spec.dtype

    def kernel(self, site: Site, value: Number) -> Array:
        return site.xp.full(site.shape, value, self.spec.dtype._numpy)


def _filled(
    op: str, shape: Sequence[int], value: Number, like: Tensor | None, options: Options
) -> Tensor:
    spec = new_spec(op, shape, dtypes.float32 if like is None else like.dtype, like, **options)
    return finish(apply(Full, value, spec=spec), options)


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of `data`. With a placement, `data` is the whole tensor and the same on every rank.

    >>> flow.tensor([1.0, 2.0]).dtype
    distrt.float32
    """
    array = np.asarray(data)
    default = dtypes.from_numpy(array.dtype)
    if default is dtypes.float64 and not isinstance(data, np.ndarray | np.generic):
        default = dtypes.float32
    spec = new_spec("tensor", array.shape, default, **options)
    array = array.astype(spec.dtype._numpy, copy=False)
    lineage = 0 if spec.layout.placement is None else agreed_digest("tensor", array)
    return finish(from_whole(array, spec.layout, lineage), options)


def zeros(*size: Any, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros.

    >>> flow.zeros(2).tolist()
    [0.0, 0.0]
    """
    return _filled("zeros", integers("zeros", size), 0, None, options)


def ones(*size: Any, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones.

    >>> flow.ones(2).tolist()
    [1.0, 1.0]
    """
    return _filled("ones", integers("ones", size), 1, None, options)


def new_zeros(input: Tensor, *size: Any, **options: Unpack[Options]) -> Tensor:
    """Zeros with the dtype and the layout of `input`.

    >>> flow.ones(3).new_zeros(2).tolist()
    [0.0, 0.0]
    """
    return _filled("new_zeros", integers("new_zeros", size), 0, input, options)


class CreationMethods:
    new_zeros = new_zeros
