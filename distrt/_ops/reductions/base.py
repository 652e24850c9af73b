"""The base class of the reductions, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from distrt._core.autograd.tape import (
    Gradients,
    Node,
    already_released,
    check_unchanged,
    edge_to,
    version_of,
)
from distrt._core.dispatch.op import Op
from distrt._core.dispatch.reuse import summed
from distrt._core.state import state
from distrt._core.tensor import Tensor, alias
from distrt._core.tensor.conversion import convert
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import Dims, flag, normalize_dim, normalize_dims, tensor_argument


class Reduction(Op):
    """Base class of the ops that reduce the dimensions `dims`."""

    dims: tuple[int, ...]
    keepdim: bool

    def kept(self, ndim: int) -> list[int | None]:
        """For each dimension of the result, the operand's dimension, or None if it is reduced."""
        dims = [None if dim in self.dims else dim for dim in range(ndim)]
        keepdim = flag(self.name, "keepdim", self.keepdim)
        return [dim for dim in dims if keepdim or dim is not None]

    def reduced_shape(self, x: Spec) -> list[int]:
        return [1 if dim is None else x.shape[dim] for dim in self.kept(x.ndim)]


def reduced_dims(op: str, input: Tensor, dim: Dims) -> tuple[int, ...]:
    return normalize_dims(op, dim, tensor_argument(op, input)._spec.ndim)


def reduce_partial(op: str, input: Tensor, dtype: DType | None = None) -> Tensor:
    """Reduce the partial sums of `input` once, so that each step of a composite op need not."""
    return convert(op, summed(op, None, input) if input._spec.layout.is_partial else input, dtype)


def in_dtype(op: str, input: Tensor, dtype: DType | None) -> Tensor:
    """`input` cast to a user's `dtype=`, if there is one."""
    return input if dtype is None else convert(op, input, dtype)


def require_floats(op: str, input: Tensor) -> None:
    if not input._spec.dtype.is_floating_point:
        raise RuntimeError(
            f"{op}: the input must be floating point, not {input.dtype}. Convert it with .float()."
        )


def one_dim(op: str, input: Tensor, dim: int) -> tuple[int, ...]:
    """`(dim,)` counted from the front, or nothing for a 0-d tensor."""
    ndim = tensor_argument(op, input)._spec.ndim
    return (normalize_dim(op, dim, ndim),)[:ndim]


class _SavingNode(Node):
    """The autograd node of `with_gradient`: a formula, and the tensors saved for it."""

    __slots__ = ("_formula", "_name", "_saved")

    def __init__(
        self,
        name: str,
        input: Tensor,
        out: Spec,
        formula: Callable[..., Tensor],
        saved: Sequence[Tensor],
    ) -> None:
        super().__init__((edge_to(input),), (out,))
        self._name = name
        self._formula = formula
        self._saved: list[tuple[Tensor, int]] | None = [(t, version_of(t)) for t in saved]

    def name(self) -> str:
        return self._name

    def backward(self, gradients: Gradients) -> Gradients:
        if self._saved is None:
            raise already_released(self._name)
        for tensor, version in self._saved:
            check_unchanged(self._name, tensor, version)
        return (self._formula(gradients[0], *[tensor for tensor, _ in self._saved]),)

    def release(self) -> None:
        if self._saved:
            self._saved = None


def with_gradient(
    op: str, input: Tensor, out: Tensor, formula: Callable[..., Tensor], *saved: Tensor
) -> Tensor:
    """Record `formula(grad, *saved)` as the backward of `out`, computed from `input` off the tape.

    This is for results that take one step within each shard and one across the shards.
    Differentiating the two steps separately would make ties and zeros count differently on each
    layout.
    """
    if input._node is not None and state.grad_enabled:
        # Save an alias of the result, which itself refers to the node and would make a cycle.
        kept = [alias(out) if tensor is out else tensor for tensor in saved]
        out._node = _SavingNode(op, input, out._spec, formula, kept)
    return out
