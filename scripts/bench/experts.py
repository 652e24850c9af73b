"""A rank's activations and traffic in Mixtral's mixture-of-experts layer, split by expert.

mpiexec -n 4 python scripts/bench/experts.py
"""

from __future__ import annotations

import copy
import sys
import tracemalloc
from collections import Counter
from collections.abc import Callable

from harness import COMM, WORLD, Targets

import distrt as flow

# isort: split
import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

BATCH, LENGTH, WIDTH, INNER, EXPERTS, TOP_K = 16, 256, 256, 256, 8, 2


def layer() -> torch.nn.Module:
    """Its router reads separate features for each expert, so random tokens spread evenly."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_local_experts": EXPERTS}
    config = MixtralConfig(**sizes, num_experts_per_tok=TOP_K, experts_implementation="grouped_mm")
    torch.manual_seed(0)
    block = MixtralSparseMoeBlock(config)
    for parameter in block.experts.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    torch.nn.init.eye_(block.gate.weight)
    return block


def stepper(model: flow.nn.Module, tokens: flow.Tensor) -> Callable[[], float]:
    def step() -> float:
        loss = model(tokens.detach().requires_grad_()).square().mean()
        loss.backward()
        return float(loss.item())

    return step


def peak_bytes(step: Callable[[], float]) -> tuple[int, float]:
    """Beyond the parameters and their gradients, which the first step leaves in place."""
    step()
    tracemalloc.start()
    loss = step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, loss


def traffic(step: Callable[[], float]) -> Counter[bool]:
    """The bytes of this rank's transfers, by whether they are in backward."""
    with flow.debug.trace() as trace:
        step()
    found: Counter[bool] = Counter()
    for event in trace.events:
        found[event.in_backward] += event.local_nbytes
    return found


def main() -> int:
    world, rows, block = flow.placement.all("cpu"), flow.sbp.split(0), layer()
    flow.manual_seed(0)
    tokens = flow.randn(BATCH, LENGTH, WIDTH)
    whole, expected = peak_bytes(stepper(flow.from_torch(copy.deepcopy(block)), tokens))

    model = flow.distribute(flow.from_torch(block), world, {"experts.*": rows})
    step = stepper(model, flow.distribute(tokens, world, rows))
    peak, loss = peak_bytes(step)
    assert abs(loss - expected) < 1e-5 * expected
    targets, peak = Targets(), max(COMM.allgather(peak))
    figure = f"{peak / 2**20:.1f} MiB, {whole / 2**20:.1f} MiB on one rank: {peak / whole:.2f}"
    targets.check("A rank's activations", figure, "at most 0.4", peak <= 0.4 * whole)

    own, moved = tokens.numel() * tokens.element_size() * TOP_K / WORLD, traffic(step)
    for name, in_backward in (("Forward", False), ("Backward", True)):
        # A pass sends the tokens to their experts and back.
        each_way = max(COMM.allgather(moved[in_backward])) / 2 / own
        figure = f"{each_way:.2f}x the {own / 2**20:.1f} MiB of its own routed tokens"
        targets.check(f"{name}, bytes each way", figure, "at most 1.5", each_way <= 1.5)
    return not targets.all_met


if __name__ == "__main__":
    sys.exit(main())
