"""Notes the shards that a model's code takes with `to_local`.

Such code is written for one layout, and in another it may compute something else without an error.
So a strategy is only allowed if it gives that code the same shards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from distrt._core.state import override
from distrt._layout.sbp import B
from distrt._layout.spec import Spec

#: A global shape with a layout, or with None if every rank has the whole tensor.
Shards = set[tuple[tuple[int, ...], str | None]]


@contextlib.contextmanager
def shards_read() -> Iterator[Shards]:
    """The set is filled in when the block ends."""
    specs, shards = set[Spec](), Shards()
    with override(made_local=specs):
        yield shards
    for spec in specs:
        shards.add((spec.shape, None if set(spec.layout.sbp) == {B} else str(spec.layout)))
