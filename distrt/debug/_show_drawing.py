"""Renders a figure, which consists of lines of text and grids of boxes, as text or as SVG."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

#: Red, green and blue. They are pale, since the text on them is black under any theme.
_PALETTE = (
    (175, 215, 255),
    (255, 215, 175),
    (175, 255, 175),
    (255, 175, 215),
    (215, 175, 255),
    (255, 255, 175),
    (175, 255, 255),
    (215, 215, 175),
)
#: Box-drawing characters, indexed by a bit mask of the lines that meet: 1 from above, 2 from below,
#: 4 from the left and 8 from the right.
_JOINTS = " ╵╷│╴┘┐┤╶└┌├─┴┬┼"
_ASCII = str.maketrans(dict.fromkeys("┘┐┤└┌├┴┬┼", "+") | {"│": "|", "─": "-"})
#: The width of a character, the height of a line and the margin, in pixels.
_CHARACTER, _LINE, _MARGIN = 8, 20, 12


class Cell(NamedTuple):
    text: str
    #: The width in characters, including the left border.
    width: int
    #: Cells with equal numbers get one colour. None leaves it blank.
    colour: int | None = None


class Row(NamedTuple):
    #: The text to the left of the cells. All labels of a grid are equally long.
    label: str
    cells: Sequence[Cell]

    @property
    def edges(self) -> list[int]:
        return [0, *itertools.accumulate(cell.width for cell in self.cells)]


class Grid(NamedTuple):
    #: A row above the others, drawn without borders.
    heading: Row | None
    #: All rows have the same width.
    rows: Sequence[Row]
    #: Whether to leave out the line between rows whose cells line up.
    is_list: bool = False


Figure = Sequence[str | Grid]


def width_for(texts: Sequence[str]) -> int:
    """The width of a cell that has room for any of `texts`."""
    return max(map(len, texts)) + 3


def as_text(figure: Figure, *, coloured: bool, encoding: str) -> str:
    lines: list[str] = []
    for part in figure:
        lines += [part] if isinstance(part, str) else _text_grid(part, coloured)
    text = "\n".join(line.rstrip() for line in lines)
    try:
        "│─┌┼".encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(_ASCII)
    return text.encode(encoding, "replace").decode(encoding)


def _text_grid(grid: Grid, coloured: bool) -> Iterator[str]:
    if grid.heading is not None:
        yield _text_row(grid.heading, " ", coloured=False)
    indent = " " * len(grid.rows[0].label)
    above: list[int] = []
    for row in grid.rows:
        if not (grid.is_list and row.edges == above):
            yield indent + _rule(above, row.edges)
        yield _text_row(row, "│", coloured)
        above = row.edges
    yield indent + _rule(above, [])


def _text_row(row: Row, border: str, coloured: bool) -> str:
    texts = []
    for cell in row.cells:
        text = f"{cell.text:^{cell.width - 1}}"
        if coloured and cell.colour is not None:
            # The 256-colour cube, which more terminals know than true colour.
            red, green, blue = ((level - 55) // 40 for level in _rgb(cell.colour))
            text = f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{text}\x1b[0m"
        texts.append(text)
    return border.join([row.label, *texts, ""])


def _rule(above: Sequence[int], below: Sequence[int]) -> str:
    last = (above or below)[-1]
    return "".join(
        _JOINTS[(x in above) + 2 * (x in below) + 4 * (x > 0) + 8 * (x < last)]
        for x in range(last + 1)
    )


def _rgb(colour: int) -> tuple[int, int, int]:
    return _PALETTE[colour % len(_PALETTE)]


def as_svg(figure: Figure) -> str:
    canvas = _Canvas()
    for part in figure:
        if isinstance(part, str):
            canvas.add(Row(part, ()), _LINE, boxed=False)
            continue
        if part.heading is not None:
            canvas.add(part.heading, _LINE, boxed=False)
        canvas.y += _LINE // 4
        for row in part.rows:
            canvas.add(row, _LINE + 4 if part.is_list else 2 * _LINE, boxed=True)
        canvas.y += _LINE // 2
    width, height = canvas.right + _MARGIN, canvas.y + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-size="13" fill="#1b1b1b" '
            'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace">',
            f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
            *canvas.elements,
            "</svg>",
        ]
    )


class _Canvas:
    def __init__(self) -> None:
        self.elements: list[str] = []
        self.y = self.right = _MARGIN

    def add(self, row: Row, height: int, *, boxed: bool) -> None:
        baseline = self.y + height // 2 + 4
        self._write(row.label.rstrip(), _MARGIN, baseline, "start")
        x = _MARGIN + len(row.label) * _CHARACTER
        for cell in row.cells:
            width = cell.width * _CHARACTER
            if boxed:
                fill = "white" if cell.colour is None else f"#{bytes(_rgb(cell.colour)).hex()}"
                self.elements.append(
                    f'<rect x="{x}" y="{self.y}" width="{width}" height="{height}" '
                    f'fill="{fill}" stroke="#555"/>'
                )
            self._write(cell.text, x + width // 2, baseline, "middle")
            x += width
        self.right = max(self.right, x)
        self.y += height

    def _write(self, text: str, x: int, y: int, anchor: str) -> None:
        if text:
            # Runs of spaces line up the columns of a label.
            self.elements.append(
                f'<text x="{x}" y="{y}" text-anchor="{anchor}" xml:space="preserve" '
                f'style="white-space:pre">{html.escape(text)}</text>'
            )
