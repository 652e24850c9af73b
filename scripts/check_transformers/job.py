"""The program of the ranks: `job.py MODE RESULTS [NAME ...]` checks what has no result yet."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

import transformers

import distrt as flow
from scripts.check_transformers import comparison, pretrained, results


def main(mode: str, path: Path, names: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checks = pretrained if mode == "pretrained" else comparison
    if unknown := [name for name in names if name not in checks.TASKS]:
        sys.exit(f"These are not among the {mode} models to check: {', '.join(unknown)}.")
    done = results.read(path)
    for name in [name for name in names or checks.TASKS if name not in done]:
        flow.comm.barrier()
        # This stays the last word on the model if the job does not survive it.
        _note(path, results.Result(name, checks.TASKS[name], results.CRASHES, "the job ended"))
        _note(path, results.Result(name, checks.TASKS[name], *checks.compare(name)))


def _note(path: Path, result: results.Result) -> None:
    if flow.env.get_rank() == 0:
        results.append(path, result)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
