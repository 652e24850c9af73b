"""PyTorch's training steps. distrt is not imported here."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from speed import work
from speed.work import Case, Step
from tests.models import torch_gpt, torch_resnet

# On a GPU, cuDNN would otherwise keep 10 bits of each float32, which is other work.
torch.backends.cudnn.allow_tf32 = False


def _model(case: Case, weights: Mapping[str, np.ndarray] | None) -> torch.nn.Module:
    if case.model == "GPT":
        model = torch_gpt.GPT(*work.GPT_SIZES, dropout=case.dropout)
    elif weights is None:
        model = torch_resnet.resnet50()
    else:
        with torch.device("meta"):
            model = torch_resnet.resnet50()
        model.to_empty(device="cpu")
    if weights is not None:
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return model


@functools.cache
def _mesh(device: str) -> Any:
    return dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))


def _split_blocks(model: Any, device: str) -> None:
    """Megatron's layout, with two all-reduces forward and two backward in each block."""
    from torch.distributed.tensor import Replicate, parallel

    whole = (Replicate(),)
    for block in model.blocks:
        plan = {
            # One DTensor for all three projections, so that its gradient is reduced only once.
            "attention": parallel.PrepareModuleInput(
                input_layouts=whole, desired_input_layouts=whole
            ),
            "attention.query": parallel.ColwiseParallel(),
            "attention.key": parallel.ColwiseParallel(),
            "attention.value": parallel.ColwiseParallel(),
            "attention.output": parallel.RowwiseParallel(),
            "mlp.hidden": parallel.ColwiseParallel(),
            "mlp.output": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(block, _mesh(device), plan)


def step(
    case: Case, mode: str, device: str, weights: Mapping[str, np.ndarray] | None = None
) -> Step:
    """`mode` is `PYTORCH` or `CHANNELS_LAST`."""
    # Replicas that see the same tokens must drop the same elements.
    torch.manual_seed(0)
    model = _model(case, weights).to(device)
    rank = dist.get_rank() if case.parallel else 0
    inputs, labels = (torch.tensor(array, device=device) for array in work.batch(case, rank))
    if mode == work.CHANNELS_LAST:
        model, inputs = (each.to(memory_format=torch.channels_last) for each in (model, inputs))
    if case.parallel == "data":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif case.parallel == "tensor":
        _split_blocks(model, device)
    optimizer = torch.optim.SGD(model.parameters(), **work.SGD)

    def run() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return run
