"""Helpers that let code written for local tensors run on global ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from distrt._core.distributed.local_global import SbpLike
from distrt._core.modes import Mode
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.pytree import map_tensors
from distrt._layout.layout import parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp

__all__ = ["current_global_mode", "global_mode", "to_global", "to_local"]


def to_global(
    input: Any,
    placement: Placement | None = None,
    sbp: SbpLike | Callable[[Any, Tensor], SbpLike] | None = None,
) -> Any:
    """Apply `Tensor.to_global` to every tensor in a nested structure.

    Args:
        input: A tensor, or nested dicts, lists and tuples. All ranks pass the same structure.
        placement: As in `Tensor.to_global`.
        sbp: As in `Tensor.to_global`, or a function `sbp(input, tensor)` that chooses each one.

    Returns:
        The same structure with global tensors. Values that are not tensors are kept.

    Example:
        >>> batch = {"x": flow.ones(4), "name": "first"}
        >>> everywhere = flow.placement.all("cpu")
        >>> flow.utils.global_view.to_global(batch, everywhere, flow.sbp.split(0))["x"].sbp
        (distrt.sbp.split(dim=0),)
    """

    def convert(tensor: Tensor) -> Tensor:
        chosen = sbp(input, tensor) if callable(sbp) and not isinstance(sbp, Sbp) else sbp
        return tensor.to_global(placement, chosen)

    return map_tensors(input, convert)


def to_local(input: Any, *, copy: bool = False) -> Any:
    """Apply `Tensor.to_local` to every tensor in a nested structure.

    Args:
        input: A tensor, or nested dicts, lists and tuples.
        copy: Whether to copy each shard, instead of sharing its memory.

    Returns:
        The same structure with this rank's shards. Values that are not tensors are kept.

    Example:
        >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> flow.utils.global_view.to_local([x])[0].is_local
        True
    """
    return map_tensors(input, lambda tensor: tensor.to_local(copy=copy))


class global_mode(Mode):
    """Make creation ops and `flow.tensor` give global tensors, even when they are given `device=`.

    This is a context manager and a decorator. It affects only the current thread.

    Args:
        enabled: Whether the mode is on. False turns off an enclosing `global_mode`.
        placement: The placement of new tensors. It is required if `enabled` is true.
        sbp: Their sbp. The default is broadcast.

    Raises:
        TypeError: If `enabled` is not a bool.

    Example:
        >>> with flow.utils.global_view.global_mode(True, flow.placement.all("cpu")):
        ...     flow.arange(3, device="cpu").sbp
        (distrt.sbp.broadcast,)
    """

    def __init__(
        self, enabled: bool, placement: Placement | None = None, sbp: SbpLike | None = None
    ) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"global_mode: the first argument is True or False, not {enabled!r}.")
        self._layout = None
        if enabled:
            self._layout = parse_layout("global_mode", placement, B if sbp is None else sbp, None)

    def _changes(self) -> dict[str, Any]:
        return {"default_layout": self._layout}


class _GlobalMode(NamedTuple):
    is_enabled: bool
    placement: Placement | None
    sbp: tuple[Sbp, ...]


def current_global_mode() -> _GlobalMode:
    """Return the `global_mode` that is in force on this thread.

    Returns:
        A named tuple `(is_enabled, placement, sbp)`, which is `(False, None, ())` outside the mode.

    Example:
        >>> flow.utils.global_view.current_global_mode().is_enabled
        False
    """
    layout = state.default_layout
    if layout is None:
        return _GlobalMode(False, None, ())
    return _GlobalMode(True, layout.placement, layout.sbp)
