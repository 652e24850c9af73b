"""Records a rank's values: those of the script's calls, their gradients, and each step's.

It reads this rank's shards as they are, so it never communicates. On several ranks it records
global tensors and DDP's parameters and gradients. On one rank it records local tensors too, since a
script may make its tensors global, or wrap its model in DDP, only if there are several ranks.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import ml_dtypes

from distrt._backends import Array
from distrt._core.autograd.tape import Leaf
from distrt._core.optimizers import OptimizerBase
from distrt._core.random import default_generator
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor
from distrt._core.trace.calls import Call, Site
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.sbp import B
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt._ops import metadata
from distrt._verification.records import Kind, Label, Record, Writer
from distrt._verification.sketches import Sketch, sketch
from distrt._verification.steps import Steps
from distrt._verification.tensors import Histories, History, find, state_of
from distrt.nn import Module, Parameter

_TENSOR_FILE = inspect.getfile(Tensor.__hash__)
#: The calls by which Python gets a tensor's values.
_READS = {"item", "tolist", "numpy", "array", "float", "int", "index", "bool"}
#: The key of the observer's hooks among a node's.
_HOOK = object()


class _Use(NamedTuple):
    """A tensor among a call's arguments or results."""

    role: Hashable
    tensor: Tensor
    #: Its `state_of` when it was found.
    state: Hashable


class _GradientHook:
    """Records a tensor's gradient."""

    def __init__(self, record: Callable[[Tensor, tuple[Site, ...]], None]) -> None:
        self._record = record
        #: The calls whose backward passes the gradient through the user's own code.
        self.suspects: dict[Site, None] = {}

    def __call__(self, grad: Tensor) -> None:
        self._record(grad, tuple(reversed(self.suspects)))


class Observer:
    """Listens to the script's calls and to its optimizers."""

    def __init__(self, writer: Writer, steps: Steps) -> None:
        self._writer, self._steps = writer, steps
        self._histories = Histories()
        #: The site of the innermost call that is running.
        self._site = Site("", 0, "")
        #: The outermost running call that has a module, whose members need no second look inside.
        self._module_call: Call | None = None
        self._epsilon = 0.0
        self._has_read = False

    # Calls

    def began(self, call: Call) -> Callable[[Any], None] | None:
        is_getter = call.filename == _TENSOR_FILE and len(call.arguments) == 1
        if is_getter or call.filename == metadata.__file__ or state.is_recomputing or world.is_fake:
            return None
        outer, self._site = self._site, call.site
        # A module has no members until its constructor has run.
        operands = self._uses(call, call.arguments, with_members=call.function != "__init__")
        self._has_read |= call.site.op in _READS
        for use in operands:
            # In a graph, operands are results that have been recorded, or are never written.
            if not state.executor.is_dry_run:
                self._record_use(Kind.OPERAND, call, use)
            self._watch_gradient(call.site, use)

        def ended(result: Any) -> None:
            self._ended(call, operands, result)
            self._site = outer
            if self._module_call is call:
                self._module_call = None

        return ended

    def _ended(self, call: Call, operands: list[_Use], result: Any) -> None:
        written = [use for use in operands if state_of(use.tensor) != use.state]
        for use in written:
            self._histories.note_write(use.tensor, call.site)
        made = call.arguments.get("self") if call.function == "__init__" else result
        results = self._uses(call, made, with_members=True)
        if any(use.tensor.grad_fn is not None for use in results):
            self._steps.forward_op_ran()

        is_module = hasattr(type(call.arguments.get("self")), "named_parameters")
        if (call.runs_user_code and not is_module) or any(use.tensor.is_local for use in results):
            for use in operands:
                if hook := _hook_of(use.tensor):
                    hook.suspects[call.site] = None
        returned = {id(use.tensor) for use in results}
        results += [
            use._replace(role=("written", use.role))
            for use in written
            if id(use.tensor) not in returned
        ]
        for use in results:
            self._record_use(Kind.RESULT, call, use, operands)
            self._watch_gradient(call.site, use._replace(role=("result", use.role)))

    def _uses(self, call: Call, value: Any, *, with_members: bool) -> list[_Use]:
        """The tensors in `value`, and the parameters and buffers of its modules."""
        is_special = call.function.startswith("__") and call.function not in (
            "__call__",
            "__init__",
        )
        with_members &= not is_special and self._module_call in (None, call)
        uses, site = list[_Use](), call.site
        for number, found in enumerate(find(value)):
            if isinstance(found, OptimizerBase):
                self._steps.add_optimizer(found)
            elif isinstance(found, Parameter):
                uses.append(_Use(self._histories.identify(found, site).identity, found, None))
            elif isinstance(found, Tensor):
                uses.append(_Use(number, found, None))
            elif with_members:
                self._module_call = call
                uses += [
                    _Use(self._histories.identify(member, site, name).identity, member, None)
                    for name, member in _members(found)
                ]
        return [use._replace(state=state_of(use.tensor)) for use in uses]

    def _record_use(
        self, kind: Kind, call: Call, use: _Use, operands: list[_Use] | None = None
    ) -> None:
        tensor, site = use.tensor, call.site
        history = self._histories.of(tensor, site)
        if isinstance(tensor._node, Leaf) and history.state_at_gradient not in (
            None,
            history.state,
        ):
            history.state_at_gradient = None
            self._steps.leaf_written()
        if not _is_compared(tensor):
            return
        view = tensor._view
        if view is not None and view.is_stale and not view.aliases_base:
            # Its shard is out of date, and taking it again could communicate.
            return
        noun = "the result" if kind is Kind.RESULT else "an operand"
        description = _name(history) if history.identity else f"{noun} of {site.op}"
        label = Label(kind, site, use.role, description)
        if operands is None:
            label = label._replace(sources=(history.origin,))
        elif not operands:
            label = label._replace(is_input=not self._has_read and not call.runs_user_code)
        elif not tensor.dtype.is_floating_point:
            label = label._replace(settings=_settings(call, operands))
        self._record(label, tensor, history)

    # Gradients

    def _watch_gradient(self, site: Site, use: _Use) -> None:
        tensor, node = use.tensor, use.tensor._node
        if node is None:
            return
        history = self._histories.of(tensor, site)
        if tensor.is_global:
            if _hook_of(tensor) is None:
                record = functools.partial(self._gradient, history, site, use.role)
                node.hooks_of(tensor._output)[_HOOK] = _GradientHook(record)
        elif isinstance(node, Leaf) and _HOOK not in node.after_accumulation:
            node.after_accumulation[_HOOK] = functools.partial(self._accumulated, history)

    def _gradient(
        self, history: History, site: Site, role: Hashable, grad: Tensor, suspects: tuple[Site, ...]
    ) -> None:
        history.state_at_gradient = history.state
        self._steps.gradient_computed()
        if history.identity is None:
            name = f"a value from {history.origin.op} at {_place(history.origin)}"
        else:
            site, role, name = self._site, history.identity, _name(history)
        sources = (*suspects, self._site)
        self._record(Label(Kind.GRADIENT, site, role, f"the gradient of {name}", sources), grad)

    def _accumulated(self, history: History) -> None:
        history.state_at_gradient = history.state
        self._steps.gradient_computed()
        tensor = history.reference()
        if tensor is None or tensor.grad is None or not history.identity:
            return
        reducer = tensor._leaf and tensor._leaf.reducer
        if _is_compared(tensor) and not (reducer and tensor._leaf in reducer.unsynced):
            description = f"the gradient of {_name(history)}"
            label = Label(Kind.ACCUMULATED, self._site, history.identity, description)
            self._record(label, tensor.grad)

    # Steps

    def before_step(self, optimizer: OptimizerBase, args: object, kwargs: object) -> None:
        for parameter, history in self._parameters(optimizer):
            if (grad := parameter.grad) is not None:
                description = f"the gradient of {_name(history)}, before the optimizer's step"
                sources = (self._histories.of(grad, self._site).origin,)
                role = ("gradient", history.identity)
                self._record(Label(Kind.GRADIENT, self._site, role, description, sources), grad)

    def after_step(self, optimizer: OptimizerBase, args: object, kwargs: object) -> None:
        for parameter, history in self._parameters(optimizer):
            description = f"{_name(history)}, after the optimizer's step"
            role = ("stepped", history.identity)
            self._record(Label(Kind.RESULT, self._site, role, description), parameter)
        self._steps.optimizer_stepped(optimizer)

    def _parameters(self, optimizer: OptimizerBase) -> Iterator[tuple[Tensor, History]]:
        for found in find(getattr(optimizer, "param_groups", ())):
            if isinstance(found, Tensor):
                history = self._histories.identify(found, self._site)
                if _is_compared(found):
                    yield found, history

    # Records

    def _record(self, label: Label, tensor: Tensor, history: History | None = None) -> None:
        spec = tensor._spec
        if spec.layout.is_partial and spec.dtype is dtypes.bool_:
            # Its addends are combined with "or", which sketches cannot do.
            return
        used = [spec.dtype, *(dtype for _, dtype in state.autocast)]
        self._epsilon = max(self._epsilon, *map(_epsilon_of, used))
        if state.executor.is_dry_run:
            # The sketch becomes an instruction, which each replay runs.
            replay = functools.partial(self._replay, label, spec)
            perform(Task("sketch", replay, Effect.ALWAYS), tensor._data)
        elif history is None:
            self._write(label, spec, _sketch_of(spec, tensor._data))
        else:
            history.sketch = history.sketch or _sketch_of(spec, tensor._data)
            self._write(label, spec, history.sketch)

    def _replay(self, label: Label, spec: Spec, shard: Array) -> None:
        if not state.executor.is_dry_run:
            self._write(label, spec, _sketch_of(spec, shard))

    def _write(self, label: Label, spec: Spec, taken: Sketch | None) -> None:
        layout = spec.layout
        replica: Hashable = world.rank
        if layout.placement is not None and taken is not None:
            coordinate = layout.placement._coordinates[world.rank]
            replica = tuple(
                i for i, entry in zip(coordinate, layout.sbp, strict=True) if entry is B
            )
        self._writer.write(
            Record(
                label,
                self._steps.current,
                tuple(spec.shape),
                spec.dtype._name,
                str(layout),
                layout.placement is not None,
                layout.is_partial,
                self._epsilon,
                replica,
                taken,
            )
        )


def _sketch_of(spec: Spec, shard: Array) -> Sketch | None:
    return None if spec.box is None else sketch(shard, spec.box)


def _is_compared(tensor: Tensor) -> bool:
    is_replicated = tensor._leaf is not None and tensor._leaf.reducer is not None
    return tensor.is_global or is_replicated or world.size == 1


def _members(module: Module) -> Iterator[tuple[str, Tensor]]:
    for name, member in (*module.named_parameters(), *module.named_buffers()):
        if not member.is_meta:
            yield f"{type(module._unwrapped()).__name__}.{name}", member


def _hook_of(tensor: Tensor) -> Any:
    hooks = tensor._node and tensor._node.hooks
    return hooks.get(tensor._output, {}).get(_HOOK) if hooks else None


def _name(history: History) -> str:
    assert history.identity is not None
    return history.name or f"a parameter from {_place(history.identity[0])}"


def _place(site: Site) -> str:
    return f"{site.filename}:{site.lineno}"


def _settings(call: Call, operands: list[_Use]) -> str | None:
    """See `Label.settings`."""
    tensors = [use.tensor for use in operands]
    if call.runs_user_code or any(tensor.is_local for tensor in tensors):
        return None
    if not any(tensor.dtype.is_floating_point for tensor in tensors):
        return None
    return repr((_plain(call.arguments), default_generator._state.global_seed))


def _plain(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return [_plain(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else None


@functools.cache
def _epsilon_of(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype._numpy).eps) if dtype.is_floating_point else 0.0
