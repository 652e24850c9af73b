"""Mixed-precision training."""

from distrt.amp._autocast import autocast
from distrt.amp._functions import custom_bwd, custom_fwd
from distrt.amp._grad_scaler import GradScaler, StaticGradScaler

__all__ = ["GradScaler", "StaticGradScaler", "autocast", "custom_bwd", "custom_fwd"]
