"""Views, and ops that join, cut or repeat tensors."""

from distrt._ops.shaping.axes import (
    AxisMethods,
    movedim,
    permute,
    squeeze,
    swapaxes,
    t,
    transpose,
    unsqueeze,
)
from distrt._ops.shaping.joining import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block_diag,
    cat,
    hstack,
    stack,
    vstack,
)
from distrt._ops.shaping.matrices import (
    MatrixMethods,
    diag,
    diag_embed,
    diagonal,
    trace,
    tril,
    triu,
)
from distrt._ops.shaping.repeating import (
    RepeatMethods,
    flip,
    meshgrid,
    repeat_interleave,
    roll,
    tile,
)
from distrt._ops.shaping.slices import SliceMethods, narrow, select
from distrt._ops.shaping.splitting import (
    SplitMethods,
    chunk,
    hsplit,
    split,
    split_with_sizes,
    tensor_split,
    unbind,
    vsplit,
)
from distrt._ops.shaping.views import (
    ViewMethods,
    broadcast_tensors,
    broadcast_to,
    flatten,
    ravel,
    reshape,
    unflatten,
)

concat = concatenate = cat
moveaxis = movedim
swapdims = transpose

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block_diag",
    "broadcast_tensors",
    "broadcast_to",
    "cat",
    "chunk",
    "concat",
    "concatenate",
    "diag",
    "diag_embed",
    "diagonal",
    "flatten",
    "flip",
    "hsplit",
    "hstack",
    "meshgrid",
    "moveaxis",
    "movedim",
    "narrow",
    "permute",
    "ravel",
    "repeat_interleave",
    "reshape",
    "roll",
    "select",
    "split",
    "split_with_sizes",
    "squeeze",
    "stack",
    "swapaxes",
    "swapdims",
    "t",
    "tensor_split",
    "tile",
    "trace",
    "transpose",
    "tril",
    "triu",
    "unbind",
    "unflatten",
    "unsqueeze",
    "vsplit",
    "vstack",
]


class ShapingMethods(
    AxisMethods, MatrixMethods, RepeatMethods, SliceMethods, SplitMethods, ViewMethods
):
    pass
