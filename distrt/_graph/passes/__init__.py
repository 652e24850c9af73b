"""The optimisation passes, and the order in which they run.

To add a pass, write a function that changes a `Program` in place and list it in `PASSES`. It must
not drop or reorder instructions with `Effect.ALWAYS`, because other ranks may optimise differently.
`weights.py` and `pipelining.py` run earlier, on the whole recording.
"""

from distrt._graph.passes.batched_products import batch_products
from distrt._graph.passes.casts import merge_repeated_casts
from distrt._graph.passes.dead_code import eliminate_dead_code
from distrt._graph.passes.fusion import fuse
from distrt._graph.passes.hoisting import draw_keys_first, upload_constants_once
from distrt._graph.passes.linear_cross_entropy import fuse_linear_cross_entropy
from distrt._graph.passes.patterns import fuse_patterns
from distrt._graph.passes.recomputation import recompute_cheap_values
from distrt._graph.program import Program

PASSES = (
    draw_keys_first,
    upload_constants_once,
    eliminate_dead_code,
    fuse_linear_cross_entropy,
    merge_repeated_casts,
    fuse_patterns,
    recompute_cheap_values,
    eliminate_dead_code,
    fuse,
    batch_products,
)


def optimised(program: Program) -> Program:
    for improve in PASSES:
        improve(program)
    return program
