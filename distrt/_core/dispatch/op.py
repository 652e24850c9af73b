"""The base classes with which an op is declared. docs/architecture.md walks through an example.

An op states its output's shape, how it may be sharded, its formula on one shard and its gradient.
It never communicates: `plan.Plan` derives the transfers from the sharding rule.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, dataclass_transform

from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.fusion.primitives import Primitive
from distrt._core.tasks import Effect
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.routing import Routing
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
    #: A value in `allowed` that is refused anyway.
    forbidden: int | None = None
    error: type[Exception] = IndexError


class Opaque:
    """The base class of operands that reach the kernel as they are. A plan sees None for one."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Op:
    """A primitive. `apply(SomeOp, *operands, **attributes)` runs it.

    Operands are tensors, numbers, None or `Opaque`. Attributes are the subclass's annotated fields:
    hashable values with a stable `repr`, each combination of which gets a plan of its own. A value
    that changes from call to call is therefore an operand.

    Only the first output is differentiable. Its gradient is written with tensor ops, either as one
    method `grad_<operand>(self, grad, ...)` per operand or as one method `grads(self, grad, ...)`
    that returns a sequence. The further parameters name what the method needs, and only that is
    saved: operands, by their names in `kernel`; `out`, the output or the tuple of them; `rest`,
    the outputs after the first; `specs`, the operands' specs; `needs`, whether each operand needs a
    gradient. A gradient may be returned in any layout and dtype, and is summed over the dimensions
    that its operand was broadcast to.
    """

    #: The name in errors and reports. By default it is the class's name in snake case.
    name: ClassVar[str]
    autocast: ClassVar[Autocast | None] = None
    #: Whether the kernel does arithmetic, and so gets half-precision operands as float32.
    computes: ClassVar[bool] = True
    #: Whether the output only selects elements of the first operand, as a view does. Such an op
    #: takes a ZeRO-3 parameter as it is stored, and its output is gathered on use instead.
    selects: ClassVar[bool] = False
    #: Whether such an op copies the elements unless its `Result` is a view.
    may_copy: ClassVar[bool] = False
    #: Whether each element of the output comes from one element of each operand.
    is_elementwise: ClassVar[bool] = False
    #: Whether the kernel writes its first operands and returns them, and so allocates nothing.
    writes_operands: ClassVar[bool] = False
    #: The operands whose gathered copies are kept, since the next op often needs them too.
    keeps_gathered: ClassVar[Sequence[int]] = ()
    #: Whether the formula makes the host wait for the GPU, as CuPy's sorting and reading a value
    #: do. It is then kept out of CUDA graphs, since a trial capture may fail with a C++ exception.
    waits_for_device: ClassVar[bool] = False
    #: The kernel's side effects, which decide whether a graph may drop or move it.
    effect: ClassVar[Effect] = Effect.NONE
    #: Whether every floating point output is differentiable. `grad` is then a sequence with None
    #: for unused outputs, and the op's caller passes the outputs to `backward_plan.share_node`.
    differentiates_all: ClassVar[bool] = False
    #: NumPy's function for an op that gives bools. A plan evaluates it on placeholder values, so
    #: that a script gets past `if not loss.isfinite()` and `assert loss < 100`.
    numpy_name: ClassVar[str | None] = None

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
        """How the op may be sharded, such as `mk,kn->mn`. It takes the same specs as `infer`."""
        raise NotImplementedError

    def routing(self, *operands: Any, **_: Any) -> Routing | None:
        """How the op may send rows to a split table in place of following `rule`, if it should."""
        return None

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
        """Return a NumPy or CuPy function that is equal to `kernel` for `ctx`, if there is one.

        The plan calls it directly if no conversions are needed, which saves a small op some
        overhead.
        """
        return None

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        """Describe `kernel` for the fusion code generator, or return None if it cannot be fused.

        `numbers` has the operands that are constant numbers, by position and as `kernel` gets them.
        The primitive's own operands are the remaining ones that are not None.
        """
        return None


class Source(Op):
    """An op that has no tensor operands, and makes a tensor with the given spec."""

    spec: Spec

    def infer(self, *operands: Any, **_: Any) -> Result:
        return Result(self.spec.shape, self.spec.dtype, self.spec.strides)


class RingOp(Op):
    """An op that pairs every row with every column, where both are split, as attention does.

    Its rule has the factors `ROWS` and `COLUMNS` of `_layout.ring`, and an entry for each operand.
    The op only computes one block of the pairs. `distributed.ring` moves the blocks of the operands
    and of the outputs, so that no rank holds all rows or all columns. It has several outputs.
    """

    #: The mesh axes along which the blocks move.
    axes: tuple[int, ...]

    def last_diagonal(self) -> int | None:
        """The d for which row i needs only the columns from 0 to i + d, if there is one."""
        return None

    def kernel(self, ctx: KernelContext, *operands: Any) -> Any:
        """There is only `block_kernel`. `grads` may ask for all `operands` by this name."""
        raise NotImplementedError

    def block_kernel(self, ctx: KernelContext) -> Kernel:
        """The kernel for the block of rows and columns that `ctx` describes."""
        raise NotImplementedError

    def combiner(self, ctx: KernelContext) -> Kernel:
        """A function `(earlier, new)` that joins a block's outputs to those of earlier blocks.

        Both are lists in at least float32, and `earlier` has None where there is nothing yet. By
        default they are added.
        """

        def add(earlier: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
            for before, result in zip(earlier, new, strict=True):
                if before is not None:
                    ctx.backend.add_up([result, before], result)
            return new

        return add


class ViewOp(Op):
    """An op on one tensor whose kernel returns a view of the shard.

    Only a kernel that reshapes may return a copy instead.
    """

    computes = False
    selects = True

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        """Return `parent` with `view`'s values in the elements that this op selects."""
        raise NotImplementedError

    def offset_in(self, parent: Spec) -> int:
        """How many elements of the global tensor's memory the view starts after `parent`."""
        return 0
