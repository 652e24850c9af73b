"""The order that a new tensor's dimensions have in memory."""

import enum


class MemoryFormat(enum.Enum):
    """A value for `memory_format=`.

    >>> flow.ones(2, 3).t().clone(memory_format=flow.contiguous_format).stride()
    (2, 1)
    """

    contiguous_format = enum.auto()
    preserve_format = enum.auto()

    def __repr__(self) -> str:
        return f"distrt.{self.name}"


contiguous_format = MemoryFormat.contiguous_format
preserve_format = MemoryFormat.preserve_format


def wants_contiguous(op: str, memory_format: object) -> bool:
    if memory_format is not None and not isinstance(memory_format, MemoryFormat):
        raise TypeError(
            f"{op}: memory_format must be flow.contiguous_format or flow.preserve_format, not "
            f"{memory_format!r}."
        )
    return memory_format is contiguous_format
