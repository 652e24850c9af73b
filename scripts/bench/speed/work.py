"""What both sides compute. Neither library is imported here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from demo_options import Options

#: One training step, which returns its loss.
Step = Callable[[], float]

EAGER, GRAPH = "eager", "Graph"
PYTORCH, CHANNELS_LAST = "PyTorch", "channels_last"
AUTOCAST = " autocast"

#: The rate is small, so that a model that sees one batch again and again stays finite.
SGD = {"lr": 1e-4, "momentum": 0.9}
DEMO = Options()
#: About the number of distinct characters in the demo's text.
VOCABULARY = 104
GPT_SIZES = VOCABULARY, DEMO.context_length, DEMO.width, DEMO.layers, DEMO.heads


@dataclass(frozen=True)
class Case:
    """One row of the report."""

    #: The name that `--rows` has for it.
    row: str
    model: str
    #: Per rank for ResNet-50, and in all for the GPT.
    batch: int
    threads: int = 1
    #: "data" or "tensor", on two ranks.
    parallel: str | None = None
    dropout: float = 0.0

    @property
    def ranks(self) -> int:
        return 1 if self.parallel is None else 2

    def __str__(self) -> str:
        parts = [self.model, f"batch {self.batch}"]
        if self.model == "GPT":
            parts.append(f"dropout {self.dropout:g}")
        if self.parallel is None:
            parts.append(f"{self.threads} thread{'s' * (self.threads > 1)}")
        return ", ".join(parts)


def batch(case: Case, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A rank's inputs and their labels."""
    if case.model == "GPT":
        shape = case.batch, DEMO.context_length + 1
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=shape)
        if case.parallel == "data":
            tokens = np.array_split(tokens, case.ranks)[rank]
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()
    random = np.random.default_rng(rank)
    images = random.standard_normal((case.batch, 3, 224, 224), np.float32)
    return images, random.integers(1000, size=case.batch)
