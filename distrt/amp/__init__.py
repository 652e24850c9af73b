"""Mixed-precision training."""

from distrt.amp._autocast import autocast
from distrt.amp._grad_scaler import GradScaler, StaticGradScaler

__all__ = ["GradScaler", "StaticGradScaler", "autocast"]
