"""Runs the demo, and checks that its loss falls."""

from __future__ import annotations

import contextlib
import io
import math
import re
import runpy
import sys

import distrt as flow
from gpu_check import device
from gpu_check.installation import ROOT


def demo() -> None:
    script = ROOT / "scripts" / "examples" / "demo.py"
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), "--steps", "3" if device.USES_STAND_INS else "100"]
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            runpy.run_path(str(script), run_name="__main__")
    finally:
        print(printed.getvalue(), end="")
    if flow.env.get_rank() == 0:
        losses = list(map(float, re.findall(r"step \d+ loss (\S+)", printed.getvalue())))
        if not (losses and all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
            sys.exit(f"The demo's loss did not fall: {losses}")


if __name__ == "__main__":
    device.cupy()
    demo()
