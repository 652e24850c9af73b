"""One call to a custom op: separates its operands from its other arguments, and runs it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from distrt._core.tensor import Tensor, pytree
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._ops.custom.body import Forward
from distrt._ops.custom.declaration import Declaration, Schema, schema_of
from distrt._ops.custom.op import run_custom

#: The attribute of a custom op that holds its `Definition`.
DEFINITION = "_custom_op"
#: Stands for an operand among a call's arguments.
_OPERAND = object()


class Definition(NamedTuple):
    name: str
    function: Callable[..., Any]
    signature: inspect.Signature
    declaration: Declaration


class Call:
    """A custom op with all of its arguments but the operands, which a graph must not keep alive."""

    def __init__(self, definition: Definition, values: Sequence[Any], keywords: Sequence[str]):
        self._definition, self._keywords = definition, keywords
        refuse = functools.partial(_refuse_nested, definition.name)
        #: The dtypes that the function last returned, before they were cast.
        self.returned_dtypes: list[DType] = []
        #: The positional arguments, followed by the keywords' values. Lists and dicts are copies,
        #: since the caller may change them before backward or a replay.
        self._values = [
            _OPERAND if isinstance(value, Tensor) else pytree.map_tensors(value, refuse)
            for value in values
        ]

    @classmethod
    def bind(
        cls, definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, list[Tensor]]:
        """Return the call, and its operands in the order of the function's parameters."""
        try:
            bound = definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{definition.name}: {error}.") from None
        values = [*bound.args, *bound.kwargs.values()]
        operands = [value for value in values if isinstance(value, Tensor)]
        return cls(definition, values, list(bound.kwargs)), operands

    def schema(self, operands: Sequence[Tensor]) -> Schema:
        specs = [operand._spec for operand in operands]
        return schema_of(self._definition.name, self._definition.declaration, *specs)

    def run(self, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        schema = self.schema(operands)
        body = Forward(self._definition.name, operands, functools.partial(self._evaluate, schema))
        outputs = run_custom(schema, operands, body)
        # With the numbers in the lineage, ranks that pass different ones get an error. NaN is left
        # out, because it hashes by its address.
        numbers = [each for each in self._values if isinstance(each, int | float) and each == each]
        for output in outputs:
            output._lineage = output._lineage and hash((output._lineage, *numbers))
        return outputs

    def _evaluate(self, schema: Schema, *shards: Tensor) -> Sequence[Tensor]:
        remaining = iter(shards)
        values = [next(remaining) if value is _OPERAND else value for value in self._values]
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        returned = self._definition.function(*values[:count], **kwargs)
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        self._check(schema, outputs)
        self.returned_dtypes = [output.dtype for output in outputs]
        return outputs

    def _check(self, schema: Schema, outputs: Sequence[Any]) -> None:
        name, declaration = self._definition.name, self._definition.declaration
        for output in outputs:
            if not isinstance(output, Tensor):
                found = type_name(type(output), "Wrap an array with flow.from_dlpack.")
                raise TypeError(f"{name}: the function must return tensors, not {found}")
        if len(outputs) != len(schema.results):
            raise RuntimeError(
                f"{name}: the function must return one tensor for each output of the rule "
                f'"{declaration.formula.text}", but it returned {len(outputs)}.'
            )
        for output, result, given in zip(outputs, schema.results, declaration.dtypes, strict=True):
            if given is None and output.dtype._kind > result.dtype._kind:
                raise RuntimeError(
                    f"{name}: the function returned {output.dtype}, which can't be cast to the "
                    f"operands' {result.dtype}. Give custom_op the result's dtype=."
                )


def _refuse_nested(name: str, tensor: Tensor) -> NoReturn:
    raise TypeError(
        f"{name}: a tensor ({tensor._spec}) is inside a list, tuple, dict or dataclass. Pass each "
        "operand of a custom op as an argument of its own."
    )
