"""Recording a model's step once, and replaying it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._core import trees
from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._graph.gradients import Gradients
from distrt._graph.micro_batches import cut_batch, join_outputs
from distrt._graph.recording import Recording
from distrt._layout import dtypes
from distrt._layout.device import DEVICE_TYPES
from distrt._layout.dtypes import DType
from distrt._ops.creating.filled import filled
from distrt.nn._module import Module

if TYPE_CHECKING:
    from distrt.amp import GradScaler
    from distrt.optim import Optimizer
    from distrt.optim.lr_scheduler import LRScheduler

__all__ = ["Graph", "GraphConfig"]

#: The recording that has gone unused for longest makes way beyond this many.
_MOST_RECORDINGS = 64


class GraphConfig:
    """A graph's `config`. A change applies from the next call on."""

    def __init__(self) -> None:
        self._low_precision: DType | None = None
        self._accumulation_steps = 1

    def enable_amp(self, mode: bool = True, *, dtype: DType = dtypes.float16) -> None:
        """Run `build` under autocast to `dtype`, on every device type."""
        if not dtypes.checked("enable_amp", dtype)._is_half:
            raise ValueError(f"enable_amp: dtype must be float16 or bfloat16, not {dtype}.")
        self._low_precision = dtype if mode else None

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Have `build` see each call's batch in `value` pieces, and step once for all of them.

        The gradients are averaged, weighted by rows, and the outputs are joined: a scalar loss
        returns with the shape `(value,)`.
        """
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise ValueError(f"set_gradient_accumulation_steps: {value!r} is no positive integer.")
        self._accumulation_steps = value


class _Entry(NamedTuple):
    recording: Recording
    #: The modules' parameters and buffers when it was made.
    members: list[Tensor]


class Graph:
    """A computation that is recorded once per signature of its inputs, and then replayed.

    A subclass assigns its modules and defines `build`. For training, `build` calls `backward()`,
    and each call of the graph steps the optimizers once. Python's own work in `build` happens only
    when it is recorded.

    >>> class Train(flow.nn.Graph):
    ...     def __init__(self, model):
    ...         super().__init__()
    ...         self.model = model
    ...         self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
    ...
    ...     def build(self, x):
    ...         loss = self.model(x).square().mean()
    ...         loss.backward()
    ...         return loss
    >>> step, x = Train(flow.nn.Linear(3, 1)), flow.ones(4, 3)
    >>> step(x).item() > step(x).item()
    True
    """

    def __init__(self) -> None:
        self.config = GraphConfig()
        self._optimizers: dict[Optimizer, LRScheduler | None] = {}
        self._scaler: GradScaler | None = None
        self._entries: dict[Hashable, _Entry] = {}

    def _build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'{type(self).__name__} does not define "build".')

    #: The computation. It takes and returns tensors, also inside lists, tuples and dicts.
    build: Callable[..., Any] = _build

    def add_optimizer(self, optim: Optimizer, lr_sch: LRScheduler | None = None) -> None:
        """Step `optim`, and then its schedule, at the end of each call."""
        if not hasattr(optim, "param_groups"):
            raise TypeError(f"add_optimizer: expected an optimizer, not {type(optim).__name__}.")
        if lr_sch is not None and lr_sch.optimizer is not optim:
            raise ValueError("add_optimizer: the schedule belongs to another optimizer.")
        if optim in self._optimizers:
            raise ValueError("add_optimizer: this optimizer has already been added.")
        self._optimizers[optim] = lr_sch
        self._entries.clear()

    def set_grad_scaler(self, grad_scaler: GradScaler) -> None:
        """Scale the loss and unscale the gradients, and skip the steps that overflow."""
        if not hasattr(grad_scaler, "unscale_"):
            raise TypeError(f"set_grad_scaler: {type(grad_scaler).__name__} is no GradScaler.")
        self._scaler = grad_scaler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "_entries" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        if state.recorder is not None:
            raise RuntimeError("nn.Graph: a graph cannot be called inside another's build.")
        tensors, skeleton = trees.flatten((args, kwargs))
        batches = cut_batch(tensors, self.config._accumulation_steps if self._optimizers else 1)
        recordings = [self._recording(skeleton, inputs) for inputs, _ in batches]
        scaler = self._scaler if self._optimizers else None

        with override(grad_enabled=False, autocast=(), default_layout=None):
            self._clear_gradients()
            gradients, endings = Gradients(), []
            for recording, (inputs, share) in zip(recordings, batches, strict=True):
                weights = [filled(spec, share) for spec in recording.weights]
                if scaler is not None:
                    weights = scaler.scale(weights)
                is_last = len(endings) == len(batches) - 1
                endings.append(recording.begin(inputs, weights, gradients, is_last))
            gradients.finish()
            if scaler is not None:
                for optimizer in self._optimizers:
                    scaler.unscale_(optimizer)
            returned = join_outputs([end() for end in endings])
            self._step(scaler)
        return returned

    def _clear_gradients(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def _step(self, scaler: GradScaler | None) -> None:
        for optimizer, schedule in self._optimizers.items():
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
            if schedule is not None:
                schedule.step()
        if scaler is not None:
            scaler.update()
        self._clear_gradients()

    def _named_modules(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def _modules(self) -> Iterator[Module]:
        for value in vars(self).values():
            held = value.values() if isinstance(value, dict) else value
            for root in held if isinstance(value, list | tuple | dict) else [value]:
                if isinstance(root, Module):
                    yield from root.modules()

    def _members(self) -> list[Tensor]:
        groups = (g for module in self._modules() for g in (module._parameters, module._buffers))
        return [tensor for group in groups for tensor in group.values() if tensor is not None]

    def _recording(self, skeleton: Any, inputs: list[Tensor]) -> Recording:
        low = self.config._low_precision
        modes = {
            "autocast": tuple((on, low) for on in DEVICE_TYPES) if low else state.autocast,
            "grad_enabled": state.grad_enabled or bool(self._optimizers),
            "default_layout": state.default_layout,
        }
        weighs_seeds = bool(self._optimizers) and (
            self._scaler is not None or self.config._accumulation_steps > 1
        )
        key = (
            trees.frozen(skeleton),
            tuple((tensor._spec.contiguous(), tensor.requires_grad) for tensor in inputs),
            tuple(module.training for module in self._modules()),
            tuple(modes.values()),
            weighs_seeds,
        )
        try:
            hash(key)
        except TypeError as error:
            raise TypeError(
                f"nn.Graph: an argument is a tensor or a hashable value, but one is not: {error}."
            ) from None
        entry, members = self._entries.pop(key, None), self._members()
        if entry is None or not (_same(entry.members, members) and entry.recording.is_current()):
            with override(**modes):
                build = functools.partial(self._run_build, skeleton)
                entry = _Entry(Recording(build, inputs, weighs_seeds), self._members())
            if self._optimizers and not entry.recording.has_backward:
                raise RuntimeError("nn.Graph: with an optimizer, build must call backward().")
        self._entries[key] = entry
        if len(self._entries) > _MOST_RECORDINGS:
            del self._entries[next(iter(self._entries))]
        return entry.recording

    def _run_build(self, skeleton: Any, inputs: list[Tensor]) -> Any:
        buffers = [(m, name, b) for m in self._modules() for name, b in m._buffers.items()]
        args, kwargs = trees.unflatten(skeleton, inputs)
        returned = self.build(*args, **kwargs)
        replaced = [each for each in buffers if each[2] is not None and _is_replaced(*each)]
        for module, name, buffer in replaced:
            # A replay cannot assign attributes, so it writes the new values into the old buffer.
            new = module._buffers[name]
            module._buffers[name] = buffer
            if new is None or (new.shape, new.dtype) != (buffer.shape, buffer.dtype):
                raise RuntimeError(
                    f"nn.Graph: build changes the shape or dtype of the buffer {name!r} of "
                    f"{type(module).__name__}, which a replay cannot do."
                )
            with override(grad_enabled=False):
                buffer.copy_(new)
        return returned

    def _parts(self) -> dict[str, Any]:
        """What has state, by its name in the state dict."""
        parts: dict[str, Any] = self._named_modules()
        for number, (optimizer, schedule) in enumerate(self._optimizers.items()):
            parts |= {f"optimizer.{number}": optimizer, f"schedule.{number}": schedule}
        parts["scaler.0"] = self._scaler
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        """The state dicts of its modules by attribute, and of its optimizers, schedules, scaler."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parts = self._parts()
        if parts.keys() != state_dict.keys():
            raise RuntimeError(
                f"load_state_dict: the graph has {list(parts)}, and the dict {list(state_dict)}."
            )
        for name, part in parts.items():
            part.load_state_dict(state_dict[name])

    def __getstate__(self) -> dict[str, Any]:
        # A copy has parameters of its own, so it records afresh.
        return vars(self) | {"_entries": {}}

    def __repr__(self) -> str:
        """The instructions that this rank ran in the latest call, one per line."""
        if not vars(self).get("_entries"):
            return f"{type(self).__name__}(not recorded yet)"
        lines = next(reversed(self._entries.values())).recording.listing()
        return "\n  ".join([f"{type(self).__name__}:", *lines])


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def _is_replaced(module: Module, name: str, buffer: Tensor) -> bool:
    return module._buffers[name] is not buffer
