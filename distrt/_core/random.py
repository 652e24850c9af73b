"""Random number generators, whose state is a seed and a count of draws.

The bits come from Philox, keyed by the seed, the number of the draw and each element's global
index. So a rank computes only its own shard, and the values do not depend on the layout.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from random import Random, SystemRandom
from typing import NamedTuple

import numpy as np

from distrt import _transport as transport
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import from_whole, whole_value
from distrt._layout import dtypes
from distrt._layout.layout import HOST, Layout

_ADOPT = transport.CollectiveDescriptor(
    "adopting rank 0's seed (call manual_seed on every rank, or on none)"
)
#: A saved state: the seed, the local draws, whether a global seed follows, and the global draws.
_SAVED = struct.Struct("<QQ?QQ")
STATE_BYTES = _SAVED.size
#: Supplies the seeds that the program does not choose. `distrt verify` replaces it.
seed_source: Random = SystemRandom()


class Key(NamedTuple):
    """With an element's global index, this determines its random bits."""

    seed: int
    draw: int


class GeneratorState(NamedTuple):
    seed: int
    local_draws: int
    #: Rank 0's seed; None until a global draw has asked for it.
    global_seed: int | None
    global_draws: int


def _seeded(seed: int) -> GeneratorState:
    return GeneratorState(operator.index(seed) % 2**64, 0, None, 0)


def _fresh_seed() -> int:
    return seed_source.getrandbits(56)


def is_packed_state(packed: bytes) -> bool:
    """Whether `Generator.get_state` can have given these bytes. No count of draws reaches 2**48."""
    if len(packed) != STATE_BYTES:
        return False
    _, local_draws, is_shared, shared, global_draws = fields = _SAVED.unpack(packed)
    has_seed = is_shared or not (shared or global_draws)
    return _SAVED.pack(*fields) == packed and has_seed and max(local_draws, global_draws) < 2**48


class Generator:
    """A stream of random numbers of its own, for the `generator=` argument of the random ops.

    The numbers are the same on every device, so `device` has no effect.

    >>> first, second = flow.Generator().manual_seed(1), flow.Generator().manual_seed(1)
    >>> flow.rand(3, generator=first).tolist() == flow.rand(3, generator=second).tolist()
    True
    """

    #: How many times the generator has been seeded or given a state.
    _restarts = 0

    def __init__(self, device: object = "cpu") -> None:
        del device
        self._state = _seeded(_fresh_seed())

    def manual_seed(self, seed: int) -> Generator:
        """Restart from `seed`. Never communicates: the next global draw adopts rank 0's seed."""
        return self._restart(_seeded(seed))

    def _restart(self, new: GeneratorState) -> Generator:
        state.executor.set_generator_state(self, new)
        return self

    def seed(self) -> int:
        """Restart from a seed that the operating system supplies, and return it."""
        return self.manual_seed(_fresh_seed()).initial_seed()

    def initial_seed(self) -> int:
        """The seed that this rank was last given."""
        return self._state.seed

    def get_state(self) -> Tensor:
        """This rank's state, as a local uint8 tensor for `set_state`."""
        seed, local_draws, shared, global_draws = self._state
        packed = _SAVED.pack(seed, local_draws, shared is not None, shared or 0, global_draws)
        return from_whole(np.frombuffer(packed, np.uint8), HOST)

    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from where `get_state` was called."""
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8:
            raise TypeError("set_state: the state must be the uint8 tensor that get_state gave.")
        if new_state.shape != (_SAVED.size,):
            raise RuntimeError(
                f"set_state: a state has {_SAVED.size} bytes, but this one has the shape "
                f"{tuple(new_state.shape)}. Pass one that distrt's get_state gave."
            )
        packed = whole_value("set_state", new_state).tobytes()
        seed, local_draws, is_shared, shared, global_draws = _SAVED.unpack(packed)
        global_seed = shared if is_shared else None
        return self._restart(GeneratorState(seed, local_draws, global_seed, global_draws))

    def _next_key(self, layout: Layout) -> Key:
        """Count one draw, and return its key.

        Local and global draws are counted separately, since one rank may make local draws alone.
        """
        current = self._state
        if layout.placement is None:
            self._state = current._replace(local_draws=current.local_draws + 1)
            return Key(current.seed, current.local_draws)
        seed = current.global_seed
        if seed is None:
            group = transport.world_group()
            seed = transport.current.gather_objects(group, _ADOPT, current.seed)[0]
        self._state = current._replace(global_seed=seed, global_draws=current.global_draws + 1)
        return Key(seed, current.global_draws)


default_generator = Generator()


def key_source() -> Callable[[Generator, Layout], Key]:
    if state.key_source is not None:
        return state.key_source
    return state.executor.next_key


class Draw:
    """One random draw, as a `with` block. The generator is rolled back if the block raises."""

    __slots__ = ("_before", "_generator", "_layout", "key")

    def __init__(self, op: str, generator: Generator | None, layout: Layout) -> None:
        if generator is not None and not isinstance(generator, Generator):
            raise TypeError(f"{op}: generator must be a flow.Generator, not {generator!r}.")
        self._generator = generator or default_generator
        self._layout = layout

    def __enter__(self) -> Draw:
        self._before = self._generator._state
        self.key = key_source()(self._generator, self._layout)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._generator._state = self._before

    def mark(self, result: Tensor) -> Tensor:
        """Add the key to `result`'s lineage, so that ranks which drew differently get an error."""
        if self._layout.placement is not None:
            result._lineage = hash((result._lineage, *self.key))
        return result


def manual_seed(seed: int) -> Generator:
    """Restart the random numbers. Global draws follow rank 0's seed, local ones this rank's.

    >>> first = flow.rand(2, generator=flow.manual_seed(3))
    >>> _ = flow.manual_seed(3)
    >>> flow.rand(2).tolist() == first.tolist()
    True
    """
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Restart the random numbers from a seed that the operating system supplies, and return it.

    >>> flow.seed() == flow.initial_seed()
    True
    """
    return default_generator.seed()


def initial_seed() -> int:
    """The seed that this rank was last given.

    >>> _ = flow.manual_seed(3)
    >>> flow.initial_seed()
    3
    """
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """This rank's random state, for `set_rng_state`.

    >>> flow.get_rng_state().dtype
    distrt.uint8
    """
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Go on from where `get_rng_state` was called.

    >>> saved, first = flow.get_rng_state(), flow.rand(2)
    >>> flow.set_rng_state(saved)
    >>> flow.rand(2).tolist() == first.tolist()
    True
    """
    default_generator.set_state(new_state)
