"""The ops of `linear_cross_entropy`, which compute the logits a chunk of samples at a time.

Each takes the layer's input, its weight of shape (classes, features) and its optional bias, and
then the labels and the optional class weights. On each chunk it runs the kernels of the ops that
`linear` and `cross_entropy` would run, so it rounds where they round and uses their tuned kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.plans import plan_cache
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.dispatch.plan import Plan
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.layout import local_layout
from distrt._layout.rule import Factors, Rule
from distrt._layout.spec import Spec, make_spec
from distrt._ops.losses.labels import label_bounds
from distrt._ops.losses.logits import CrossEntropy, CrossEntropyBackward, CrossEntropyBlocks
from distrt._ops.products.contraction import Contract, Terms
from distrt._ops.products.linear import Linear, linear
from distrt._ops.reductions.blockwise import Parts
from distrt._ops.reductions.sums import Sum

#: Whether the input, the weight and the bias need a gradient.
Needs = tuple[bool, ...]

#: By device type: the most logits in a chunk, and a number of samples that is allowed even if it
#: exceeds that. Each chunk reads the whole weight and adds to its whole gradient, so small chunks
#: are slow.
CHUNK_LIMITS = {"cpu": (1 << 22, 512), "cuda": (1 << 26, 1024)}
#: Chunk sizes are multiples of this, so that each chunk is aligned for a GPU's widest loads.
_ROW_MULTIPLE = 8
#: The factors of the five operands. "n" is the samples and "c" is the classes.
_OPERANDS: Sequence[Factors] = (["n", None], ["c", None], ["c"], ["n"], [None])


def rows_per_chunk(device_type: str, rows: int, classes: int) -> int:
    """The size that cuts `rows` samples into the fewest chunks, of about equal size."""
    most_logits, most_rows = CHUNK_LIMITS[device_type]
    count = -(-rows // max(most_rows, most_logits // max(classes, 1)))
    return _ROW_MULTIPLE * max(1, -(-rows // (_ROW_MULTIPLE * max(count, 1))))


def _is_transposed(weight: Spec) -> bool:
    """Whether the classes are the weight's innermost dimension in memory."""
    return weight.strides[0] == 1 and not weight.is_contiguous


class Chunked(Op):
    """Base class of the chunked ops."""

    computes = False
    #: The dtype of the matrix products. It is an attribute because backward runs without autocast.
    dtype: DType
    ignore_index: int
    smoothing: float
    #: The samples in a chunk, if the caller has chosen that.
    chunk_rows: int | None

    def cast(self, *operands: Spec | None) -> Sequence[DType | None]:
        return [*[self.dtype] * 3, None, dtypes.widened(self.dtype), *[None] * (len(operands) - 5)]

    def bounds(self, x: Spec, weight: Spec, *_: Spec | None) -> Sequence[Bounds]:
        return label_bounds(3, weight.shape[0], self.ignore_index)

    @property
    def gradients(self) -> Needs:
        """Which gradients are among the outputs."""
        return getattr(self, "needs", (False, False, False))

    def chunk_shape(self, ctx: KernelContext) -> tuple[int, int]:
        """The shape of the largest chunk of logits on this rank."""
        x, weight = ctx.operands[:2]
        assert x and weight and x.local_shape is not None and weight.local_shape is not None
        rows, classes = math.prod(x.local_shape[:-1]), weight.local_shape[0]
        size = self.chunk_rows or rows_per_chunk(ctx.backend.device.type, rows, classes)
        return min(rows, size), classes

    def scratch_bytes(self, ctx: KernelContext) -> int:
        """About the memory that the kernel takes beyond its operands and results."""
        x, weight = ctx.operands[:2]
        assert x and weight and x.local_shape is not None and weight.local_shape is not None
        rows, classes = self.chunk_shape(ctx)
        logits, weights = rows * classes, math.prod(weight.local_shape)
        elements = logits * (2 if isinstance(self, LinearCrossEntropyBackward) else 1)
        if self.gradients[1] and (rows < math.prod(x.local_shape[:-1]) or self.dtype._is_half):
            elements += weights
        # The host multiplies float32 copies of half precision.
        is_widened = ctx.backend.on_host and self.dtype._is_half
        return elements * self.dtype.itemsize + 4 * (logits + weights) * is_widened

    def _gradient_results(self, x: Spec, weight: Spec) -> list[Result]:
        """The gradients' shapes. Half precision gives float32: they are sums yet to be scaled."""
        wide, classes = dtypes.widened(self.dtype), weight.shape[0]
        steps = (1, classes) if _is_transposed(weight) else None
        results = Result(x.shape, wide), Result(weight.shape, wide, steps), Result((classes,), wide)
        return [result for result, needed in zip(results, self.gradients, strict=True) if needed]

    def _gradient_factors(self, classes: str | None) -> list[Factors]:
        factors: Sequence[Factors] = ["n", None], [classes, None], [classes]
        return [each for each, needed in zip(factors, self.gradients, strict=True) if needed]

    def _differentiable_gradients(
        self, grad: Tensor, operands: Sequence[Any], needs: Sequence[bool]
    ) -> Gradients:
        """The gradients in tensor ops, for second derivatives. This does hold all the logits."""
        *layer, labels, class_weights = operands
        cast: list[Any] = [t if t is None else convert(self.name, t, self.dtype) for t in layer]
        x, weight, bias = cast
        loss = CrossEntropy(dim=1, ignore_index=self.ignore_index, smoothing=self.smoothing)
        wide = loss.differentiable_gradient(grad, linear(x, weight, bias), labels, class_weights)
        of_logits = convert(self.name, wide, self.dtype)
        of_x = of_logits @ weight if needs[0] else None
        return of_x, of_logits.T @ x if needs[1] else None, of_logits, None, None


class LinearCrossEntropy(Chunked):
    """The outputs of `CrossEntropy`, for classes that are not split."""

    def infer(self, x: Spec, weight: Spec, bias: Any, labels: Spec, _: Any) -> Sequence[Result]:
        return [Result(labels.shape, dtypes.widened(self.dtype))] * 3

    def rule(self, *operands: Spec | None) -> Rule:
        return Rule(_with_whole_classes(_OPERANDS), [["n"]] * 3)

    def kernel(
        self,
        ctx: KernelContext,
        x: Array,
        weight: Array,
        bias: Array,
        labels: Array,
        class_weights: Array,
    ) -> Sequence[Array]:
        layer = _Layer(self, ctx, x, weight, bias, labels)
        outputs = layer.per_sample(3)
        for rows, kernels in layer.chunks():
            found = kernels.loss(layer.logits(rows, kernels), layer.labels[rows], class_weights)
            _store(outputs, rows, found)
        return _shaped(outputs, ctx.outputs)

    def grads(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weights: Tensor | None,
        rest: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        operands = x, weight, bias, labels, class_weights
        grad = convert(self.name, grad, layout=rest[0]._spec.layout)
        if state.grad_enabled:
            return self._differentiable_gradients(grad, operands, needs)
        options = vars(self) | {"needs": tuple(needs[:3])}
        found = iter(apply(LinearCrossEntropyBackward, *operands, grad, *rest, **options))
        return [next(found) if needed else None for needed in needs]


class LinearCrossEntropyBlocks(Chunked):
    """The outputs of `CrossEntropyBlocks`, for classes that are split."""

    parts: Parts

    def infer(self, x: Spec, weight: Spec, bias: Any, labels: Spec, _: Any) -> Sequence[Result]:
        return [Result((*labels.shape, math.prod(self.parts)), dtypes.widened(self.dtype))] * 4

    def rule(self, *operands: Spec | None) -> Rule:
        return Rule(_OPERANDS, [["n", "c"]] * 4, cut_as={"c": self.parts})

    def held_parts(self, ctx: KernelContext) -> Parts:
        """How this rank's classes are cut into blocks. By the rule it has one block, or all."""
        weight = ctx.operands[1]
        assert weight is not None
        return (1,) if weight.layout.parts(0) else self.parts

    def kernel(
        self,
        ctx: KernelContext,
        x: Array,
        weight: Array,
        bias: Array,
        labels: Array,
        class_weights: Array,
    ) -> Sequence[Array]:
        layer = _Layer(self, ctx, x, weight, bias, labels)
        outputs = layer.per_sample(4, math.prod(self.held_parts(ctx)))
        for rows, kernels in layer.chunks():
            found = kernels.blocks(layer.logits(rows, kernels), layer.labels[rows], class_weights)
            _store(outputs, rows, found)
        return _shaped(outputs, ctx.outputs)


class LinearCrossEntropyBackward(Chunked):
    """The gradients that are needed, from each sample's `grad`. It computes the logits again."""

    needs: Needs

    def infer(self, x: Spec, weight: Spec, *_: Spec | None) -> Sequence[Result]:
        return self._gradient_results(x, weight)

    def rule(self, *operands: Spec | None) -> Rule:
        return Rule([*_OPERANDS, ["n"], ["n"], ["n"]], self._gradient_factors("c"))

    def bounds(self, *operands: Spec | None) -> Sequence[Bounds]:
        return ()

    def kernel(
        self,
        ctx: KernelContext,
        x: Array,
        weight: Array,
        bias: Array,
        labels: Array,
        class_weights: Array,
        *per_sample: Array,
    ) -> Any:
        layer = _Layer(self, ctx, x, weight, bias, labels)
        grad, peak, total = (each.reshape(labels.size) for each in per_sample)
        for rows, kernels in layer.chunks():
            others = layer.labels[rows], class_weights, peak[rows], total[rows]
            layer.backward(
                rows, kernels, kernels.backward(grad[rows], layer.logits(rows, kernels), *others)
            )
        results = _shaped(layer.gradients(), ctx.outputs)
        return results if len(results) > 1 else results[0]


class LinearCrossEntropyWithGradients(Chunked):
    """The sum of the losses, each sample's loss, and the needed gradients of that sum.

    Backward then only scales those gradients, so the logits are computed once. The kernel needs
    whole classes, and `split_classes.py` makes the same outputs where they are split.
    """

    needs: Needs

    def infer(self, x: Spec, weight: Spec, bias: Any, labels: Spec, _: Any) -> Sequence[Result]:
        wide = dtypes.widened(self.dtype)
        return [Result((), wide), Result(labels.shape, wide), *self._gradient_results(x, weight)]

    def rule(self, *operands: Spec | None) -> Rule:
        outputs = [[], ["n"], *self._gradient_factors(None)]
        return Rule(_with_whole_classes(_OPERANDS), outputs)

    def kernel(
        self,
        ctx: KernelContext,
        x: Array,
        weight: Array,
        bias: Array,
        labels: Array,
        class_weights: Array,
    ) -> Sequence[Array]:
        layer = _Layer(self, ctx, x, weight, bias, labels)
        (losses,) = layer.per_sample(1)
        for rows, kernels in layer.chunks():
            losses[rows], _, _, of_logits = kernels.loss_with_gradient(
                layer.logits(rows, kernels), layer.labels[rows], class_weights
            )
            layer.backward(rows, kernels, of_logits)
            # Free it now, so that the next chunk's logits can reuse the memory.
            del of_logits
        return [losses.sum(), *_shaped([losses, *layer.gradients()], ctx.outputs[1:])]

    def grads(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weights: Tensor | None,
        rest: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        if state.grad_enabled:
            operands = x, weight, bias, labels, class_weights
            return self._differentiable_gradients(grad.expand(labels.shape), operands, needs)
        grad, found = convert(self.name, grad, layout=grad._spec.layout.reduced()), iter(rest[1:])
        return [next(found) * grad if needed else None for needed in needs]


def can_compute_gradients_early(dtype: DType) -> bool:
    """Whether gradients in `dtype` can be computed during the forward pass.

    In float16 they cannot. They stay in range only with the loss scale, which arrives in backward.
    """
    return dtype is not dtypes.float16


def _with_whole_classes(operands: Sequence[Factors]) -> list[Factors]:
    return [[None if factor == "c" else factor for factor in each] for each in operands]


def _store(outputs: Sequence[Array], rows: slice, values: Sequence[Array]) -> None:
    for output, value in zip(outputs, values, strict=True):
        output[rows] = value


def _shaped(arrays: Sequence[Array], specs: Sequence[Spec]) -> list[Array]:
    return [array.reshape(spec.local_shape) for array, spec in zip(arrays, specs, strict=True)]


class _Kernels:
    """The kernels for chunks of one size. Each is built when it is first needed."""

    def __init__(self, op: Chunked, ctx: KernelContext, rows: int) -> None:
        _, weight, bias, labels, class_weights = ctx.operands[:5]
        assert weight and labels and weight.local_shape is not None
        self._op, self._ctx, self._is_transposed = op, ctx, _is_transposed(weight)
        classes, features = weight.local_shape
        here, wide = local_layout(ctx.backend.device), dtypes.widened(op.dtype)
        self._x = make_spec((rows, features), op.dtype, here)
        self._weight = make_spec((classes, features), op.dtype, here)
        self._bias = bias and make_spec((classes,), op.dtype, here)
        self._logits = make_spec((rows, classes), op.dtype, here)
        self._per_sample = make_spec((rows,), wide, here)
        self._loss_operands = [
            self._logits,
            make_spec((rows,), labels.dtype, here),
            class_weights and make_spec(class_weights.shape, wide, here),
        ]
        self._options: dict[str, Any] = {
            "dim": 1,
            "ignore_index": op.ignore_index,
            "smoothing": op.smoothing,
            "window": (ctx.held(1, 0).start, weight.shape[0]),
        }

    @functools.cached_property
    def logits(self) -> Kernel:
        return _kernel(Linear(), self._x, self._weight, self._bias)

    @functools.cached_property
    def loss(self) -> Kernel:
        return _kernel(CrossEntropy(**self._options), *self._loss_operands)

    @functools.cached_property
    def loss_with_gradient(self) -> Kernel:
        return _kernel(CrossEntropy(**self._options, with_gradient=True), *self._loss_operands)

    @functools.cached_property
    def blocks(self) -> Kernel:
        assert isinstance(self._op, LinearCrossEntropyBlocks)
        op = CrossEntropyBlocks(**self._options, parts=self._op.held_parts(self._ctx))
        return _kernel(op, *self._loss_operands)

    @functools.cached_property
    def backward(self) -> Kernel:
        op, each = CrossEntropyBackward(**self._options), self._per_sample
        return _kernel(op, each, *self._loss_operands, each, each)

    @functools.cached_property
    def of_x(self) -> Kernel:
        return _kernel(Contract(labels=Terms("nc", "cf", "nf")), self._logits, self._weight, None)

    @functools.cached_property
    def of_weight(self) -> Kernel:
        """The weight's gradient kernel. It gives the transpose if the weight is transposed."""
        terms = Terms("nc", "nf", "fc" if self._is_transposed else "cf")
        return _kernel(Contract(labels=terms), self._logits, self._x, None)

    @functools.cached_property
    def of_bias(self) -> Kernel:
        return _kernel(Sum(dims=(0,), keepdim=False), self._logits)


_kernels = plan_cache(256)(_Kernels)


def _kernel(op: Op, *operands: Spec | None) -> Kernel:
    task = Plan(op, (), [spec or type(None) for spec in operands]).task
    assert task is not None
    return task.run


class _Layer:
    """The linear layer during one call of a kernel: its chunks, and the sums of its gradients."""

    def __init__(
        self,
        op: Chunked,
        ctx: KernelContext,
        x: Array,
        weight: Array,
        bias: Array | None,
        labels: Array,
    ) -> None:
        self._op, self._ctx, spec = op, ctx, ctx.operands[1]
        assert spec is not None
        # Replicas may hold equal values in different memory orders, which would round differently.
        compact, self._is_transposed = ctx.xp.ascontiguousarray, _is_transposed(spec)
        self._x = compact(x).reshape(labels.size, x.shape[-1])
        self._weight = compact(weight.T).T if self._is_transposed else compact(weight)
        self._bias, self.labels = bias, labels.reshape(labels.size)
        self._of_x = ctx.xp.empty(self._x.shape, ctx.dtype) if op.gradients[0] else None
        self._of_weight: Array = None
        self._of_bias: Array = None

    def per_sample(self, count: int, *trailing: int) -> list[Array]:
        """New arrays for `count` outputs, with the samples in one dimension."""
        shape = (self.labels.size, *trailing)
        return [self._ctx.xp.empty(shape, self._ctx.dtype) for _ in range(count)]

    def chunks(self) -> Iterator[tuple[slice, _Kernels]]:
        """Each chunk's rows and kernels. An empty shard is one empty chunk, for zero gradients."""
        count, size = self.labels.size, max(self._op.chunk_shape(self._ctx)[0], 1)
        for start in range(0, max(count, 1), size):
            stop = min(start + size, count)
            yield slice(start, stop), _kernels(self._op, self._ctx, stop - start)

    def logits(self, rows: slice, kernels: _Kernels) -> Array:
        return kernels.logits(self._x[rows], self._weight, self._bias)

    def backward(self, rows: slice, kernels: _Kernels, of_logits: Array) -> None:
        """Backpropagate a chunk's logit gradients through the linear layer."""
        if self._of_x is not None:
            self._ctx.backend.assign(self._of_x[rows], kernels.of_x(of_logits, self._weight, None))
        if self._op.gradients[1]:
            addend = kernels.of_weight(of_logits, self._x[rows], None)
            self._of_weight = self._added(self._of_weight, addend)
        if self._op.gradients[2]:
            self._of_bias = self._added(self._of_bias, kernels.of_bias(of_logits))

    def _added(self, total: Array | None, addend: Array) -> Array:
        if total is not None:
            total += addend
            return total
        is_wide = addend.dtype == self._ctx.dtype
        return addend if is_wide else self._ctx.backend.cast(addend, dtypes.float32)

    def gradients(self) -> list[Array]:
        of_weight = self._of_weight
        if of_weight is not None and self._is_transposed:
            of_weight = of_weight.T
        return [each for each in (self._of_x, of_weight, self._of_bias) if each is not None]
