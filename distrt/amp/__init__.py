"""Mixed-precision training."""

from distrt.amp._autocast import autocast

__all__ = ["autocast"]
