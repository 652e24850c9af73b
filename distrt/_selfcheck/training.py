"""A few training steps, for the comparisons that have all paths on."""

from __future__ import annotations

import distrt as flow
from distrt import nn
from distrt._core.tensor import Tensor
from distrt.nn import functional as F

#: Enough for a Graph to capture its optimizer's step, and to replay that.
_STEPS = 6


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return flow.relu(self.norm(self.convolution(x)) + x)


class Training(nn.Graph):
    def __init__(
        self, model: nn.Module, optimizer: flow.optim.Optimizer, dtype: flow.dtype
    ) -> None:
        super().__init__()
        self.model, self.optimizer, self.dtype = model, optimizer, dtype
        # A captured step has to read the learning rate anew in each call.
        self.schedule = flow.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        self.add_optimizer(optimizer, lr_sch=self.schedule)

    def build(self, x: Tensor, labels: Tensor) -> Tensor:
        casts = self.dtype is not flow.float32
        with flow.autocast(x.device.type, self.dtype if casts else flow.bfloat16, enabled=casts):
            loss = F.cross_entropy(self.model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        return loss.detach()

    def eagerly(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = self.build(x, labels)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        return loss

    def losses(self, x: Tensor, labels: Tensor) -> Tensor:
        """The losses of two eager steps and of `_STEPS` more, which run as a Graph on the GPU."""
        steps = [self.eagerly] * 2 + [self if x.is_cuda else self.eagerly] * _STEPS
        return flow.tensor([step(x, labels).mean().item() for step in steps])
