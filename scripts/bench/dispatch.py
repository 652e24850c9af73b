"""What a small op costs, against PyTorch's DTensor.

distrt run -n 2 scripts/bench/dispatch.py
"""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

import numpy as np
import torch
from harness import WORLD, Targets, peers_on_one_thread, race
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import distrt as flow


def on_both(
    shape: tuple[int, ...], dim: int | None, requires_grad: bool = False
) -> tuple[Any, Any]:
    """The same values as a global tensor and as a DTensor, split on `dim` or else broadcast."""
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    sbp = flow.sbp.broadcast if dim is None else flow.sbp.split(dim)
    ours = flow.tensor(values, placement=flow.placement.all("cpu"), sbp=sbp)
    placements = [Replicate() if dim is None else Shard(dim)]
    theirs = distribute_tensor(torch.tensor(values), mesh(), placements)
    return ours.requires_grad_(requires_grad), theirs.requires_grad_(requires_grad)


@functools.cache
def mesh() -> Any:
    return init_device_mesh("cpu", (WORLD,))


def two_layers(x: Any, first: Any, second: Any) -> Any:
    """Forward and backward. Returns the gradient of the first weight."""
    first.grad = second.grad = None
    ((x @ first).relu() @ second).sum().backward()
    return first.grad


def main() -> bool:
    targets = Targets()
    works = [
        ("add, 8x8", 5, operator.add, [on_both((8, 8), 0), on_both((8, 8), 0)]),
        ("matmul, 8x8", 5, operator.matmul, [on_both((8, 8), 0), on_both((8, 8), None)]),
        # DTensor leaves these gradients as partial sums. distrt's time includes reducing them.
        (
            "two layers, data parallel",
            4,
            two_layers,
            [on_both((8, 16), 0), on_both((16, 32), None, True), on_both((32, 8), None, True)],
        ),
        (
            "two layers, tensor par.",
            4,
            two_layers,
            [on_both((8, 16), None), on_both((16, 32), 1, True), on_both((32, 8), 0, True)],
        ),
    ]
    for name, target, function, pairs in works:
        ours, theirs = (functools.partial(function, *side) for side in zip(*pairs, strict=True))
        np.testing.assert_allclose(ours().numpy(), theirs().full_tensor(), rtol=1e-4, atol=1e-4)
        times = race({"distrt": ours, "DTensor": theirs})
        targets.speedup(name, times["distrt"], "DTensor", times["DTensor"], target)
    return targets.all_met


if __name__ == "__main__":
    with peers_on_one_thread():
        all_met = main()
    sys.exit(0 if all_met else 1)
