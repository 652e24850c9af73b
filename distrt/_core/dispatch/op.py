"""How an op is declared. docs/architecture.md walks through an example."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, dataclass_transform

from distrt._backends import Kernel
from distrt._backends.context import KernelContext
from distrt._backends.fusion.primitives import Primitive
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._layout.strides import Strides

Number = bool | int | float


class Autocast(enum.Enum):
    """What an autocast scope does to an op's floating point operands."""

    LOW = enum.auto()
    FLOAT32 = enum.auto()
    WIDEST = enum.auto()


class Result(NamedTuple):
    """An output's global shape and dtype, and PyTorch's strides for it if it is not contiguous."""

    shape: Sequence[int]
    dtype: DType
    strides: Strides | None = None
    #: Whether it shares the memory of the op's only operand.
    is_view: bool = False


class Bounds(NamedTuple):
    """The values that an integer operand may hold: `allowed`, and `ignored` besides."""

    operand: int
    allowed: range
    #: The error, with a {} for the value.
    message: str
    ignored: int | None = None
    #: A value inside `allowed` that is refused all the same.
    forbidden: int | None = None
    error: type[Exception] = IndexError


@dataclass_transform(frozen_default=True)
class Op:
    """A primitive. `apply(SomeOp, *operands, **attributes)` runs it.

    Operands are tensors, numbers or None. Attributes are the subclass's annotated fields: hashable
    values with a stable `repr`, each combination of which gets a plan of its own. A value that
    changes from call to call is therefore an operand.

    Only the first output is differentiable. Its gradient is written with tensor ops, either as one
    method `grad_<operand>(self, grad, ...)` per operand or as one method `grads(self, grad, ...)`
    that returns a sequence. The further parameters name what the method needs, and only that is
    saved: operands, by their names in `kernel`; `out`, the output or the tuple of them; `rest`,
    the outputs after the first; `specs`, the operands' specs; `needs`, whether each operand needs a
    gradient. A gradient may be returned in any layout and dtype, and is summed over the dimensions
    that its operand was broadcast to.
    """

    #: For errors; the class name in snake case unless the class sets it.
    name: ClassVar[str]
    autocast: ClassVar[Autocast | None] = None
    #: Whether the kernel does arithmetic, and so gets half-precision operands as float32.
    computes: ClassVar[bool] = True
    #: Whether the output only shows elements of the first operand. If that has a `gather_axis`, the
    #: op takes it as it is stored, and the output is gathered for each use in turn.
    selects: ClassVar[bool] = False
    #: Whether each element of the output comes from one element of each operand.
    is_elementwise: ClassVar[bool] = False

    if TYPE_CHECKING:
        # Without this, mypy does not see that the class itself can be a cache key.
        __hash__: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        # Generating methods for a few hundred dataclasses would dominate the import time.
        if inspect.get_annotations(cls):
            dataclasses.dataclass(cls, repr=False, eq=False, match_args=False)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in vars(self).items())})"

    def cast(self, *operands: Any, **_: Any) -> DType | Sequence[DType | None] | None:
        """The dtype that all operands, or each one, is cast to first. None leaves it as it is.

        Takes the operands' specs, after autocast. A number that is cast reaches the kernel as a
        NumPy scalar.
        """
        return None

    def infer(self, *operands: Any, **_: Any) -> Result | Sequence[Result]:
        """The outputs, from the specs of the operands after their casts. Raises for bad ones."""
        raise NotImplementedError

    def rule(self, *operands: Any, **_: Any) -> Rule:
        """How the op may be sharded, from the same specs."""
        raise NotImplementedError

    def bounds(self, *operands: Any, **_: Any) -> Sequence[Bounds]:
        """Checks on the operands' values, which fail on every rank if they fail on one."""
        return ()

    def kernel(self, *ctx_and_shards: Any, **_: Any) -> Any:
        """The plain formula, `kernel(ctx, *shards)`, for NumPy and CuPy alike.

        It returns a new array (a tuple of them for several outputs), which is then rounded to the
        inferred dtype. Shards may be empty, and in any memory order.
        """
        raise NotImplementedError

    def shortcut(self, ctx: KernelContext) -> Kernel | None:
        """A function of the array library that is all that `kernel` does at `ctx`, if one is.

        It is used where nothing needs converting, and saves a small op the calls around it.
        """
        return None

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        """What `kernel` does at `ctx`, in the terms of the kernel generator, if it has any.

        `numbers` has the operands that are fixed numbers, by position and as `kernel` gets them.
        The other operands that are not None are the primitive's.
        """
        return None


class Source(Op):
    """An op that has no tensor operands, and makes a tensor with the given spec."""

    spec: Spec

    def infer(self, *operands: Any, **_: Any) -> Result:
        return Result(self.spec.shape, self.spec.dtype, self.spec.strides)


class ViewOp(Op):
    """An op on one tensor whose kernel returns a view of the shard.

    Only a kernel that reshapes may return a copy instead.
    """

    computes = False
    selects = True

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        """The values of `parent`, with those of `view` where this op takes them from."""
        raise NotImplementedError
