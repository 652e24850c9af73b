"""Collective steps: code that may fail on some ranks, after which all continue or all raise.

Checkpoints and the data loader use them for I/O, so that one rank's error never hangs the others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from distrt import _transport as transport
from distrt._backends import Array
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import refresh
from distrt._layout.digest import digest
from distrt._layout.world import world

T = TypeVar("T")
R = TypeVar("R")

_KINDS = (FileNotFoundError, OSError, TypeError, KeyError, ValueError, MemoryError, RuntimeError)


class _Failure(NamedTuple):
    """An exception as plain data, since a user's own may not survive pickling."""

    kind: type[Exception]
    message: str
    errno: int | None = None
    filename: str | None = None

    @classmethod
    def of(cls, op: str, error: Exception) -> _Failure:
        if isinstance(error, OSError) and error.errno is not None:
            filename = None if error.filename is None else str(error.filename)
            return cls(OSError, str(error.strerror), error.errno, filename)
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        is_ours = str(error).startswith(f"{op}: ")
        return cls(kind, str(error) if is_ours else f"{op}: {type(error).__name__}: {error}")

    def exception(self, where: str) -> Exception:
        if self.errno is None:
            return self.kind(self.message + where)
        return OSError(self.errno, self.message + where, self.filename)


def gather(op: str, step: str, value: T) -> list[T]:
    return transport.current.gather_objects(
        transport.world_group(), transport.CollectiveDescriptor(f"{op}: {step}"), value
    )


class Step:
    """The block sets `report`. After the block, `reports` has every rank's, in rank order."""

    report: Any = None
    reports: list[Any]


@contextlib.contextmanager
def collective_step(op: str, name: str) -> Iterator[Step]:
    """Run a block, then all-gather its outcome. If it raised on any rank, raise on every rank."""
    step, error = Step(), None
    try:
        yield step
    except transport.DivergenceError:
        # The ranks are out of step, and all that were involved have been told.
        raise
    except Exception as caught:
        if world.size == 1:
            raise
        error = caught
    mine = (step.report, None) if error is None else (None, _Failure.of(op, error))
    outcomes = gather(op, name, mine)
    failures = [(rank, failure) for rank, (_, failure) in enumerate(outcomes) if failure]
    if failures:
        rank, first = failures[0]
        is_everywhere = [failure for _, failure in failures] == [first] * world.size
        try:
            raise first.exception("" if is_everywhere else f" (on rank {rank})") from error
        finally:
            # Its traceback holds this frame. A cycle would keep a loader's workers alive.
            del error
    step.reports = [report for report, _ in outcomes]


def consume_all(items: Iterator[T], consume: Callable[[Iterator[T]], R]) -> R:
    """Return `consume(items)`, and exhaust `items` even if that raised.

    Producing an item may communicate, so every rank must produce all of them.
    """
    try:
        result = consume(items)
    except Exception:
        for _ in items:
            pass
        raise
    for _ in items:
        pass
    return result


def require_same_tensors(op: str, tensors: Mapping[str, Tensor]) -> None:
    """Raise unless all ranks have these names, shapes and dtypes, and global layouts."""
    mine = {
        name: repr(t._spec) if t.is_global else f"local {t.dtype._name} {t._spec.shape}"
        for name, t in sorted(tensors.items())
    }
    digests = gather(op, "comparing the tensors", digest(ascii(mine)))
    other = next((rank for rank, found in enumerate(digests) if found != digests[0]), None)
    if other is None:
        return
    lists = gather(op, "listing the tensors", mine if world.rank in (0, other) else {})
    first, second = lists[0], lists[other]
    name = next(name for name in first | second if first.get(name) != second.get(name))
    raise RuntimeError(
        f"{op}: {name!r} is {first.get(name, 'missing')} on rank 0 and "
        f"{second.get(name, 'missing')} on rank {other}. All ranks must pass the same tensors. "
        "To keep each rank's own values, join them with .to_global()."
    )


def find_ties(op: str | None, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map the name of each tensor that aliases an earlier one to that one's name.

    The ranks compare their findings, since a rank that holds no shard cannot tell. Pass None as
    `op` to skip that, for local tensors.
    """
    names = sorted(tensors)
    shards: list[Array] = [refresh(tensors[name])._data for name in names]
    mine = _firsts([(tensors[n]._spec, id(shard)) for n, shard in zip(names, shards, strict=True)])
    reports = [mine] if op is None else gather(op, "finding tied tensors", mine)
    firsts = _firsts(list(zip(*reports, strict=True)))
    return {name: names[i] for name, i in zip(names, firsts, strict=True) if names[i] != name}


def _firsts(keys: Sequence[object]) -> list[int]:
    seen: dict[object, int] = {}
    return [seen.setdefault(key, position) for position, key in enumerate(keys)]
