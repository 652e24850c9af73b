"""Models that run unchanged on local tensors and on any layout."""

from distrt.models._gpt import GPT
from distrt.models._resnet import resnet50

__all__ = ["GPT", "resnet50"]
