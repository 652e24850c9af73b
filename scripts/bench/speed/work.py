"""What both sides compute. Neither library is imported here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from demo_options import Options

from speed import decoders

#: One training step, which returns its loss as a tensor: reading it would wait for a GPU.
Step = Callable[[], Any]

EAGER, GRAPH = "eager", "Graph"
#: PyTorch's settings. All have the fused optimizer, and all but the first have channels_last.
PYTORCH, CHANNELS_LAST, COMPILED = "PyTorch", "channels_last", "compiled"
#: The whole step as one CUDA graph, of eager PyTorch's kernels or of the compiled ones.
CUDA_GRAPH, COMPILED_CUDA_GRAPH = "CUDA graph", "compiled CUDA graph"
PEERS = (PYTORCH, CHANNELS_LAST, COMPILED, CUDA_GRAPH, COMPILED_CUDA_GRAPH)
AUTOCAST = " autocast"

#: The rate is small, so that a model that sees one batch again and again stays finite.
SGD = {"lr": 1e-4, "momentum": 0.9}
ADAMW = {"lr": 1e-4, "weight_decay": 0.1}
#: By then both sides have captured the whole step in CUDA graphs.
GPU_WARM_UP_STEPS = 6
DEMO = Options()
#: About the number of distinct characters in the demo's text.
VOCABULARY = 104
#: The models that read tokens. "GPT" is the demo's, and the others are `decoders`.
SIZES = {
    "GPT": decoders.Sizes(VOCABULARY, DEMO.context_length, DEMO.width, DEMO.layers, DEMO.heads),
    "GPT-2 style": decoders.Sizes(8192, 128, 256, 4, 4),
    "Llama style": decoders.Sizes(8192, 128, 256, 4, 4),
    "GPT-2 124M": decoders.Sizes(50257, 1024, 768, 12, 12),
    "Llama 134M": decoders.Sizes(32000, 1024, 768, 12, 12),
}
DECODERS = {name: decoders.llama if "Llama" in name else decoders.gpt2 for name in SIZES}
del DECODERS["GPT"]


@dataclass(frozen=True)
class Case:
    """One row of the report."""

    #: The name that `--rows` has for it.
    row: str
    model: str
    #: Per rank for ResNet-50, and in all for the others.
    batch: int
    threads: int = 1
    #: "data" or "tensor", on two ranks.
    parallel: str | None = None
    dropout: float = 0.0
    #: On a GPU: "float32", or "bfloat16" for autocast on both sides.
    precision: str | None = None

    @property
    def optimizer(self) -> tuple[str, dict[str, Any]]:
        return ("AdamW", ADAMW) if self.model in DECODERS else ("SGD", SGD)

    @property
    def peers(self) -> list[str]:
        """PyTorch's settings for it, without those that need a GPU."""
        return [PYTORCH, *[CHANNELS_LAST] * (self.model not in SIZES), COMPILED]

    @property
    def ranks(self) -> int:
        return 1 if self.parallel is None else 2

    def __str__(self) -> str:
        parts = [self.model, f"batch {self.batch}"]
        if self.model == "GPT":
            parts.append(f"dropout {self.dropout:g}")
        if self.precision:
            parts.append(self.precision)
        elif self.parallel is None:
            parts.append(f"{self.threads} thread{'s' * (self.threads > 1)}")
        return ", ".join(parts)


def batch(case: Case, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A rank's inputs and their labels."""
    if case.model in SIZES:
        vocabulary, length, *_ = SIZES[case.model]
        tokens = np.random.default_rng(0).integers(vocabulary, size=(case.batch, length + 1))
        if case.parallel == "data":
            tokens = np.array_split(tokens, case.ranks)[rank]
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()
    random = np.random.default_rng(rank)
    images = random.standard_normal((case.batch, 3, 224, 224), np.float32)
    return images, random.integers(1000, size=case.batch)
