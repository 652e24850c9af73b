"""Gives the random number generators that a script leaves unseeded the same seeds in every run.

Each rank gets seeds of its own, as it would from the operating system. So a script whose ranks
must draw alike, but do not, still goes wrong. Rank 0's seeds are those of the run on one rank.
"""

from __future__ import annotations

import random
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import numpy as np

from distrt._core import random as distrt_random


def fix_seeds(rank: int) -> None:
    """Seed distrt, Python, NumPy and PyTorch. A seed that the script sets replaces these."""
    source = random.Random(f"rank {rank}")
    random.seed(source.getrandbits(64))
    np.random.seed(source.getrandbits(32))
    sys.meta_path.insert(0, _TorchSeeder(source.getrandbits(63)))
    # These supply the seed of each generator that is made without one.
    vars(np.random.bit_generator)["randbits"] = random.Random(source.random()).getrandbits
    distrt_random.seed_source = random.Random(source.random())
    distrt_random.seed()


class _TorchSeeder:
    """An import finder that seeds PyTorch as soon as the script has imported it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            module.default_generator.manual_seed(self._seed)

        vars(spec.loader)["exec_module"] = execute_and_seed
        return spec
