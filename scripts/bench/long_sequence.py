"""The peak activations of a rank that has a part of one long sequence, against one rank's.

mpiexec -n 4 python scripts/bench/long_sequence.py
"""

from __future__ import annotations

import math
import sys

import numpy as np
from activations import peak_bytes
from harness import COMM, RANK, WORLD, Targets

import distrt as flow

VOCABULARY, LENGTH = 256, 8192


def measure(placement: flow.placement | None) -> tuple[int, float]:
    """This rank's peak and the loss, with local tensors if there is no placement."""
    flow.manual_seed(0)
    model = flow.models.GPT(VOCABULARY, LENGTH, width=64, layers=2, heads=2, dropout=0.0)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, LENGTH + 1))
    layout = {} if placement is None else {"placement": placement, "sbp": flow.sbp.split(1)}
    inputs, targets = (flow.tensor(x, **layout) for x in (tokens[:, :-1], tokens[:, 1:]))
    if placement is not None:
        flow.distribute(model, placement)

    def step() -> float:
        loss = flow.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        return loss.item()

    return peak_bytes(step)


def main() -> int:
    own, loss = measure(flow.placement.all("cpu"))
    alone, expected = COMM.bcast(measure(None) if RANK == 0 else None)
    assert math.isclose(loss, expected, rel_tol=1e-5)
    peak, targets = max(COMM.allgather(own)), Targets()
    figure = f"{peak / 2**20:.1f} MiB, {alone / 2**20:.1f} MiB on one rank: {peak / alone:.2f}"
    targets.check(f"Sequence on {WORLD} ranks", figure, "at most 0.35", peak / alone <= 0.35)
    return not targets.all_met


if __name__ == "__main__":
    sys.exit(main())
