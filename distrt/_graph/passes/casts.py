"""The pass that lets products share the cast of an input.

Autocast casts an activation again for each product that reads it, as q, k and v do. One cast is
less work, and backward then keeps one array instead of several.
"""

from __future__ import annotations

import dataclasses

from distrt._graph.passes.batched_products import is_product
from distrt._graph.program import YIELD, Program, Value
from distrt._layout.spec import Spec

#: A cast is not reused if more products than this have run in between. Recomputation repeats a cast
#: on purpose, to avoid storing its result.
_NEAR = 2


def merge_repeated_casts(program: Program) -> None:
    readers = program.readers()
    written = {owner for each in program.instructions for owner in each.writes}
    #: Each cast's result, and how many products had run when it was last asked for.
    latest: dict[tuple[Value, Spec], tuple[Value, int]] = {}
    replaced: dict[Value, Value] = {}
    instructions, products = [], 0
    for each in program.instructions:
        if is_product(each):
            products += 1
            each = dataclasses.replace(each, arguments=[replaced.get(v, v) for v in each.arguments])
        elif each.task is YIELD:
            latest.clear()
        elif each.task.cast is not None:
            (source,), (result,) = each.arguments, each.results
            is_steady = not source.owner.is_external and written.isdisjoint((source.owner, result))
            is_private = result not in program.outputs and all(map(is_product, readers[result]))
            if is_steady and is_private:
                earlier, time = latest.get((source, each.task.cast), (result, products))
                shared = earlier if products - time <= _NEAR else result
                latest[source, each.task.cast] = shared, products
                if shared is not result:
                    replaced[result] = shared
                    continue
        instructions.append(each)
    program.instructions = instructions
