"""The outcomes of a check, the file that keeps them, and the table that shows them."""

from __future__ import annotations

import collections
import json
from pathlib import Path
from typing import NamedTuple

AGREES, RAISES, WRONG, CRASHES = "agrees", "raises", "wrong", "crashes"
NOT_RUN = "PyTorch fails"
_OUTCOMES = (AGREES, RAISES, WRONG, CRASHES, NOT_RUN)


class Result(NamedTuple):
    name: str
    task: str
    outcome: str
    detail: str


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(result), file=file)


def read(path: Path) -> dict[str, Result]:
    """The latest result for each name."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {each.name: each for each in (Result(*json.loads(line)) for line in lines)}


def print_table(results: list[Result]) -> None:
    """Print each result, and then the counts for each task."""
    for each in sorted(results, key=lambda each: (_OUTCOMES.index(each.outcome), each.name)):
        print(f"{each.name:<48}{each.task:<12}{each.outcome:<15}{each.detail[:400]}")
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for each in results:
        counts[each.task][each.outcome] += 1
    counts["all"] = collections.Counter(each.outcome for each in results)
    print("\n" + "".join(f"{each:>15}" for each in ("task", *_OUTCOMES)))
    for task, count in counts.items():
        print(f"{task:>15}" + "".join(f"{count[each]:>15}" for each in _OUTCOMES))
    agree, ran = counts["all"][AGREES], len(results) - counts["all"][NOT_RUN]
    print(f"\n{agree} of the {ran} that PyTorch runs agree ({agree / max(ran, 1):.1%}).")
