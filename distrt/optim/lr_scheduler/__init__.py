"""Learning rate schedules. Call a scheduler's `step` after the optimizer's.

`LambdaLR` and the cyclic schedules set the rate. The others modify the optimizer's current rate, so
several of them can act on one optimizer.
"""

from distrt.optim.lr_scheduler._base import LRScheduler
from distrt.optim.lr_scheduler._composite import ChainedScheduler, SequentialLR
from distrt.optim.lr_scheduler._cyclic import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from distrt.optim.lr_scheduler._decay import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from distrt.optim.lr_scheduler._lambdas import LambdaLR, MultiplicativeLR
from distrt.optim.lr_scheduler._plateau import ReduceLROnPlateau

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

#: The name under which many PyTorch programs subclass it.
_LRScheduler = LRScheduler
