"""Reads the einsum form of a sharding rule, and makes the errors that point into it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

ELLIPSIS = "..."
#: A dimension that has no factor, and so is never split.
UNNAMED = "_"
_ARROW = "->"
_TOKEN = re.compile(r"\.\.\.|->|\S")


class Label(NamedTuple):
    """A letter, `UNNAMED` or `ELLIPSIS`, and its position in the formula."""

    name: str
    at: int


class Term(NamedTuple):
    """The labels of one operand or output, and the position at which they start."""

    labels: list[Label]
    at: int

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.labels]

    @property
    def min_ndim(self) -> int:
        return sum(name != ELLIPSIS for name in self.names)

    def expanded(self, span: int) -> list[tuple[Hashable, Label]]:
        """Each dimension's factor and label. The `span` dimensions of "..." are -span to -1."""
        return [
            (factor, label)
            for label in self.labels
            for factor in (range(-span, 0) if label.name == ELLIPSIS else [label.name])
        ]


class Formula:
    """A formula such as "...mk,kn->...mn", split into terms. Spaces are ignored.

    `op` is the name that its errors start with.
    """

    def __init__(self, text: str, op: str = "rule") -> None:
        self.text, self.op = text, op
        self.operands = side = [Term([], 0)]
        self.outputs: list[Term] = []
        for match in _TOKEN.finditer(text):
            token, at = match.group(), match.start()
            if token == _ARROW and self.outputs:
                raise self.error(f'the rule has a second "{_ARROW}".', at)
            if token in (_ARROW, ","):
                side = self.outputs if token == _ARROW else side
                side.append(Term([], match.end()))
            elif token == ELLIPSIS and ELLIPSIS in side[-1].names:
                raise self.error(f'an operand or an output may have only one "{ELLIPSIS}".', at)
            elif token in (ELLIPSIS, UNNAMED) or token.isalpha():
                side[-1].labels.append(Label(token, at))
            else:
                raise self.error(
                    f'the rule cannot have {token!r}. A dimension is a letter or "{UNNAMED}", and '
                    f'"{ELLIPSIS}" stands for any number of them.',
                    at,
                )
        if not self.outputs:
            raise self.error(f'the rule needs "{_ARROW}" between operands and outputs.', len(text))

    def spans(self, ndims: Sequence[int]) -> tuple[list[int], int]:
        """The number of dimensions that "..." stands for in each operand, and in the outputs."""
        spans = [
            ndims[index] - term.min_ndim if ELLIPSIS in term.names else 0
            for index, term in enumerate(self.operands)
        ]
        return spans, max(spans)

    def error(self, message: str, *positions: int, kind: type[Exception] = ValueError) -> Exception:
        """An exception that shows the formula, with a caret under each of `positions`."""
        carets = "".join("^" if at in positions else " " for at in range(max(positions) + 1))
        one_line = re.sub(r"\s", " ", self.text)
        return kind(f"{self.op}: {message}\n    {one_line}\n    {carets}")
