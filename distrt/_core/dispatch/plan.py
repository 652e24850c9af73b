"""The plan of an op: all that can be decided about a call from its operands' specs alone.

The dispatcher builds a plan once for each combination of op, attributes, autocast scope and specs,
and then only runs it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distrt._backends import backend_for
from distrt._backends.context import KernelContext
from distrt._core.autograd.backward_plan import BackwardPlan, differentiable_operands
from distrt._core.dispatch.autocast import autocast_specs
from distrt._core.dispatch.kernels import build_kernel, zero_addend
from distrt._core.dispatch.op import Op, Opaque, Result, RingOp, Source
from distrt._core.dispatch.preparation import preparation
from distrt._core.dispatch.reuse import moved_once, summed
from distrt._core.dispatch.value_checks import BoundsCheck
from distrt._core.distributed import zero
from distrt._core.distributed.redistribute import only_slices
from distrt._core.distributed.ring import Ring, RingRunner
from distrt._core.distributed.routing import Router
from distrt._core.distributed.zero_gather import Step, caster, gatherer, keeper
from distrt._core.state import Scope
from distrt._core.tasks import Effect, Task
from distrt._core.tensor import Tensor
from distrt._core.tensor.storage import ViewStep
from distrt._core.trace.origins import tracking
from distrt._core.trace.reasons import OperandMove, check_routing
from distrt._layout import dtypes
from distrt._layout.digest import digest
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._layout.layout import HOST, Layout
from distrt._layout.routing import Routing
from distrt._layout.rule import BoundRule
from distrt._layout.sbp import B, P
from distrt._layout.solver import Operand, Solution, solve
from distrt._layout.spec import NUMBER_SPECS, Spec, make_spec
from distrt._layout.worker_guard import check_reachable
from distrt._layout.world import world


class Plan:
    """The casts, redistributions, value checks and kernel of one op on operands of given specs.

    It is built in this order:

    1. Autocast and `Op.cast` choose the operands' dtypes, and `Op.infer` gives the outputs' shapes.
    2. For global tensors, `_solve` gives `Op.rule` to the solver, which chooses the sbp of each
       operand and output. An op that routes its rows gets them from `solve_routing` instead.
    3. Each operand whose dtype or layout has to change gets a `Preparation`, in `preparations`.
    4. `build_kernel` makes the function that runs on this rank's shards, in `task`.

    For a `RingOp`, `distributed.ring` takes the place of the solver and of `build_kernel`.

    Building a plan does not communicate, and its errors are the same on every rank.
    """

    def __init__(self, op: Op, scope: Scope, operands: Sequence[Spec | type]) -> None:
        self.op = op
        stored = [_spec_of(op, operand) for operand in operands]
        self.specs = [spec and spec.computed for spec in stored]
        tensors = {i: spec for i, spec in enumerate(stored) if spec and not spec.is_number}
        common = (
            op.spec.layout
            if isinstance(op, Source)
            else common_layout(op.name, [*tensors.values()])
        )
        check_reachable(op.name, common)
        backend = backend_for(common.device)

        seen = [spec and spec.stored for spec in stored] if op.selects else self.specs
        cast, targets = _apply_casts(op, autocast_specs(op.autocast, scope, seen))
        inferred = op.infer(*cast)
        self.has_one_output = isinstance(inferred, Result)
        results = [inferred] if isinstance(inferred, Result) else inferred

        rule = routing = ring = None
        if common.placement is None or isinstance(op, Source):
            operand_layouts, output_layouts = [common] * len(cast), [common] * len(results)
        elif isinstance(op, RingOp):
            ring = Ring(op, cast, [result.shape for result in results])
            operand_layouts, output_layouts = ring.operand_layouts(), ring.output_layouts()
        else:
            if routed := solve_routing(op, cast, results[0]):
                routing, solution = routed
            else:
                rule, solution = self._solve(common, cast, results)
            operand_layouts = [common.with_sbp(sbp) for sbp in solution.operands]
            output_layouts = [common.with_sbp(sbp) for sbp in solution.outputs]

        #: The checks, casts and redistributions to run in order, each with its operand's index.
        self.preparations: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        #: ZeRO-3 operands, which the tape saves as shards for backward to gather again.
        self.kept_split: list[tuple[int, Step | None]] = []
        #: The casts of those operands' shards. They run before all other preparations.
        self.shard_casts: list[tuple[int, Step]] = []
        # A view has to be the operand's own memory, and ZeRO-3 frees what it gathers.
        makes_view = results[0].is_view or (op.selects and not op.may_copy)
        reusing = [i for i, spec in tensors.items() if not makes_view and spec.gather_axis is None]
        prepared = list(cast)
        for index, given in tensors.items():
            wanted = cast[index]
            assert wanted is not None
            prepared[index] = wanted = wanted.with_layout(operand_layouts[index])
            operand = _operand_move(rule, index, len(tensors), given, wanted)
            if zero.gathers_on_use(given):
                self._plan_shard(index, given, wanted, operand)
            elif wanted is not given:
                steps = _steps(op, index, given, wanted, operand, index in reusing)
                self.preparations += [(index, step) for step in steps]
        checks = [BoundsCheck(op.name, b, tensors[b.operand]) for b in op.bounds(*cast)]
        self.preparations[:0] = [(c.operand, c) for c in checks if not c.after_preparation]
        self.preparations += [(c.operand, c) for c in checks if c.after_preparation]
        if routing is not None or ring is not None:
            self.preparations.insert(0, (0, self._check_routing))
        self.outputs = [
            make_spec(result.shape, result.dtype, layout, result.strides)
            for result, layout in zip(results, output_layouts, strict=True)
        ]
        if op.selects:
            self.outputs[0] = zero.inherit(self.outputs[0], tensors[0])
        self.is_view = results[0].is_view
        #: The positions of the partial sums that the op reads as sums, if those are known.
        self.partial_sums = [index for index in reusing if tensors[index].layout.is_partial]
        #: Whether a call does more with its operands than pass their shards to the kernel.
        self.prepares = bool(self.preparations or self.kept_split or self.partial_sums)
        #: How to take the output again, if it is a view. The dispatcher sets it.
        self.view_step: ViewStep | None = None
        #: A hash of the op and its specs, which goes into the outputs' lineage. Zero for a local
        #: op, whose outputs have no lineage.
        self.stamp = 0 if common.placement is None else digest(f"{op} {prepared}") | 1
        #: The positions of the number operands. They go into the lineage too, since all ranks must
        #: pass the same ones.
        self.shared_numbers = [
            index for index, spec in enumerate(self.specs) if self.stamp and spec and spec.is_number
        ]

        #: The kernel call. None on a rank outside the placement, which has no shards.
        self.task: Task | None = None
        if common.includes_this_rank:
            ctx = KernelContext(backend, prepared, self.outputs)
            if isinstance(op, Source) and not common.is_first(P, world.rank):
                self.task = Task("zeros", zero_addend(ctx))
            elif routing is not None and max(common.mesh_shape) > 1:
                router = Router(op.name, routing, ctx, lambda own: build_kernel(op, own, targets))
                self.task = Task(f"route and {op.name}", backend.bind(router), Effect.ALWAYS)
            elif ring is not None:
                self.task = Task(op.name, RingRunner(ring, ctx).run, Effect.ALWAYS)
            else:
                kernel = build_kernel(op, ctx, targets)
                self.task = Task(op.name, kernel, op.effect, source=(op, ctx, targets))

        is_plain = self.has_one_output and not (self.prepares or self.is_view)
        #: The kernel, if a call needs nothing else. `binary_fast_path` then calls it directly.
        self.plain_kernel = self.task.run if self.task and is_plain else None

        has_gradient = differentiable_operands(type(op), len(cast))
        with_gradients = self.outputs if op.differentiates_all else self.outputs[:1]
        is_float = any(spec.dtype.is_floating_point for spec in with_gradients)
        #: The positions of the tensors that a gradient can reach.
        self.differentiable = [index for index in tensors if is_float and has_gradient[index]]
        #: Backward plans, by a bit mask of the operands that need a gradient.
        self.backward_plans: dict[int, BackwardPlan] = {}

    def _check_routing(self, operand: Tensor) -> Tensor:
        """A preparation, so that ranks outside the placement raise too."""
        if tracking.count:
            check_routing(self.op.name, in_ring=isinstance(self.op, RingOp))
        return operand

    def _plan_shard(self, index: int, given: Spec, wanted: Spec, move: OperandMove | None) -> None:
        """Plan the cast, the gather and the saving of a ZeRO-3 operand."""
        if wanted.dtype is not given.dtype and not given.layout.is_partial:
            self.shard_casts.append((index, caster(self.op.name, given, wanted)))
            given = zero.inherit(given.with_dtype(wanted.dtype), given)
        if wanted.dtype is given.dtype:
            self.kept_split.append((index, keeper(self.op.name, given)))
        if wanted is not given.stored:
            step = preparation(self.op.name, given.stored, wanted.dtype, wanted.layout, move)
            self.preparations.append((index, gatherer(self.op.name, given, step)))

    def _solve(
        self, common: Layout, cast: Sequence[Spec | None], results: Sequence[Result]
    ) -> tuple[BoundRule, Solution]:
        """Bind the op's sharding rule to these shapes, and choose the cheapest sbps it allows."""
        operands = []
        shapes: list[tuple[int, ...] | None] = []
        for given, spec in zip(self.specs, cast, strict=True):
            if given is None or spec is None or spec.is_number:
                operands.append(Operand((B,) * len(common.sbp), 0))
                shapes.append(None)
            else:
                keeps_sums = dtypes.keeps_sums(given.dtype, spec.dtype)
                operands.append(Operand(spec.layout.sbp, spec.nbytes, keeps_sums))
                shapes.append(spec.shape)
        outputs = [make_spec(result.shape, result.dtype, HOST) for result in results]
        rule = BoundRule(self.op.rule(*cast), shapes, [spec.shape for spec in outputs])
        return rule, solve(rule, operands, [spec.nbytes for spec in outputs], common.mesh_shape)

    def add_backward_plan(self, needs: int) -> BackwardPlan:
        flags = tuple(bool(needs >> index & 1) for index in range(len(self.specs)))
        return self.backward_plans.setdefault(needs, BackwardPlan(self.op, self.specs, flags))


def solve_routing(
    op: Op, operands: Sequence[Any], result: Result
) -> tuple[Routing, Solution] | None:
    """The op's routing and the sbps that go with it, if the op runs that way on these specs."""
    routing = op.routing(*operands)
    if routing is None:
        return None
    rule = BoundRule(op.rule(*operands), [spec.shape for spec in operands], [tuple(result.shape)])
    solution = routing.solve(rule, operands)
    return None if solution is None else (routing, solution)


def _steps(
    op: Op, index: int, given: Spec, wanted: Spec, operand: OperandMove | None, reuses: bool
) -> list[Callable[[Tensor], Tensor]]:
    """The steps that prepare an operand. With `reuses`, later ops can use what they move."""
    source, target = given.layout, wanted.layout
    if reuses and source.is_partial and target is source.reduced():
        steps: list[Callable[[Tensor], Tensor]] = [functools.partial(summed, op.name, operand)]
        if wanted.dtype is not given.dtype:
            steps.append(preparation(op.name, given.with_layout(target), wanted.dtype, target))
        return steps
    step = preparation(op.name, given, wanted.dtype, target, operand)
    is_kept = source.is_partial or (index in op.keeps_gathered and _gathers(source, target))
    if reuses and is_kept and not only_slices(given, target):
        return [functools.partial(moved_once, step)]
    return [step]


def _gathers(source: Layout, target: Layout) -> bool:
    return any(old is not B and new is B for old, new in zip(source.sbp, target.sbp, strict=False))


def _operand_move(
    rule: BoundRule | None, index: int, count: int, given: Spec, wanted: Spec
) -> OperandMove | None:
    """The facts with which a trace explains why operand `index` of `count` tensors moves."""
    if rule is None or given.layout is wanted.layout:
        return None
    if count == 1:
        return OperandMove(None, False, given.gather_axis)
    usable = {signature.operands[index] for signature in rule.signatures()}
    return OperandMove(index, usable.issuperset(given.computed.layout.sbp), given.gather_axis)


def _spec_of(op: Op, operand: Spec | type) -> Spec | None:
    if isinstance(operand, Spec):
        return operand
    if operand is type(None) or issubclass(operand, Opaque):
        return None
    kind = dtypes.kind_of_number(operand)
    if kind is None:
        found = type_name(operand, "Convert it with flow.tensor.")
        raise TypeError(f"{op.name}: expected a tensor or a number, not {found}")
    return NUMBER_SPECS[kind]


def _apply_casts(op: Op, specs: Sequence[Spec | None]) -> tuple[list[Spec | None], list[Any]]:
    """The specs after the op's own casts, and the dtype that it asked for each operand."""
    asked = op.cast(*specs)
    targets = [asked] * len(specs) if asked is None or isinstance(asked, DType) else list(asked)
    cast = [
        spec if spec is None or spec.is_number or dtype is None else spec.with_dtype(dtype)
        for spec, dtype in zip(specs, targets, strict=True)
    ]
    return cast, targets


def common_layout(op: str, specs: Sequence[Spec]) -> Layout:
    """Return the layout of one of `specs`. Raises unless all share a device or a placement."""
    if not specs:
        raise TypeError(f"{op}: at least one argument must be a tensor.")
    if all(spec.layout.placement is None for spec in specs):
        # A 0-d tensor on the host goes with tensors on any device, as a number does.
        specs = [spec for spec in specs if spec.ndim or spec.layout is not HOST] or specs
    common = specs[0].layout
    for spec in specs[1:]:
        other = spec.layout
        if (common.placement is None) != (other.placement is None):
            raise RuntimeError(
                f"{op}: local and global tensors cannot be mixed: {specs[0]} and {spec}.\n"
                "Convert the local one with .to_global(placement=..., sbp=...), or the global one "
                "with .to_local()."
            )
        if common.placement and other.placement and common.placement != other.placement:
            raise RuntimeError(
                f"{op}: the inputs are on different placements: {common.placement._describe()} and "
                f"{other.placement._describe()}.\nMove one of them with .to_global(placement=...)."
            )
        if common.device != other.device:
            raise RuntimeError(
                f"{op}: the inputs are on different devices: {common.device} and {other.device}.\n"
                "Move one of them with .to(device)."
            )
    return common
