"""Reading and writing by index or mask."""

from distrt._ops.indexing.arrays import (
    ArrayMethods,
    index_add,
    index_copy,
    index_fill,
    index_select,
    unravel_index,
)
from distrt._ops.indexing.gather_scatter import (
    GatherMethods,
    gather,
    scatter,
    scatter_add,
    take_along_dim,
)
from distrt._ops.indexing.masks import MaskMethods, argwhere, masked_scatter, masked_select, nonzero
from distrt._ops.indexing.patches import PatchMethods, pixel_shuffle, pixel_unshuffle
from distrt._ops.indexing.scatter_reductions import (
    ScatterReductionMethods,
    index_reduce,
    scatter_reduce,
)
from distrt._ops.indexing.strided import StridedMethods, as_strided
from distrt._ops.indexing.subscripts import SubscriptMethods, index_put

__all__ = [
    "argwhere",
    "as_strided",
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "index_select",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "pixel_shuffle",
    "pixel_unshuffle",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "take_along_dim",
    "unravel_index",
]


class IndexingMethods(
    ArrayMethods,
    GatherMethods,
    MaskMethods,
    PatchMethods,
    ScatterReductionMethods,
    StridedMethods,
    SubscriptMethods,
):
    pass
