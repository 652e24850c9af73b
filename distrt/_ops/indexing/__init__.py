"""Reading and writing by index or mask."""

from distrt._ops.indexing.arrays import (
    ArrayMethods,
    index_add,
    index_copy,
    index_fill,
    index_select,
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
from distrt._ops.indexing.subscripts import SubscriptMethods, index_put

__all__ = [
    "argwhere",
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "pixel_shuffle",
    "pixel_unshuffle",
    "scatter",
    "scatter_add",
    "take_along_dim",
]


class IndexingMethods(ArrayMethods, GatherMethods, MaskMethods, PatchMethods, SubscriptMethods):
    pass
