"""Gradient clipping, weight normalization, and batches of sequences."""

from distrt.nn._clipping import clip_grad_norm_, clip_grad_value_
from distrt.nn._weight_norm import remove_weight_norm, weight_norm
from distrt.nn.utils import rnn

__all__ = ["clip_grad_norm_", "clip_grad_value_", "remove_weight_norm", "rnn", "weight_norm"]
