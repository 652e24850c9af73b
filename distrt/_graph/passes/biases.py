"""The pass that leaves a product's bias to the generated kernel that reads the result, on the CPU.

BLAS cannot add a bias, so the product's own kernel needs another pass over its result for that.
Here the sum becomes an instruction of its own, which fusion merges with an activation or a residual
sum. It is the same float32 addition, so no bit changes.
"""

from __future__ import annotations

import copy
import dataclasses

from distrt._backends.fusion.primitives import Map
from distrt._backends.site import Site
from distrt._core.kernels import build_kernel
from distrt._core.tasks import Task
from distrt._graph.passes.batching import is_product
from distrt._graph.passes.fusable import Fusable, size
from distrt._graph.program import Instruction, Program
from distrt._layout import dtypes
from distrt._ops.elementwise.arithmetic import Add


def add_biases_later(program: Program) -> None:
    products = set(filter(_adds_bias_itself, program.instructions))
    if not products:
        return
    members, readers = Fusable(program).members, program.readers()
    instructions = []
    for each in program.instructions:
        reader = readers.get(each.results[0], [each])[0] if each in products else None
        if reader in members and isinstance(primitive := members[reader].primitive, Map):
            (backend,) = each.backends
            if backend.is_worth_fusing([primitive], size(reader)):
                instructions += _taken_apart(each)
                continue
        instructions.append(each)
    program.instructions = instructions


def _adds_bias_itself(instruction: Instruction) -> bool:
    if not is_product(instruction) or instruction.writes or instruction.arguments[2] is None:
        return False
    (result,), bias = instruction.results, instruction.arguments[2]
    # In half precision, the bias is added before the product is rounded.
    return result.dtype is dtypes.float32 and not result.is_on_device and len(bias.shape) == 1


def _taken_apart(product: Instruction) -> list[Instruction]:
    assert product.task.source is not None
    _, site, _ = product.task.source
    a, b, bias = product.arguments
    unbiased = copy.copy(product.results[0])
    source = Add(), Site(site.backend, [*site.outputs, site.operands[2]], site.outputs), [None] * 2
    add = Task("add", build_kernel(*source), source=source)
    return [
        dataclasses.replace(product, arguments=[a, b, None], results=[unbiased]),
        Instruction(add, [unbiased, bias], product.results),
    ]
