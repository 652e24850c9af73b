"""The `custom_op` decorator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

from distrt._layout.dtypes import DType
from distrt._ops.custom.call import DEFINITION, Call, Definition
from distrt._ops.custom.declaration import Declaration

Function = TypeVar("Function", bound=Callable[..., Any])


def custom_op(
    rule: str,
    *,
    linear: int | Collection[int | Collection[int]] = (),
    whole: Collection[str] = "",
    dtype: DType | Sequence[DType | None] | None = None,
) -> Callable[[Function], Function]:
    """Make a function of local tensors into an op on global ones.

    Each rank calls the function with its shards, which may be empty, after distrt has brought the
    operands to layouts that the rule allows. The gradient comes from autograd, or from an
    `autograd.Function` inside. The operands are the tensors among the arguments, in the order of
    the function's parameters. Other arguments are passed on, and must be the same on all ranks.

    The function must depend on its arguments alone, and leave them unchanged.
    `flow.testing.check_op` tests whether the rule is true of it.

    Args:
        rule: A letter, called a factor, for each dimension of the operands and the outputs, as in
            einsum. Any factor may be split, and an output that lacks it is then a partial sum.
            "..." stands for any number of dimensions, and "_" for an operand's dimension that is
            never split. Sizes of 1 are broadcast.
        linear: The positions of the operands in which the op is linear, so that they may stay
            partial sums. A product has `(0, 1)`. Operands that must be partial together form a
            tuple, so a sum has `[(0, 1)]`.
        whole: The factors that must not be split, as in "nk".
        dtype: The dtype that the outputs are cast to, or one for each. By default it is the
            operands' promoted dtype.

    Returns:
        A decorator. The op that it gives takes global or local tensors, and returns a tensor, or a
        tuple if the rule has several outputs.

    Raises:
        ValueError: If the rule is malformed, or the other arguments do not fit it.

    Example:
        >>> @flow.custom_op("bn,n->b", linear=(0, 1))
        ... def weighted_sum(x, weight):
        ...     return (x * weight).sum(1)
        >>> world = flow.placement.all("cpu")
        >>> x = flow.ones(2, 4, placement=world, sbp=flow.sbp.split(1))
        >>> y = weighted_sum(x, flow.ones(4, placement=world, sbp=flow.sbp.split(0)))
        >>> y.sbp, y.tolist()
        ((distrt.sbp.partial_sum,), [4.0, 4.0])
    """
    declaration = Declaration(rule, linear, whole, dtype)

    def decorate(function: Function) -> Function:
        name = getattr(function, "__name__", type(function).__name__)
        definition = Definition(name, function, inspect.signature(function), declaration)

        @functools.wraps(function)
        def op(*args: Any, **kwargs: Any) -> Any:
            for value in (*args, *kwargs.values()):
                # Inside a model of `from_torch`, tensors are wrappers that have this method.
                if hasattr(type(value), "_call_distrt"):
                    return value._call_distrt(op, args, kwargs)
            call, operands = Call.bind(definition, args, kwargs)
            outputs = call.run(operands)
            return outputs[0] if len(outputs) == 1 else outputs

        vars(op)[DEFINITION] = definition
        return cast(Function, op)

    return decorate
