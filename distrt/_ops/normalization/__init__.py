"""Softmax, and the norms of single samples."""

from distrt._ops.normalization.norms import layer_norm, rms_norm
from distrt._ops.normalization.softmaxes import SoftmaxMethods, log_softmax, softmax

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]


class NormalizationMethods(SoftmaxMethods):
    pass
