"""`Function`, with which a user writes the forward and the backward of an op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distrt._core.autograd.grad_layout import check_gradient
from distrt._core.autograd.hooks import claimed
from distrt._core.autograd.tape import (
    Edge,
    Gradients,
    Node,
    already_released,
    check_unchanged,
    edge_to,
    version_of,
)
from distrt._core.dispatch.dispatcher import apply
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, alias, storage_of
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.mutation import write
from distrt._core.tensor.views import refresh
from distrt._layout.spec import Spec, make_spec
from distrt._ops.creation.filled import Full

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """Carries values from `forward` to `backward`. Any other attribute may be set on it too."""

    #: Whether each argument of `forward` needs a gradient.
    needs_input_grad: tuple[bool, ...]

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._saved: tuple[Tensor | None, ...] | None = None
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors until backward has run, and detect writes to them in the meantime."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward: only tensors can be saved, not {type(tensor).__name__}. "
                    "Set other values as attributes of ctx."
                )
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise RuntimeError("saved_tensors can be read only while backward runs.")
        return self._saved

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` wrote in place, and returns."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare the outputs that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether `backward` gets zeros, rather than None, for an output that was not used."""
        self._materializes = value


class Function:
    """Subclass this with static methods `forward` and `backward`, and call `apply`.

    Both may use local or global tensors. `forward` takes `ctx` first, unless the class also defines
    `setup_context(ctx, inputs, output)`. `backward` runs in the same `global_mode` as `forward`.

    >>> class Double(flow.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x * 2
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return grad * 2
    >>> x = flow.ones(2, requires_grad=True)
    >>> Double.apply(x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 2.0]
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A Function must define forward.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError("Define setup_context, or give forward a ctx argument.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A Function must define backward to be differentiated.")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        edges = [
            edge_to(refresh(arg)) if state.grad_enabled and isinstance(arg, Tensor) else None
            for arg in args
        ]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        with override(grad_enabled=False):
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(ctx, *args)
            else:
                returned = cls.forward(*args)
                cls.setup_context(ctx, args, returned)
        if not any(edges):
            return returned
        values = returned if isinstance(returned, tuple) else (returned,)
        outputs = _FunctionNode(cls, ctx, args, edges, values).attach(args, values)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _among(value: object, tensors: Sequence[object]) -> bool:
    return any(value is tensor for tensor in tensors)


class _FunctionNode(Node):
    """The tape's node for one call to `Function.apply`."""

    __slots__ = ("_ctx", "_default_layout", "_function", "_operand_specs", "_saved")

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        edges: Sequence[Edge | None],
        values: Sequence[Any],
    ) -> None:
        specs: list[Any] = [value._spec if isinstance(value, Tensor) else None for value in values]
        super().__init__(edges, specs)
        self._function, self._ctx = function, ctx
        self._default_layout = state.default_layout
        self._operand_specs = [arg._spec if isinstance(arg, Tensor) else None for arg in args]
        #: Each saved tensor, its version, and its number if it is an output.
        self._saved: list[tuple[Tensor, int, int | None] | None] | None = None

    def attach(self, args: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Return the outputs with this node as their history, and save the tensors for backward."""
        ctx = self._ctx
        outputs = list(values)
        numbers = {}
        inputs = [storage_of(arg).memory for arg in args if isinstance(arg, Tensor)]
        for number, value in enumerate(values):
            if not isinstance(value, Tensor):
                continue
            outputs[number] = output = alias(refresh(value))
            is_dirty = _among(value, ctx._dirty)
            if not is_dirty and any(memory is storage_of(output).memory for memory in inputs):
                # The output aliases an input. A write to it would change that input unknown to the
                # input's history.
                outputs[number] = output = convert(self.name(), output, copy=True)
            if value.dtype.is_floating_point and not _among(value, ctx._constant):
                output._node, output._output = self, number
                if is_dirty or value._node is None:
                    numbers[id(value)] = number
                if is_dirty:
                    outputs[number] = write(self.name(), value, output, replaces=False)
        self._saved = [
            # An output is saved without its history, which is this node and would make a cycle.
            None
            if tensor is None
            else (
                alias(tensor) if id(tensor) in numbers else tensor,
                version_of(tensor),
                numbers.get(id(tensor)),
            )
            for tensor in ctx._to_save
        ]
        ctx._to_save = ctx._dirty = ctx._constant = ()
        return outputs

    def name(self) -> str:
        return self._function.__name__

    def _unpack(self, tensor: Tensor, version: int, number: int | None) -> Tensor:
        check_unchanged(self.name(), tensor, version)
        if number is not None:
            tensor = alias(tensor)
            tensor._node, tensor._output = self, number
        return tensor

    def backward(self, gradients: Gradients) -> Gradients:
        while self.restore:
            self.restore()
        ctx, name = self._ctx, self.name()
        if self._saved is None:
            raise already_released(name)
        grads = [
            self._incoming(grad, spec) for grad, spec in zip(gradients, self.specs, strict=True)
        ]
        ctx._saved = tuple(entry and self._unpack(*entry) for entry in self._saved)
        try:
            with override(default_layout=self._default_layout):
                returned = self._function.backward(ctx, *grads)
        finally:
            ctx._saved = None

        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        count = len(self.edges)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise RuntimeError(
                f"{name}.backward returned {len(results)} gradients, but forward took {count} "
                "arguments. Return one for each, None where there is none."
            )
        for result, edge, spec in zip(results, self.edges, self._operand_specs, strict=False):
            if result is not None and edge is not None and spec is not None:
                check_gradient(f"{name}.backward", result, spec, may_be_broadcast=True)
                claimed(result)
        return results[:count]

    def _incoming(self, grad: Tensor | None, spec: Spec | None) -> Tensor | None:
        """A gradient in its output's own layout, so that `backward` may work on the shards."""
        if spec is None or (grad is None and not self._ctx._materializes):
            return None
        layout = spec.layout.reduced()
        if grad is None:
            return apply(Full, 0, spec=make_spec(spec.shape, spec.dtype, layout))
        return claimed(convert("backward", grad, layout=layout))

    def saved_tensors(self) -> Sequence[tuple[Tensor, int]]:
        return [entry[:2] for entry in self._saved or () if entry]

    def take_saved(self, twin: _FunctionNode) -> None:
        self._saved = twin._saved

    def release(self) -> None:
        if self._saved:
            self._saved = None


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `Function.backward` that is not itself differentiable.

    Running it with `create_graph=True` then raises, and does not give wrong second derivatives.

    >>> @flow.autograd.function.once_differentiable
    ... def backward(ctx, grad):
    ...     return flow.tensor(grad.numpy() * 2)
    """

    @functools.wraps(backward)
    def run(*args: Any) -> Any:
        if state.grad_enabled:
            raise RuntimeError(
                f"{backward.__qualname__} is marked once_differentiable, so it cannot run with "
                "create_graph=True."
            )
        return backward(*args)

    return run
