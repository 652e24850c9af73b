"""Turning measurements into ratios, and into text."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from speed.work import AUTOCAST, DECODERS, EAGER, GRAPH, PEERS, PYTORCH, Case

_MODES = (EAGER, GRAPH)
#: The least ratios of the fastest PyTorch's time to that of each mode.
_SPEEDUPS = {
    **dict.fromkeys(["resnet", "ddp"], (1.1, 1.33)),
    **dict.fromkeys(["gpt2", "llama", "gpt"], (1.0, 1.2)),
    "tensor": (1.2, 1.5),
}
_GPU_DECODER_SPEEDUP = 1.1
_MOST_AUTOCAST, _MOST_MEMORY, _MOST_IMPORT_SECONDS = 1.3, 1.2, 0.5
#: On a GPU, by batch size: the ratios to eager PyTorch that OneFlow published, for a Graph to beat.
_PUBLISHED = {
    "resnet": {16: 1.33, 8: 1.40, 4: 1.99, 2: 2.03, 1: 1.91},
    "ddp": {16: 1.33, 8: 1.26, 4: 1.41, 2: 1.54, 1: 1.51},
}
_SHARED_GPU = "two ranks share one GPU, so PyTorch uses gloo: no target is claimed"

TITLES = {
    "gpt2": "GPT-2 with AdamW. Ratios are the fastest PyTorch's time over distrt's",
    "llama": "Llama with AdamW. Ratios are the fastest PyTorch's time over distrt's",
    "resnet": "One process. Ratios are the fastest PyTorch's time over distrt's",
    "ddp": "DistributedDataParallel on 2 ranks, with the batch of each rank",
    "gpt": "Data parallel on 2 ranks: global tensors against PyTorch's DDP",
    "tensor": "Tensor parallel on 2 ranks: global tensors against PyTorch's DTensor",
    "autocast": "Autocast. Ratios are its time over that of float32",
    "memory": "Peak memory beyond the imports, in fresh processes. Ratios are to PyTorch's",
    "loader": "DataLoader, per batch of 32 images. Ratios are PyTorch's time over distrt's",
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


def _speedups(
    seconds: dict[str, Any], peers: Sequence[str], targets: Sequence[float | None], label: str = ""
) -> dict[str, Any]:
    """Of each mode that has a time, over the fastest of `peers`."""
    theirs = [seconds[peer]["median"] for peer in peers if peer in seconds]
    return {
        mode + label: _figure(min(theirs) / seconds[mode]["median"], least)
        for mode, least in zip(_MODES, targets, strict=True)
        if theirs and mode in seconds
    }


def timed(case: Case, measured: dict[str, Any]) -> dict[str, Any]:
    seconds = {name: _summary(each) for name, each in measured["seconds"].items()}
    if case.row == "autocast":
        ratios = {m: seconds[m + AUTOCAST]["median"] / seconds[m]["median"] for m in _MODES}
        figures = {mode: _figure(ratio, at_most=_MOST_AUTOCAST) for mode, ratio in ratios.items()}
    else:
        figures = _speedups(seconds, PEERS, _SPEEDUPS[case.row])
    return {"name": str(case), **asdict(case), **measured, "seconds": seconds, "figures": figures}


def timed_on_gpu(case: Case, measured: dict[str, Any]) -> dict[str, Any]:
    """A contender that failed has an entry in `problems`, and no time."""
    seconds = {name: _summary(each) for name, each in measured["seconds"].items()}
    is_claimed, no_targets = not measured["shares_gpu"], (None, None)
    if case.row in _PUBLISHED:
        targets = (1.0, _PUBLISHED[case.row].get(case.batch, 1.0)) if is_claimed else no_targets
        figures = _speedups(seconds, PEERS, no_targets)
        figures |= _speedups(seconds, [PYTORCH], targets, " to eager PyTorch")
    else:
        targets = (None, _GPU_DECODER_SPEEDUP) if case.model in DECODERS else _SPEEDUPS[case.row]
        figures = _speedups(seconds, PEERS, targets if is_claimed else no_targets)
    result = {"name": str(case), **asdict(case), **measured, "seconds": seconds, "figures": figures}
    return result | {"notes": [] if is_claimed else [_SHARED_GPU]}


def unmeasured(case: Case, reason: str) -> dict[str, Any]:
    return {"name": str(case), **asdict(case), "figures": {}, "problems": [reason]}


def memory(case: Case, peaks: dict[str, Any], smaller: dict[str, Any] | None) -> dict[str, Any]:
    """`smaller` is the result for a smaller batch."""
    figures, theirs = {}, min(peaks[peer]["bytes"] for peer in PEERS if peer in peaks)
    for mode in _MODES:
        peak = peaks[mode]["bytes"]
        most = {EAGER: None, GRAPH: 1.0}[mode] if case.model in DECODERS else _MOST_MEMORY
        figures[mode] = _figure(peak / theirs, at_most=most)
        if smaller is not None:
            growth = peak / smaller["peaks"][mode]["bytes"]
            figures[f"{mode} growth"] = _figure(growth, at_most=case.batch / smaller["batch"])
    return {"name": str(case), **asdict(case), "peaks": peaks, "figures": figures}


def loaded(measured: dict[str, Any]) -> dict[str, Any]:
    seconds = {name: _summary(each) for name, each in measured["seconds"].items()}
    ratio = seconds[PYTORCH]["median"] / seconds["distrt"]["median"]
    figures = {"distrt": _figure(ratio, at_least=measured["at_least"])}
    return {"name": measured["name"], "row": "loader", "seconds": seconds, "figures": figures}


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
    remarks = [*result.get("notes", ()), *(f"PROBLEM: {p}" for p in result.get("problems", ()))]
    lines = filter(None, [", ".join(amounts), ", ".join(figures), *remarks])
    return f"  {result['name']:<42} " + f"\n  {'':<42} ".join(lines)
