"""Reading and writing by index or mask."""

from distrt._ops.indexing.arrays import (
    ArrayMethods,
    index_add,
    index_copy,
    index_fill,
    index_select,
)
from distrt._ops.indexing.gathering import (
    GatherMethods,
    gather,
    scatter,
    scatter_add,
    take_along_dim,
)
from distrt._ops.indexing.masks import MaskMethods, masked_scatter, masked_select, nonzero
from distrt._ops.indexing.subscripts import SubscriptMethods, index_put

__all__ = [
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "scatter",
    "scatter_add",
    "take_along_dim",
]


class IndexingMethods(ArrayMethods, GatherMethods, MaskMethods, SubscriptMethods):
    pass
