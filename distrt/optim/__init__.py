"""Optimizers and learning rate schedules.

An optimizer takes local and global parameters together, on any placements and devices. Each
parameter's state has that parameter's layout.
"""

from distrt.optim import lr_scheduler, optimizer
from distrt.optim._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from distrt.optim._muon import Muon
from distrt.optim._optimizer import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
    "optimizer",
]
