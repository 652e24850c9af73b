"""Caches of plans, and a way to clear them all.

A plan depends on state that is not in its cache key: which GPU "cuda" meant, the default dtype, and
which kernels were switched on. Code that changes such state calls `forget_plans`.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_caches: list[Any] = []
_retired: list[Any] = []


def plan_cache(size: int) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`functools.lru_cache`, for a cache that `forget_plans` empties."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        cached = functools.lru_cache(maxsize=size)(function)
        _caches.append(cached)
        return cached

    return decorate


def forget_plans() -> None:
    for cache in _caches:
        cache.cache_clear()


def retire_plans() -> None:
    """Empty the caches but free nothing: a forked process must not call CUDA's destructors."""
    _retired.extend(gc.get_referents(*_caches))
    forget_plans()
