"""Softmax, layer norm and RMS norm. The norms over channels are in `spatial`."""

from distrt._ops.normalization.norms import layer_norm, rms_norm
from distrt._ops.normalization.softmaxes import SoftmaxMethods, log_softmax, softmax

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]


class NormalizationMethods(SoftmaxMethods):
    pass
