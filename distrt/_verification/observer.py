"""Records a rank's values: those of the script's calls, their gradients, and each step's.

It reads this rank's shards as they are, so it never communicates. On several ranks it records
global tensors and DDP's parameters and gradients. On one rank it records local tensors too, since a
script may make its tensors global, or wrap its model in DDP, only if there are several ranks.
"""

from __future__ import annotations

import functools
import inspect
import os
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distrt._backends import Array
from distrt._core.autograd.tape import Leaf
from distrt._core.optimizers import OptimizerBase
from distrt._core.random import Generator, default_generator
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor
from distrt._core.trace.calls import Call, Site
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.layout import HOST
from distrt._layout.sbp import B
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world
from distrt._ops import creation, interop, metadata
from distrt._ops.creation.limits import finfo
from distrt._verification.records import Kind, Label, Record
from distrt._verification.sketches import Sketch, sketch
from distrt._verification.steps import Steps
from distrt._verification.tensors import Histories, History, find, members, place, state_of
from distrt.nn import Module, Parameter

_TENSOR_FILE = inspect.getfile(Tensor.__hash__)
#: The files of the functions that make tensors from Python's data and from seeds.
_MAKE_TENSORS = (os.path.dirname(creation.__file__), interop.__file__)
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


@dataclass
class _Running:
    """A call that has begun."""

    call: Call
    #: Whether a module is among its arguments or those of an outer call. The module's parameters
    #: and buffers are operands of the outermost such call only.
    has_module: bool = False
    operands: list[_Use] = field(default_factory=list)
    #: Whether it has run code of the user's that handles tensors.
    runs_user_code: bool = False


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

    def __init__(self, write: Callable[[Record], None], steps: Steps) -> None:
        self._emit, self._steps = write, steps
        self._histories = Histories()
        self._running = [_Running(Call(Site("", 0, ""), "", "", []))]
        self._epsilon = 0.0
        self._has_read = False

    @property
    def _site(self) -> Site:
        return self._running[-1].call.site

    # Calls

    def began(self, call: Call) -> Callable[[Any], None] | None:
        is_getter = call.filename == _TENSOR_FILE and len(call.arguments) == 1
        if is_getter or call.filename == metadata.__file__ or state.is_recomputing:
            return None
        outer = self._running[-1]
        running = _Running(call, outer.has_module)
        running.operands = self._uses(running, call.arguments)
        outer.runs_user_code |= bool(running.operands)
        self._running.append(running)
        self._has_read |= call.function.strip("_") in _READS
        for use in running.operands:
            history = self._histories.of(use.tensor, call.site)
            # A graph's operands are its inputs and its earlier results, which have been recorded.
            if not state.executor.is_dry_run:
                label = self._label(Kind.OPERAND, use, history, "an operand")
                label = label._replace(sources=(history.origin,), made_at=history.made_at)
                self._record_use(label, use.tensor, history)
            self._watch_gradient(use.role, use.tensor, history)
        return self._ended

    def _ended(self, result: Any) -> None:
        running = self._running[-1]
        call, operands = running.call, running.operands
        written = [use for use in operands if state_of(use.tensor) != use.state]
        for use in written:
            self._histories.note_write(use.tensor, call.site)
        results = self._uses(running, call.arguments[:1] if call.function == "__init__" else result)
        if any(use.tensor.grad_fn is not None for use in results):
            self._steps.forward_op_ran()

        is_module = any(hasattr(type(each), "named_parameters") for each in call.arguments[:1])
        is_custom = running.runs_user_code and not is_module
        if is_custom or any(use.tensor.is_local for use in results):
            for hook in filter(None, (_hook_of(use.tensor) for use in operands)):
                hook.suspects[call.site] = None
        returned = {id(use.tensor) for use in results}
        written = [use for use in written if id(use.tensor) not in returned]
        for use in results + [use._replace(role=("written", use.role)) for use in written]:
            history = self._histories.of(use.tensor, call.site)
            self._record_use(self._result_label(running, use, history), use.tensor, history)
            self._watch_gradient(("result", use.role), use.tensor, history)
        self._running.pop()

    def _uses(self, running: _Running, value: Any) -> list[_Use]:
        """The tensors in `value`, and the parameters and buffers of its modules."""
        site, function = running.call.site, running.call.function
        outer = self._running[-2 if self._running[-1] is running else -1]
        is_special = function.startswith("__") and function not in ("__call__", "__init__")
        tensors: list[tuple[Hashable, Tensor]] = []
        for number, found in enumerate(find(value)):
            if isinstance(found, OptimizerBase):
                self._steps.add_optimizer(found)
            elif isinstance(found, Parameter):
                tensors.append((self._histories.identify(found, site).identity, found))
            elif isinstance(found, Tensor):
                tensors.append((number, found))
            elif isinstance(found, Module) and not (outer.has_module or is_special):
                running.has_module = True
                for name, member in members(found):
                    tensors.append((self._histories.identify(member, site, name).identity, member))
        return [_Use(role, tensor, state_of(tensor)) for role, tensor in tensors]

    def _label(self, kind: Kind, use: _Use, history: History, noun: str) -> Label:
        site = self._site
        return Label(kind, site, use.role, history.member_name or f"{noun} of {site.op}")

    def _result_label(self, running: _Running, use: _Use, history: History) -> Label:
        label = self._label(Kind.RESULT, use, history, "the result")
        operands = [each.tensor for each in running.operands]
        is_discrete = not use.tensor.dtype.is_floating_point and any(
            tensor.dtype.is_floating_point for tensor in operands
        )
        # The script can read a mask through the shape of what it selects.
        self._has_read |= is_discrete
        if local := [tensor for tensor in operands if tensor.is_local]:
            origin = self._histories.of(local[0], label.site).origin
            return label._replace(sources=(label.site, origin))
        if is_discrete and not running.runs_user_code:
            settings = _plain([running.call.arguments, default_generator])
            return label._replace(settings=repr(settings))
        is_made = not operands and running.call.filename.startswith(_MAKE_TENSORS)
        return label._replace(is_input=is_made and not self._has_read)

    def _record_use(self, label: Label, tensor: Tensor, history: History) -> None:
        if history.state_at_gradient not in (None, history.state):
            history.state_at_gradient = None
            self._steps.leaf_written()
        # A stale view's shard may be out of date, and taking the view again could communicate.
        view = tensor._view
        if _is_compared(tensor) and (view is None or view.aliases_base or not view.is_stale):
            self._record(label, tensor, history)

    # Gradients

    def _watch_gradient(self, role: Hashable, tensor: Tensor, history: History) -> None:
        node = tensor._node
        if node is not None and tensor.is_global and _hook_of(tensor) is None:
            record = functools.partial(self._gradient, history, self._site, role)
            node.hooks_of(tensor._output)[_HOOK] = _GradientHook(record)
        if isinstance(node, Leaf) and _HOOK not in node.after_accumulation:
            node.after_accumulation[_HOOK] = functools.partial(self._accumulated, history)

    def _gradient(
        self, history: History, site: Site, role: Hashable, grad: Tensor, suspects: tuple[Site, ...]
    ) -> None:
        if history.identity is not None:
            site, role = self._site, history.identity
        origin = history.origin
        name = history.member_name or f"the result of {origin.op} at {place(origin)}"
        sources = (*suspects, self._site)
        self._record(Label(Kind.GRADIENT, site, role, f"the gradient of {name}", sources), grad)

    def _accumulated(self, history: History) -> None:
        leaf = history.reference()
        if leaf is None or leaf.grad is None:
            return
        history.state_at_gradient = state_of(leaf)
        self._steps.gradient_computed()
        self._histories.of(leaf.grad, self._site)
        reducer = leaf._leaf and leaf._leaf.reducer
        is_averaged = not (reducer and leaf._leaf in reducer.unsynced)
        if leaf.is_local and history.identity and _is_compared(leaf) and is_averaged:
            description = f"the gradient of {history.member_name}"
            self._record(
                Label(Kind.ACCUMULATED, self._site, history.identity, description), leaf.grad
            )

    # Steps

    def before_step(self, optimizer: OptimizerBase, args: object, kwargs: object) -> None:
        for parameter, history in self._parameters(_groups_of(optimizer)):
            if (grad := parameter.grad) is not None:
                description = f"the gradient of {history.member_name}, before the optimizer's step"
                sources = (self._histories.of(grad, self._site).origin,)
                role = ("gradient", history.identity)
                self._record(Label(Kind.GRADIENT, self._site, role, description, sources), grad)

    def after_step(self, optimizer: OptimizerBase, args: object, kwargs: object) -> None:
        for parameter, history in self._parameters(_groups_of(optimizer)):
            description = f"{history.member_name}, after the optimizer's step"
            role = ("stepped", history.identity)
            self._record(Label(Kind.RESULT, self._site, role, description), parameter)
        self._record_learning_rates(optimizer)
        self._steps.optimizer_stepped(optimizer)

    def _record_learning_rates(self, optimizer: OptimizerBase) -> None:
        """Under autocast, a whole step can be smaller than a parameter's tolerance."""
        for group in _groups_of(optimizer):
            _, history = next(self._parameters(group), (None, None))
            if history is not None and isinstance(group.get("lr"), float):
                description = f"the learning rate of {history.member_name}"
                label = Label(Kind.RESULT, self._site, ("lr", history.identity), description)
                spec = make_spec((), dtypes.float64, HOST)
                self._write(label, spec, sketch(np.array(group["lr"]), ()))

    def _parameters(self, groups: object) -> Iterator[tuple[Tensor, History]]:
        for found in find(groups):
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
        self._emit(
            Record(
                label,
                self._steps.current,
                tuple(spec.shape),
                spec.dtype._name,
                str(layout),
                layout.placement is not None,
                layout.is_partial,
                self._epsilon,
                _epsilon_of(spec.dtype),
                replica,
                taken,
            )
        )


def _sketch_of(spec: Spec, shard: Array) -> Sketch | None:
    # A fake rank that the script forks inherits the gradients' hooks, but has no values.
    return None if spec.box is None or world.is_fake else sketch(shard, spec.box)


def _groups_of(optimizer: OptimizerBase) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])


def _is_compared(tensor: Tensor) -> bool:
    is_replicated = tensor._leaf is not None and tensor._leaf.reducer is not None
    return tensor.is_global or is_replicated or world.size == 1


def _hook_of(tensor: Tensor) -> Any:
    hooks = tensor._node and tensor._node.hooks
    return hooks.get(tensor._output, {}).get(_HOOK) if hooks else None


def _plain(value: Any) -> Any:
    """The numbers, the strings, NumPy's arrays and the states of the generators in `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Generator):
        return value._state.global_seed, value._state.global_draws
    if isinstance(value, dict | list | tuple):
        return [_plain(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else None


@functools.cache
def _epsilon_of(dtype: DType) -> float:
    return finfo(dtype).eps if dtype.is_floating_point else 0.0
