"""cuBLASLt epilogues: in a graph, the op after a matrix product runs in the product's kernel.

The product is not rounded before that work, so a result can differ from eager mode's by one
rounding. If the library has no algorithm for a combination, its ops run one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distrt._backends.base import Array, Kernel, Stage
from distrt._backends.cuda import cublaslt
from distrt._backends.cuda.copies import packed
from distrt._backends.cuda.switches import is_tuned
from distrt._backends.cuda.tuned import matmul
from distrt._layout import dtypes

#: GELU's input must have rows of a multiple of this many elements, to be saved or read.
_AUX_MULTIPLE = 8


class _Epilogue(NamedTuple):
    """What the library is to do after the product."""

    #: cuBLASLt's name for it, apart from the bias.
    flags: int = 0
    #: Which operand of the second stage is added to the product, if one is.
    addend: int | None = None


def _add(product: Stage, add: Stage) -> _Epilogue | None:
    other = add.ctx.operands[1 - add.link]
    if other is None or other.is_number or not other.is_contiguous:
        return None
    return _Epilogue(addend=1 - add.link) if _is_uniform(add) and not product.is_kept else None


def _relu(product: Stage, relu: Stage) -> _Epilogue | None:
    return None if product.is_kept else _Epilogue(cublaslt.CUBLASLT_EPILOGUE_RELU)


def _gelu(product: Stage, gelu: Stage) -> _Epilogue | None:
    if not _is_the_librarys_gelu(product, gelu):
        return None
    saves = product.is_kept
    return _Epilogue(
        cublaslt.CUBLASLT_EPILOGUE_GELU_AUX if saves else cublaslt.CUBLASLT_EPILOGUE_GELU
    )


def _gelu_backward(product: Stage, gelu: Stage) -> _Epilogue | None:
    if product.is_kept or gelu.link != 0 or product.ctx.operands[2] is not None:
        return None
    is_taken = _is_the_librarys_gelu(product, gelu)
    return _Epilogue(cublaslt.CUBLASLT_EPILOGUE_DGELU) if is_taken else None


def _is_the_librarys_gelu(product: Stage, gelu: Stage) -> bool:
    """Whether cuBLASLt's GELU fits. It is the tanh form, accurate only to half precision."""
    columns = product.op.arrangement(product.ctx).stacked_shape[-1]
    is_half = gelu.ctx.outputs[0].dtype._is_half and _is_uniform(gelu)
    return is_half and gelu.op.approximate == "tanh" and columns % _AUX_MULTIPLE == 0


def _is_uniform(stage: Stage) -> bool:
    """Whether an elementwise op neither broadcasts nor changes the dtype."""
    kind = stage.ctx.shape, stage.ctx.outputs[0].dtype
    return all(spec and (spec.local_shape, spec.dtype) == kind for spec in stage.ctx.operands)


def _weight_gradient(product: Stage, *others: Stage) -> _Epilogue | None:
    """A linear layer's weight gradient in float32, and perhaps its bias gradient.

    Under autocast the result is written in float32 at once. That is not done for float16, because
    a gradient scaler would then miss the overflows that it sees in eager mode.
    """
    grad = product.ctx.operands[0]
    assert grad is not None
    if not product.op.sums_over_rows(product.ctx):
        return None
    widens = others[0].link == 0
    if grad.dtype is not (dtypes.bfloat16 if widens else dtypes.float32):
        return None
    if widens and (product.is_kept or others[0].ctx.outputs[0].dtype is not dtypes.float32):
        return None
    if others[-1].link == 0:
        return _Epilogue()
    total = others[-1].op
    is_of_rows = sorted(total.dims) == list(range(grad.ndim - 1)) and total.count == 1
    if not is_of_rows or product.op.arrangement(product.ctx).is_swapped:
        return None
    return _Epilogue(cublaslt.CUBLASLT_EPILOGUE_BGRADB)


def _kernel(stages: Sequence[Stage], epilogue: _Epilogue) -> Kernel:
    product, flags = stages[0], epilogue.flags
    ctx, form = product.ctx, product.op.arrangement(product.ctx)
    sums = flags == cublaslt.CUBLASLT_EPILOGUE_BGRADB
    #: The stage whose result is the library's main one.
    last = len(stages) - 1 - sums
    dtype = stages[last].ctx.outputs[0].dtype._numpy

    def kernel(*operands: list[Array]) -> list[Array] | None:
        xp, (a, b, bias) = ctx.xp, operands[0]
        a, b = (matmul.stacked(xp, each, ()) for each in form.matrices(a, b))
        a, b, problem = matmul.described(a, b, 1, bias is not None)
        library = cublaslt.library(ctx.backend.device.index or 0)
        if library is None or matmul.needs_padding(problem):
            return None
        plan = library.plan(problem._replace(epilogue=flags, out_dtype=dtype.name))
        if plan is None:
            return None

        results: list[Array] = [None] * len(stages)
        out = results[last] = xp.empty(ctx.shape, dtype)
        bias, addend, aux = packed(bias), None, None
        if epilogue.addend is not None:
            addend = packed(operands[1][epilogue.addend])
        elif flags == cublaslt.CUBLASLT_EPILOGUE_GELU_AUX:
            aux = results[0] = xp.empty(ctx.shape, dtype)
        elif flags == cublaslt.CUBLASLT_EPILOGUE_DGELU:
            aux = packed(operands[1][1])
        elif sums:
            bias = results[-1] = xp.empty(stages[-1].ctx.shape, dtype)
        addresses = [
            0 if each is None else each.data.ptr for each in (b, a, out, bias, addend, aux)
        ]
        return results if plan.launch(xp, *addresses) else None

    return kernel


def _build(choose: Callable[..., _Epilogue | None], stages: Sequence[Stage]) -> Kernel | None:
    op, ctx = stages[0].op, stages[0].ctx
    # Replicas must round alike, and their programs may differ in what can be fused.
    if ctx.has_replicas or not (is_tuned("matmul") and matmul.is_one_matrix(op, ctx)):
        return None
    epilogue = choose(*stages)
    return None if epilogue is None else _kernel(stages, epilogue)


add = functools.partial(_build, _add)
gelu = functools.partial(_build, _gelu)
gelu_backward = functools.partial(_build, _gelu_backward)
relu = functools.partial(_build, _relu)
weight_gradient = functools.partial(_build, _weight_gradient)
