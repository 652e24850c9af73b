"""Pipeline parallelism in eager mode.

All ranks walk through the work of all stages, in the order of `_layout.schedule`. A rank outside a
stage's placement computes nothing for it, and so runs ahead to its own work. The autograd graph is
cut wherever a tensor moves to another stage, so that each stage's backward pass can run on its own.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from distrt._core.autograd.engine import gradients_to, leaf_gradients, run_backward
from distrt._core.autograd.grad_layout import conform_grad
from distrt._core.autograd.tape import Edge, LambdaNode, Leaf, edge_to
from distrt._core.distributed import zero
from distrt._core.distributed.buckets import Buckets
from distrt._core.state import override, state
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, alias, pytree
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.views import refresh
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.boxes import nested_pieces
from distrt._layout.layout import Layout
from distrt._layout.sbp import B
from distrt._layout.schedule import Action, Work, one_forward_one_backward, schedule_for
from distrt._ops.arguments import checked_count
from distrt.nn._containers import ModuleList
from distrt.nn._module import Module
from distrt.nn.parallel._batch_loss import BatchLoss
from distrt.nn.parallel._draws import OrderedDraws
from distrt.nn.parallel._stages import (
    BETWEEN_STAGES,
    Stage,
    check_copies_unwritten,
    checks_deferred,
    locate_stages,
    move_to_first_users,
)

if TYPE_CHECKING:
    from distrt.amp import GradScaler

LossFunction = Callable[[Any, Any], Any]
#: Where the autograd graph was cut: maps the leaf after each cut to the edge before it.
Cuts = dict[Leaf, Edge]
#: The gradients from which a backward pass starts.
Seeds = list[tuple[Edge, Tensor]]


class Pipeline(Module):
    """Trains a chain of modules on different ranks, with several micro-batches in flight.

    All ranks construct it, since a parameter that stages share is moved to the first of them. Call
    `step` to train, and the pipeline itself to run the stages in turn on a whole batch.

    Args:
        stages: Modules that are already on their placements, in order. Each passes the next a
            tensor, or a tuple, list or dict of tensors. A tuple is unpacked if the next `forward`
            takes that many arguments.
        loss_fn: `loss_fn(output, target)` returns a micro-batch's mean loss, which is weighted by
            its rows, or by the labels that count if it is a mean such as `cross_entropy`'s times a
            number. It may return a pair (sum, count) instead, and the batch's loss is then the
            total of the sums over the total of the counts.
        micro_batches: The number of pieces that `step` cuts a batch into.
        interleave: Whether stages whose placements repeat in a cycle, as in 0, 1, 0, 1, follow the
            interleaved schedule, which leaves the ranks idle for less of a step. Forward passes
            then overlap, so a stage must pass everything to later ones through its result.

    Raises:
        TypeError: A stage is not a module, or `loss_fn` is not callable.
        ValueError: `stages` is empty, or `micro_batches` is less than 1.

    Example:
        >>> here = flow.placement("cpu", [0])
        >>> stages = [flow.distribute(flow.nn.Linear(2, 2), here) for _ in range(3)]
        >>> pipeline = flow.nn.parallel.Pipeline(stages, flow.nn.MSELoss(), micro_batches=4)
        >>> x = flow.ones(6, 2, placement=here, sbp=flow.sbp.broadcast)
        >>> pipeline.step(x, -x).shape, stages[0].weight.grad.shape
        (distrt.Size([]), distrt.Size([2, 2]))
    """

    interleave = False

    @explicit_transfers(BETWEEN_STAGES, "Pipeline")
    def __init__(
        self,
        stages: Iterable[Module],
        loss_fn: LossFunction,
        micro_batches: int,
        *,
        interleave: bool = False,
    ) -> None:
        super().__init__()
        modules = list(stages) if isinstance(stages, Iterable) else None
        if modules is None or not all(isinstance(module, Module) for module in modules):
            raise TypeError(f"Pipeline: stages must be a sequence of modules, not {stages!r}.")
        if not modules:
            raise ValueError("Pipeline: stages is empty. Pass at least one module.")
        if not callable(loss_fn):
            raise TypeError(f"Pipeline: loss_fn must be callable, not {loss_fn!r}.")
        self.stages = ModuleList(modules)
        self.loss_fn = loss_fn
        self.micro_batches = checked_count("Pipeline", "micro_batches", micro_batches)
        self.interleave = interleave
        move_to_first_users("Pipeline", modules)

    @explicit_transfers(BETWEEN_STAGES, "Pipeline")
    def step(self, x: Any, target: Any, *, scaler: GradScaler | None = None) -> Tensor:
        """Run forward and backward on a batch, and add to each `.grad`. All ranks call it.

        Under `no_grad` it only computes the loss. It does not step an optimizer.

        Args:
            x: The first stage's input. Its tensors may have any layout, and are cut into
                micro-batches along their first dimension.
            target: The second argument of `loss_fn`, which is cut in the same way.
            scaler: If given, the gradients are those of `scaler.scale(loss)`.

        Returns:
            The batch's loss, unscaled. A global one is broadcast on all ranks.

        Raises:
            ValueError: The tensors in `x` and `target` have no rows, or different numbers of rows.
            TypeError: `loss_fn` returns neither a floating point tensor nor a pair.
            RuntimeError: The loss does not require grad outside `no_grad`, or a stage writes to a
                parameter or buffer that it shares with a stage on another placement.
        """
        refuse_while_recording("Pipeline.step", "runs its own schedule", "Use set_stage instead.")
        if scaler is not None and not callable(getattr(scaler, "scale", None)):
            raise TypeError(f"Pipeline.step: scaler must be a GradScaler, not {scaler!r}.")
        step = _Step(locate_stages(list(self.stages)), self.loss_fn, scaler, _rows(x, target))
        count = checked_count("Pipeline", "micro_batches", self.micro_batches)
        return step.run(x, target, count, self.interleave)

    def forward(self, x: Any) -> Any:
        """Run the stages in turn on all of `x`. The result is on the last stage's placement."""
        stages = locate_stages(list(self.stages))
        for stage in stages:
            stage.make_copies(functools.partial(convert, "Pipeline"))
            with stage.using_copies():
                x = _call(stage.module, stage.receive("Pipeline", x))
        check_copies_unwritten("Pipeline", stages)
        return x

    def extra_repr(self) -> str:
        return f"micro_batches={self.micro_batches}"


def _rows(x: Any, target: Any) -> int:
    shapes = [tensor._spec.shape for tensor in pytree.flatten((x, target))[0]]
    lengths = {shape[0] for shape in shapes if shape}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "Pipeline.step: the input and the target need tensors that all have the same number "
            f"of rows, at least 1, but their shapes are {shapes}."
        )
    return lengths.pop()


def _call(module: Module, value: Any) -> Any:
    if type(value) is tuple:
        try:
            inspect.signature(module.forward).bind(*value)
        except TypeError:
            pass
        else:
            return module(*value)
    return module(value)


class _GradientSums:
    """Adds up each leaf's gradients where they are, so that the total is reduced only once."""

    def __init__(self) -> None:
        self.totals: dict[Leaf, Tensor] = {}
        self._buckets = Buckets(self._keep)

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        if not zero.shards_gradient(leaf):
            self._keep(leaf, grad)
        else:
            # ZeRO shards this gradient so that no rank has to hold all of it.
            self._buckets.add(leaf, grad)

    def _keep(self, leaf: Leaf, grad: Tensor) -> None:
        self.totals[leaf] = self.totals[leaf] + grad if leaf in self.totals else grad

    def finish(self) -> None:
        buckets, self._buckets = self._buckets, Buckets(self._keep)
        buckets.finish()

    def pass_back(self, cuts: Cuts) -> Seeds:
        """Move the gradients that have reached `cuts` to where those tensors came from."""
        return [
            ((node, output), conform_grad(self.totals.pop(leaf), node.specs[output]))
            for leaf, (node, output) in cuts.items()
            if leaf in self.totals
        ]

    def correct(self, correction: Callable[[Tensor], Tensor]) -> None:
        for leaf, total in self.totals.items():
            self.totals[leaf] = correction(total)

    def deliver(self) -> None:
        sink = leaf_gradients()
        for leaf in list(self.totals):
            sink.add(leaf, self.totals.pop(leaf))
        sink.finish()


class _Step:
    """The state of one call of `Pipeline.step`. No `.grad` changes until the very end."""

    def __init__(
        self, stages: Sequence[Stage], loss_fn: LossFunction, scaler: GradScaler | None, rows: int
    ) -> None:
        self._stages, self._loss_fn, self._scaler, self._rows = stages, loss_fn, scaler, rows
        self._trains = state.grad_enabled
        constants = list(loss_fn.buffers()) if isinstance(loss_fn, Module) else []
        is_global = any(stage.home and stage.home.placement for stage in stages)
        self._loss, self._sums = BatchLoss(rows, constants, is_global), _GradientSums()
        #: The cuts that all micro-batches share: after the batch and after shared parameters.
        self._step_cuts: Cuts = {}
        #: By micro-batch: the output of its latest forward pass, until its next pass takes it.
        #: After the last stage that is the loss to differentiate.
        self._activations: dict[int, Any] = {}
        self._draws = OrderedDraws()
        #: By stage and micro-batch: the cuts after its outputs, and later those outputs' gradients.
        self._cuts: dict[tuple[int, int], Cuts] = {}
        self._seeds: dict[tuple[int, int], Seeds] = {}

    def run(self, x: Any, target: Any, count: int, interleave: bool) -> Tensor:
        for stage in self._stages:
            stage.make_copies(functools.partial(_moved, cuts=self._step_cuts))
        pieces = nested_pieces(self._rows, [min(count, self._rows)])
        inputs = self._micro_batches(x, self._stages[0], pieces)
        targets = self._micro_batches(target, self._stages[-1], pieces)

        with checks_deferred(self._stages), gradients_to(self._sums):
            for work, stage_number, batch in self._schedule(len(pieces), interleave):
                rows = len(pieces[batch])
                if work is Work.FORWARD:
                    self._forward(stage_number, batch, rows, inputs, targets)
                elif work is Work.SEND:
                    self._send(stage_number, batch, rows)
                elif self._trains and work is Work.RECEIVE:
                    self._receive(stage_number, batch)
                elif self._trains:
                    self._backward(stage_number, batch)
        check_copies_unwritten("Pipeline", self._stages)
        with override(grad_enabled=False, autocast=(), default_layout=None):
            loss = self._loss.value()
            if self._trains:
                self._finish_gradients()
            return loss

    def _schedule(self, count: int, interleave: bool) -> Iterable[Action]:
        stages = self._stages
        plain = list(one_forward_one_backward(len(stages), count))
        # Interleaving would change the order in which stages update a buffer that they share.
        shared = (each for stage in stages for each in stage.shared)
        if not interleave or any(each.name in each.owner._buffers for each in shared):
            return plain
        schedule = schedule_for([stage.home and stage.home.placement for stage in stages], count)
        return plain if schedule == plain else self._draws.reordered(schedule, count)

    def _micro_batches(self, batch: Any, stage: Stage, pieces: Sequence[range]) -> Iterator[Any]:
        """Moves the batch to its stage now, so that taking a micro-batch later moves nothing."""
        tensors, skeleton = pytree.flatten(batch)
        layouts = [stage.input_layout(tensor, self._rows) for tensor in tensors]
        wholes = [
            _moved(tensor, to.with_sbp([B if s._dim == 0 else s for s in to.sbp]), self._step_cuts)
            for tensor, to in zip(tensors, layouts, strict=True)
        ]

        def take(rows: range) -> Any:
            parts = [whole[rows.start : rows.stop] if whole.ndim else whole for whole in wholes]
            copies = [
                convert("Pipeline", part, layout=layout, copy=True)
                for part, layout in zip(parts, layouts, strict=True)
            ]
            return pytree.unflatten(skeleton, copies)

        return map(take, pieces)

    def _forward(
        self, number: int, batch: int, rows: int, inputs: Iterator[Any], targets: Iterator[Any]
    ) -> None:
        stage = self._stages[number]

        def run() -> Any:
            return _call(stage.module, self._activations.pop(batch) if number else next(inputs))

        with stage.using_copies(), self._draws.of(batch):
            if stage is not self._stages[-1]:
                self._activations[batch] = run()
                return
            objective = self._loss.add(lambda: self._loss_fn(run(), next(targets)), rows)
        if self._trains:
            self._activations[batch] = objective

    def _send(self, number: int, batch: int, rows: int) -> None:
        receiver = self._stages[number + 1]
        cuts = self._cuts[number, batch] = {}

        def send(tensor: Tensor) -> Tensor:
            moved = _moved(tensor, receiver.input_layout(tensor, rows), cuts)
            if moved._node is not None:
                # It must not be a leaf itself, since the stage may write to it.
                moved._node = LambdaNode("Pipeline", (edge_to(moved),), moved._spec, lambda g: (g,))
            return moved

        self._activations[batch] = pytree.map_tensors(self._activations[batch], send)

    def _receive(self, number: int, batch: int) -> None:
        with override(grad_enabled=False, autocast=(), default_layout=None, in_backward=True):
            self._seeds[number, batch] = self._sums.pass_back(self._cuts.pop((number, batch)))

    def _backward(self, number: int, batch: int) -> None:
        with self._stages[number].using_copies():
            if number < len(self._stages) - 1:
                _propagate(self._seeds.pop((number, batch)))
                return
            objective = self._activations.pop(batch)
            if not objective.requires_grad:
                raise RuntimeError(
                    "Pipeline.step: the loss does not require grad. To evaluate, call it under "
                    "flow.no_grad()."
                )
            (objective if self._scaler is None else self._scaler.scale(objective)).backward()

    def _finish_gradients(self) -> None:
        correction = self._loss.correction()
        with override(in_backward=True):
            if correction is not None:
                self._sums.correct(correction)
            with gradients_to(self._sums):
                _propagate(self._sums.pass_back(self._step_cuts))
            self._sums.deliver()


def _propagate(seeds: Seeds) -> None:
    if seeds:
        run_backward(seeds, retain_graph=False, create_graph=False)


def _moved(tensor: Tensor, layout: Layout, cuts: Cuts) -> Tensor:
    """Move `tensor` to `layout`, cut the autograd graph there, and add the cut to `cuts`."""
    edge = edge_to(refresh(tensor))
    with override(grad_enabled=False):
        moved = convert("Pipeline", tensor, layout=layout)
    if moved is tensor:
        moved = alias(tensor)
    if edge is not None and state.grad_enabled:
        moved._node = leaf = Leaf(moved._spec)
        cuts[leaf] = edge
    return moved
