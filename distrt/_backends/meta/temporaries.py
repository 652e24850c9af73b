"""The memory that a real kernel takes while it runs, beyond its operands and results."""

from __future__ import annotations

import math
from typing import Any

from distrt._backends.cpu import generated, tuned
from distrt._backends.cuda.tuned.attention import _suits_flash
from distrt._backends.site import Site
from distrt._layout.spec import Spec

_FLOAT32_BYTES = 4
#: How many arrays of scores an attention kernel holds, unless it works block by block.
_SCORES = {"scaled_dot_product_attention": 1, "attention_backward": 2}


def temporary_bytes(op: Any, site: Site) -> int:
    if op.name in _SCORES:
        if _attends_by_blocks(op, site):
            return 0
        query, key = _shape(site.operands[0]), _shape(site.operands[1])
        scores = math.prod(query[:-1]) * key[-2]
        return (scores + math.prod(query)) * _SCORES[op.name] * _FLOAT32_BYTES + _widened(site)
    is_plain = site.backend.on_host and not (
        tuned.is_offered(op, site) or generated.primitive_for(op, site)
    )
    return _widened(site) if is_plain and op.computes else 0


def _shape(spec: Spec | None) -> tuple[int, ...]:
    assert spec is not None and spec.local_shape is not None
    return spec.local_shape


def _widened(site: Site) -> int:
    """A plain formula works on float32 copies of what is in half precision."""
    specs = [spec for spec in (*site.operands, *site.outputs) if spec and spec.dtype._is_half]
    return sum(math.prod(spec.local_shape or ()) for spec in specs) * _FLOAT32_BYTES


def _attends_by_blocks(op: Any, site: Site) -> bool:
    if site.backend.on_host:
        return tuned.is_offered(op, site) and site.operands[3] is None
    return _suits_flash(op, site)
