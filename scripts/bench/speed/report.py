"""Turning measurements into ratios, and into text."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from typing import Any

from speed.work import AUTOCAST, CHANNELS_LAST, EAGER, GRAPH, PYTORCH, Case

_MODES = (EAGER, GRAPH)
#: The least ratios of the peer's time to that of each mode.
_SPEEDUPS = {"resnet": (1.1, 1.33), "ddp": (1.1, 1.33), "gpt": (1.0, 1.2), "tensor": (1.2, 1.5)}
_MOST_AUTOCAST, _MOST_MEMORY, _MOST_IMPORT_SECONDS = 1.3, 1.2, 0.5

TITLES = {
    "resnet": "One process. Ratios are PyTorch's time over distrt's",
    "ddp": "DistributedDataParallel on 2 ranks, with the batch of each rank",
    "gpt": "Data parallel on 2 ranks: global tensors against PyTorch's DDP",
    "tensor": "Tensor parallel on 2 ranks: global tensors against PyTorch's DTensor",
    "autocast": "Autocast. Ratios are its time over that of float32",
    "memory": "Peak memory beyond the imports, in fresh processes. Ratios are to PyTorch's",
    "import": "Starting",
}


def _figure(value: float, at_least: float | None = None, at_most: float | None = None) -> Any:
    is_met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    return {"value": value, "at_least": at_least, "at_most": at_most, "met": is_met}


def _summary(seconds: list[float]) -> dict[str, Any]:
    """The spread is half the distance between the quartiles, as a share of the median."""
    median = statistics.median(seconds)
    low, _, high = statistics.quantiles(seconds) if len(seconds) > 1 else [median] * 3
    return {"median": median, "spread": (high - low) / 2 / median, "all": seconds}


def timed(case: Case, measured: dict[str, Any]) -> dict[str, Any]:
    seconds = {name: _summary(each) for name, each in measured["seconds"].items()}

    def ratio(first: str, second: str) -> float:
        return seconds[first]["median"] / seconds[second]["median"]

    if case.row == "autocast":
        figures = {m: _figure(ratio(m + AUTOCAST, m), at_most=_MOST_AUTOCAST) for m in _MODES}
    else:
        targets = zip(_MODES, _SPEEDUPS[case.row], strict=True)
        figures = {m: _figure(ratio(PYTORCH, m), at_least=least) for m, least in targets}
        if CHANNELS_LAST in seconds:
            figures |= {f"{m} to {CHANNELS_LAST}": _figure(ratio(CHANNELS_LAST, m)) for m in _MODES}
    return {"name": str(case), **asdict(case), **measured, "seconds": seconds, "figures": figures}


def memory(case: Case, peaks: dict[str, Any], smaller: dict[str, Any] | None) -> dict[str, Any]:
    """`smaller` is the result for a smaller batch."""
    figures = {}
    for mode in _MODES:
        peak = peaks[mode]["bytes"]
        figures[mode] = _figure(peak / peaks[PYTORCH]["bytes"], at_most=_MOST_MEMORY)
        if smaller is not None:
            growth = peak / smaller["peaks"][mode]["bytes"]
            figures[f"{mode} growth"] = _figure(growth, at_most=case.batch / smaller["batch"])
    return {"name": str(case), **asdict(case), "peaks": peaks, "figures": figures}


def imported(seconds: list[float]) -> dict[str, Any]:
    summary = _summary(seconds)
    figures = {"seconds": _figure(summary["median"], at_most=_MOST_IMPORT_SECONDS)}
    times = {"fresh process": summary}
    return {"name": "import distrt", "row": "import", "seconds": times, "figures": figures}


def _figure_text(name: str, figure: dict[str, Any]) -> str:
    limits = [
        f"{key.replace('_', ' ')} {figure[key]:g}" for key in figure if "_" in key and figure[key]
    ]
    verdict = "" if figure["met"] else ": MISSED"
    return f"{name} {figure['value']:.2f}" + "".join(f" ({limit}{verdict})" for limit in limits)


def text(result: dict[str, Any]) -> str:
    amounts = [
        f"{name} {1e3 * each['median']:.1f} ms +-{each['spread']:.0%}"
        for name, each in result.get("seconds", {}).items()
    ]
    amounts += [
        f"{name} {p['bytes'] / 2**20:.0f} MiB" for name, p in result.get("peaks", {}).items()
    ]
    figures = [_figure_text(*each) for each in result["figures"].items()]
    return f"  {result['name']:<36} {', '.join(amounts)}\n  {'':<36} {', '.join(figures)}"
