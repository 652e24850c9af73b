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

#: PyTorch asks for a few steps on a side stream before a capture.
_STEPS_BEFORE_CAPTURE = 3


def _model(case: Case, weights: Mapping[str, np.ndarray] | None) -> torch.nn.Module:
    if case.model in work.DECODERS:
        model = work.DECODERS[case.model](torch, work.SIZES[case.model])
    elif case.model == "GPT":
        model = torch_gpt.GPT(*work.SIZES[case.model], dropout=case.dropout)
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


def _as_cuda_graph(run: Step) -> Step:
    """Each call is one step: at first an ordinary one, and then a replay.

    `run` sets the gradients to None first, so the captured backward pass allocates its own.
    """
    graph, side, calls, loss = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0, None

    def replay() -> torch.Tensor:
        nonlocal calls, loss
        calls += 1
        if calls <= _STEPS_BEFORE_CAPTURE:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                early = run()
            torch.cuda.current_stream().wait_stream(side)
            return early
        if loss is None:
            # In the other modes, CuPy's freeing something meanwhile would spoil the capture.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="relaxed"):
                loss = run()
        graph.replay()
        return loss

    return replay


def step(
    case: Case, mode: str, device: str, weights: Mapping[str, np.ndarray] | None = None
) -> Step:
    """`mode` is one of `PEERS`. Those with a CUDA graph are for one rank."""
    # Replicas that see the same tokens must drop the same elements.
    torch.manual_seed(0)
    model = _model(case, weights).to(device)
    rank = dist.get_rank() if case.parallel else 0
    inputs, labels = (torch.tensor(array, device=device) for array in work.batch(case, rank))
    if mode != work.PYTORCH and inputs.ndim == 4:
        model, inputs = (each.to(memory_format=torch.channels_last) for each in (model, inputs))
    if case.parallel == "data":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif case.parallel == "tensor":
        _split_blocks(model, device)
    kind, settings = case.optimizer
    is_captured = mode in (work.CUDA_GRAPH, work.COMPILED_CUDA_GRAPH)
    if is_captured and kind == "AdamW":
        settings = settings | {"capturable": True}
    # The fused optimizers refuse a mix of DTensors and plain tensors.
    is_fused = case.parallel != "tensor"
    optimizer = getattr(torch.optim, kind)(model.parameters(), fused=is_fused, **settings)
    casts = case.precision == "bfloat16"

    def loss_of(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=casts, cache_enabled=not is_captured):
            logits = model(inputs)
            return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    if mode in (work.COMPILED, work.COMPILED_CUDA_GRAPH):
        # Otherwise the rows would share a limit on recompiling, and then quietly run eagerly.
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, dynamic=False)

    def run() -> torch.Tensor:
        optimizer.zero_grad(set_to_none=True)
        loss = loss_of(inputs, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _as_cuda_graph(run) if is_captured else run
