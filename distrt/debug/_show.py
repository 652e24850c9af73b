"""`show`, which draws a layout as text or SVG to suit a script, a prompt or a notebook."""

from __future__ import annotations

import dis
import os
import sys
from types import FrameType

from distrt._core.tensor import Tensor
from distrt._layout.formatting import type_name
from distrt.debug._show_drawing import Figure, as_svg, as_text
from distrt.debug._show_modules import module_figure
from distrt.debug._show_tensors import tensor_figure
from distrt.nn import Module


class Picture:
    """What `show` returns. Its `str` is the text, and a notebook shows it as SVG."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure

    def _text(self, *, coloured: bool = False) -> str:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return as_text(self._figure, coloured=coloured, encoding=encoding)

    def __repr__(self) -> str:
        return self._text()

    def _repr_svg_(self) -> str:
        return as_svg(self._figure)


def show(x: Tensor | Module, *, draw: bool = True) -> Picture:
    """Draw which rank holds which part of a tensor, or of each parameter of a module.

    It reads no values and never communicates, so one rank may call it alone.

    Args:
        x: A local or global tensor, or a module.
        draw: Whether to print the picture, or in a notebook to display it as SVG.

    Returns:
        The picture. `str` gives its text.

    Raises:
        TypeError: `x` is neither a tensor nor a module.

    Example:
        >>> x = flow.zeros(4, 6, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> flow.debug.show(x)
        float32 (4, 6), S0 on cpu [0]
        dim 0 \\ 1    0:6
                  ┌────────┐
              0:4 │ rank 0 │
                  └────────┘
        Shape (4, 6), 96 B, on rank 0.
    """
    if isinstance(x, Tensor):
        picture = Picture(tensor_figure(x._spec))
    elif isinstance(x, Module):
        picture = Picture(module_figure(x))
    else:
        raise TypeError(f"show: expected a tensor or a module, not {type_name(type(x))}")
    if draw and not _will_be_echoed(sys._getframe().f_back):
        _draw(picture)
    return picture


def _will_be_echoed(caller: FrameType | None) -> bool:
    """Whether the call is a statement at a prompt, or a cell's last, which shows its result."""
    if caller is None:
        return False
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset > caller.f_lasti:
            return instruction.opname == "PRINT_EXPR" or instruction.argrepr == "INTRINSIC_PRINT"
    return False


def _draw(picture: Picture) -> None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        sys.modules["IPython.display"].display(picture)
    else:
        # One write, so that other ranks' output does not land inside it.
        print(f"{picture._text(coloured=_takes_colour())}\n", end="", flush=True)


def _takes_colour() -> bool:
    is_terminal = getattr(sys.stdout, "isatty", bool)()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
