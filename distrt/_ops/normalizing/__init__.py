"""Softmax, and the norms of single samples."""

from distrt._ops.normalizing.norms import layer_norm, rms_norm
from distrt._ops.normalizing.probabilities import SoftmaxMethods, log_softmax, softmax

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]


class NormalizingMethods(SoftmaxMethods):
    pass
