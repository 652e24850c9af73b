"""Ways to train one model on many ranks."""

from distrt.nn.parallel._ddp import DistributedDataParallel
from distrt.nn.parallel._pipeline import Pipeline
from distrt.nn.parallel._tp_plan import sbp_from_tp_plan
from distrt.nn.parallel._zero import enable_zero

__all__ = ["DistributedDataParallel", "Pipeline", "enable_zero", "sbp_from_tp_plan"]
