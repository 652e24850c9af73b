"""Models that run unchanged on local tensors and on any layout."""

from distrt.models._gpt import GPT

__all__ = ["GPT"]
