"""The `custom_op` decorator, and the handling of a call's arguments and results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from distrt._core.tensor import Tensor, pytree
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._ops.custom.body import Forward
from distrt._ops.custom.declaration import Declaration, schema_of
from distrt._ops.custom.op import run_custom

Function = TypeVar("Function", bound=Callable[..., Any])


def custom_op(
    rule: str,
    *,
    linear: int | Sequence[int | Sequence[int]] = (),
    whole: str = "",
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
        whole: The factors that must not be split.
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
            call = Call(definition, args, kwargs)
            outputs = run_custom(call.schema, call.operands, call.body(call.operands))
            call.mark(outputs)
            return outputs[0] if len(outputs) == 1 else outputs

        vars(op)[DEFINITION] = definition
        return cast(Function, op)

    return decorate


#: The attribute of a custom op that holds its `Definition`.
DEFINITION = "_custom_op"


class Definition(NamedTuple):
    name: str
    function: Callable[..., Any]
    signature: inspect.Signature
    declaration: Declaration


class Call:
    """The arguments of one call to a custom op. The constructor raises if they do not fit."""

    def __init__(self, definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name = definition.name
        try:
            bound = definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}.") from None
        values = [*bound.args, *bound.kwargs.values()]
        self.operands = [value for value in values if isinstance(value, Tensor)]
        # This copies lists and dicts, which the caller may change before backward or a replay.
        refuse = functools.partial(_refuse_nested, name)
        others = [
            _OPERAND if isinstance(value, Tensor) else pytree.map_tensors(value, refuse)
            for value in values
        ]
        self.schema = schema_of(name, definition.declaration, *(x._spec for x in self.operands))
        self._function = _BoundFunction(
            definition, others, list(bound.kwargs), [each.dtype for each in self.schema.results]
        )

    def body(self, operands: Sequence[Tensor]) -> Forward:
        """The body that computes this call's outputs from the shards of `operands`."""
        return Forward(self._function.definition.name, operands, self._function)

    def mark(self, outputs: Sequence[Tensor]) -> None:
        """Add the numbers to the outputs' lineage, so that ranks which differ get an error."""
        # NaN hashes by its address, which differs between ranks.
        numbers = [x for x in self._function.values if isinstance(x, int | float) and x == x]
        for output in outputs:
            output._lineage = output._lineage and hash((output._lineage, *numbers))


#: Stands for an operand among a call's arguments.
_OPERAND = object()


class _BoundFunction(NamedTuple):
    """The user's function with all arguments but the operands, and with checks on its results."""

    definition: Definition
    #: The positional arguments, followed by the values of the `keywords`.
    values: Sequence[Any]
    keywords: Sequence[str]
    dtypes: Sequence[DType]

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        remaining = iter(operands)
        values = [next(remaining) if value is _OPERAND else value for value in self.values]
        count = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[count:], strict=True))
        returned = self.definition.function(*values[:count], **kwargs)
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        self._check(outputs)
        return outputs

    def _check(self, outputs: Sequence[Any]) -> None:
        name, declaration = self.definition.name, self.definition.declaration
        for output in outputs:
            if not isinstance(output, Tensor):
                found = type_name(type(output), "Wrap an array with flow.from_dlpack.")
                raise TypeError(f"{name}: the function must return tensors, not {found}")
        if len(outputs) != len(self.dtypes):
            raise RuntimeError(
                f'{name}: the rule "{declaration.formula.text}" has {len(self.dtypes)} outputs, '
                f"but the function returned {len(outputs)}."
            )
        for output, dtype, declared in zip(outputs, self.dtypes, declaration.dtypes, strict=True):
            if declared is None and output.dtype._kind > dtype._kind:
                raise RuntimeError(
                    f"{name}: the function returned {output.dtype}, which can't be cast to the "
                    f"operands' {dtype}. Give custom_op the result's dtype=."
                )


def _refuse_nested(name: str, tensor: Tensor) -> NoReturn:
    raise TypeError(
        f"{name}: a tensor ({tensor._spec}) is inside a list, tuple, dict or dataclass. Pass each "
        "operand of a custom op as an argument of its own."
    )
