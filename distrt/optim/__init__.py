"""Optimizers and learning rate schedules.

An optimizer takes local and global parameters together, on any placements and devices. Each
parameter's state has that parameter's layout.
"""

from distrt.optim import lr_scheduler
from distrt.optim._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from distrt.optim._optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
