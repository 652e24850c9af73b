"""Convolution, pooling, resampling and the norms over channels."""

from distrt._ops.spatial.average_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
)
from distrt._ops.spatial.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from distrt._ops.spatial.interpolation import interpolate
from distrt._ops.spatial.max_pooling import (
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    max_pool1d,
    max_pool2d,
)
from distrt._ops.spatial.norms import batch_norm, group_norm, instance_norm

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "group_norm",
    "instance_norm",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
]
