"""Checks on the table itself: it reaches every op, and every signature of every rule is true.

The solver picks only some of a rule's signatures for the table's small tensors. Here each kernel
call that a row makes is repeated, in this one process, on the shards of every signature.
"""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._backends import cpu_backend
from distrt._backends.context import KernelContext
from distrt._backends.plans import forget_plans
from distrt._core.dispatch import dispatcher, plan
from distrt._core.dispatch.kernels import build_kernel
from distrt._core.dispatch.op import Op, Result, Source
from distrt._core.launch import launch
from distrt._layout.boxes import whole_box, within
from distrt._layout.layout import global_layout
from distrt._layout.rule import FIRST, BoundRule, Rule
from distrt._layout.solver import candidates
from distrt._layout.spec import Spec
from distrt._layout.world import world
from tests.layouts import B, P, S, everywhere, make, shard_of
from tests.ops.compare import HALF_TOLERANCE, run
from tests.ops.row import all_rows

ROWS = all_rows()


@contextlib.contextmanager
def kernel_calls():
    """Collects (op, ctx, number dtypes, arguments) for the first call of each plan."""
    calls = []

    def build_and_record(op, ctx, number_dtypes):
        kernel, is_recorded = build_kernel(op, ctx, number_dtypes), False

        def record(*shards):
            nonlocal is_recorded
            if not is_recorded:
                is_recorded = True
                copies = [s.copy() if isinstance(s, np.ndarray) else s for s in shards]
                calls.append((op, ctx, number_dtypes, copies))
            return kernel(*shards)

        return record

    forget_plans()
    try:
        with mock.patch.object(plan, "build_kernel", build_and_record):
            yield calls
    finally:
        forget_plans()


@functools.cache
def calls_of(row):
    """From a local run with second derivatives, and from split ones, which reach more ops."""
    arrays = row.arrays()
    with kernel_calls() as calls:
        run(row, arrays, twice=row.twice)
        for dim in (0, -1):
            layouts = [(S(dim % array.ndim) if array.ndim else B,) for array in arrays]
            run(row, arrays, everywhere(), layouts)
    unique = {}
    for call in calls:
        op, ctx = call[:2]
        operands = [spec and (spec.shape, spec.dtype, spec.strides) for spec in ctx.operands]
        unique.setdefault((type(op), repr(op), *operands), call)
    return list(unique.values())


def is_tensor(spec):
    return spec is not None and not spec.is_number


def run_on_rank(call, operand_layouts, output_layouts, rank):
    op, ctx, number_dtypes, arguments = call

    def placed(spec, layout):
        # Not interned, since its box is that of a rank which this process is not.
        return Spec(spec.shape, spec.dtype, layout, spec.strides) if is_tensor(spec) else spec

    with mock.patch.object(world, "rank", rank):
        operands = list(map(placed, ctx.operands, operand_layouts))
        outputs = list(map(placed, ctx.outputs, output_layouts))
        shards = [
            shard_of(argument, spec.layout, rank) if is_tensor(spec) else argument
            for argument, spec in zip(arguments, operands, strict=True)
        ]
        result = launch(
            build_kernel(op, KernelContext(cpu_backend, operands, outputs), number_dtypes), *shards
        )
    return result if len(outputs) > 1 else [result]


def joined_results(call, placement, operand_sbps, output_sbps):
    operand_layouts, output_layouts = (
        [global_layout(placement, sbp) for sbp in side] for side in (operand_sbps, output_sbps)
    )
    specs = call[1].outputs
    wholes = [
        np.zeros(spec.shape, float if spec.dtype.is_floating_point else spec.dtype._numpy)
        for spec in specs
    ]
    for rank in placement._ranks:
        shards = run_on_rank(call, operand_layouts, output_layouts, rank)
        for whole, shard, layout in zip(wholes, shards, output_layouts, strict=True):
            if layout.is_first(B, rank):
                index = within(layout.box(whole.shape, rank), whole_box(whole.shape))
                with np.errstate(invalid="ignore"):
                    whole[index] += shard.astype(whole.dtype)
    return wholes


def check_rule(call, mesh_shape):
    op, ctx = call[:2]
    shapes = [spec.shape if is_tensor(spec) else None for spec in ctx.operands]
    rule = BoundRule(op.rule(*ctx.operands), shapes, [spec.shape for spec in ctx.outputs])
    is_rough = any(spec.dtype._is_half for spec in (*ctx.operands, *ctx.outputs) if spec)
    tolerance = HALF_TOLERANCE["bfloat16"] if is_rough else 1e-4
    with mock.patch.object(world, "size", 4):
        placement = flow.placement("cpu", np.arange(np.prod(mesh_shape)).reshape(mesh_shape))
        expected = None
        for solution in candidates(rule, mesh_shape):
            pairs = zip(solution.operands, shapes, strict=True)
            if any(P in sbp and shape is None for sbp, shape in pairs):
                continue  # A number is never a partial sum.
            found = joined_results(call, placement, solution.operands, solution.outputs)
            # The first candidate is all-broadcast.
            expected = expected or found
            for got, want in zip(found, expected, strict=True):
                scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
                assert np.allclose(got, want, tolerance, tolerance * scale, equal_nan=True), (
                    f"{op} of {ctx.operands} is wrong as {solution}:\n{got}\nis not\n{want}"
                )


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_every_signature_gives_the_unsharded_result(row):
    for call in calls_of(row):
        if not isinstance(call[0], Source):
            check_rule(call, (2,))
            check_rule(call, (3,))


class _Square(Op):
    claim: str

    def __repr__(self):
        return "square"

    def infer(self, x):
        return Result(x.shape, x.dtype)

    def rule(self, x):
        return _FALSE_CLAIMS[self.claim]

    def kernel(self, ctx, x):
        return (x * x).cumsum(1)


_FALSE_CLAIMS = {
    "linear": Rule.elementwise(2, whole=[1], linear=FIRST),
    "splits the scan": Rule.elementwise(2),
}


@pytest.mark.parametrize("claim", _FALSE_CLAIMS)
def test_a_false_signature_is_caught(claim):
    with kernel_calls() as calls:
        dispatcher.apply(_Square, make(np.arange(6.0).reshape(2, 3), B), claim=claim)
    with pytest.raises(AssertionError, match="is wrong as"):
        check_rule(calls[0], (2,))


def primitives():
    found, unseen = set(), [Op]
    while unseen:
        for subclass in unseen.pop().__subclasses__():
            found.add(subclass)
            unseen.append(subclass)
    return {
        op for op in found if not op.__subclasses__() and op.__module__.startswith("distrt._ops")
    }


def test_every_primitive_has_a_row():
    reached = {type(call[0]) for call in itertools.chain.from_iterable(map(calls_of, ROWS))}
    # These have no signatures to check, and test_ring_attention.py runs them.
    in_a_ring = {op for op in primitives() if op.__module__ == "distrt._ops.attention.ring"}
    # A custom op's rule is its user's, and test_custom_op.py runs that op.
    assert {op.name for op in primitives() - reached - in_a_ring} == {"custom"}
