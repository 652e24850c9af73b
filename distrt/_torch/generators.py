"""Makes PyTorch's random number generators act on distrt's draws."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Self

import torch

from distrt._core.random import Generator, default_generator
from distrt._core.state import state
from distrt._torch import private_api
from distrt._torch.wrapper import share_with_distrt, share_with_pytorch


class _DefaultGenerator(torch.Generator):
    """Stands in for PyTorch's default generator, so that `torch.manual_seed` seeds distrt's."""

    def manual_seed(self, seed: int) -> Self:
        default_generator.manual_seed(seed)
        return self

    def seed(self) -> int:
        return default_generator.seed()

    def initial_seed(self) -> int:
        return default_generator.initial_seed()

    def get_state(self) -> torch.Tensor:
        return share_with_pytorch(default_generator.get_state())

    def set_state(self, new_state: torch.Tensor) -> Self:
        default_generator.set_state(share_with_distrt(new_state))
        return self


_DEFAULT = _DefaultGenerator()


@contextlib.contextmanager
def distrt_as_default() -> Iterator[None]:
    previous = private_api.swap_default_generator(_DEFAULT)
    try:
        yield
    finally:
        private_api.swap_default_generator(previous)


def generator_for(source: torch.Generator) -> Generator:
    """distrt's generator for one draw. It is seeded from `source`, which thereby advances."""
    if source is _DEFAULT:
        return default_generator
    if state.executor.is_dry_run:
        raise RuntimeError(
            "A Graph cannot draw from a torch.Generator, since every replay would get the same "
            "numbers. Leave out `generator`, or pass a flow.Generator."
        )
    with private_api.no_torch_function():
        return Generator().manual_seed(int(torch.randint(2**62, (), generator=source)))
