"""The optimizers' base class and their global hooks, at the path where PyTorch has them."""

from distrt.optim._hooks import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from distrt.optim._optimizer import Optimizer

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]
