"""Ways to train one model on many ranks."""

from distrt.nn.parallel._ddp import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
