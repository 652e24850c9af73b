"""The switches in DISTRT_CUDA_OFF, and the settings behind `flow.backends`."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass

#: The names that DISTRT_CUDA_OFF takes, separated by commas, besides "all".
PATHS = (
    "matmul",
    "convolution",
    "batch_norm",
    "attention",
    "norms",
    "softmax",
    "pointwise",
    "reductions",
    "random",
    "embedding",
    "pools",
    "checks",
    "multi_tensor",
    "fusion",
    "epilogues",
    "graphs",
    "nccl",
    "cuda_aware_mpi",
    "pinned",
)


def parse(text: str) -> set[str]:
    names = set(text.replace(",", " ").lower().split())
    if unknown := sorted(names - {"all", *PATHS}):
        raise ValueError(
            f"DISTRT_CUDA_OFF: there is no path called {unknown[0]!r}. The names are all, "
            f"{', '.join(PATHS)}."
        )
    return set(PATHS) if "all" in names else names


def is_on(path: str) -> bool:
    """Whether DISTRT_CUDA_OFF leaves `path` on. It is read when planning, not on every call."""
    assert path in PATHS, path
    return path not in parse(os.environ.get("DISTRT_CUDA_OFF", ""))


def is_tuned(family: str) -> bool:
    """`is_on` for a family of kernels, all of which DISTRT_TUNED_KERNELS=0 turns off as well."""
    return is_on(family) and os.environ.get("DISTRT_TUNED_KERNELS") != "0"


@dataclass(slots=True)
class Settings:
    """The TF32 and cuDNN settings. They may change at any time, so kernels read them per call."""

    matmul_tf32: bool = False
    cudnn_tf32: bool = True
    cudnn_enabled: bool = True
    cudnn_benchmark: bool = False
    cudnn_deterministic: bool = False


settings = Settings()

_reported: set[str] = set()


def report_missing(library: str, reason: object, instead: str) -> None:
    """Warn, once per library, that a slower path takes its place."""
    if library not in _reported:
        _reported.add(library)
        warnings.warn(f"{library} cannot be used ({reason}), so {instead}.", stacklevel=2)
