"""The `Op` behind every custom op. Its gradients are one more call of the same op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._backends.context import KernelContext
from distrt._core.autograd.backward_plan import share_node
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.tasks import Effect
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import keeps_sums
from distrt._layout.rule import Rule
from distrt._ops.custom.body import Backward, Body
from distrt._ops.custom.declaration import Schema


class Custom(Op):
    """Its operands are tensors, followed by the `Body` that computes the outputs' shards."""

    # Autocast is off inside the body, so operands of mixed precision need a common dtype.
    autocast = Autocast.WIDEST
    computes = False
    differentiates_all = True
    # The body may raise or read arrays, so a graph must neither fold it nor capture it.
    effect = Effect.ALWAYS
    schema: Schema
    name: str  # type: ignore[misc]

    def infer(self, *operands: Any) -> Sequence[Result]:
        return self.schema.results

    def rule(self, *operands: Any) -> Rule:
        # The outputs are casts, and only one that widens a float may be applied to each addend.
        schema = self.schema
        linear = [
            group
            for group in schema.linear
            if all(keeps_sums(operands[i].dtype, r.dtype) for i in group for r in schema.results)
        ]
        return Rule(schema.operands, schema.outputs, linear)

    def kernel(self, ctx: KernelContext, *operands: Any) -> Any:
        *shards, body = operands
        wanted = [Result(spec.local_shape or (), spec.dtype) for spec in ctx.outputs]
        results = body.run(shards, wanted, ctx.backend.device)
        return results[0] if len(results) == 1 else results

    def grads(self, grads: Gradients, operands: Sequence[Any], needs: Sequence[bool]) -> Gradients:
        *tensors, forward = operands
        used = [index for index, grad in enumerate(grads) if grad is not None]
        needed = [index for index, need in enumerate(needs) if need]
        schema = self.schema.of_backward([tensor._spec for tensor in tensors], used, needed)
        tensors += [grads[index] for index in used]
        found = iter(run_custom(schema, tensors, Backward(forward, tensors, used, needed)))
        return [next(found) if need else None for need in needs]


def run_custom(schema: Schema, operands: Sequence[Tensor], body: Body) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = apply(Custom, *operands, body, schema=schema, name=body.name)
    share_node(outputs)
    return outputs
