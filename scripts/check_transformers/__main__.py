"""Prints which models of transformers give PyTorch's results through `flow.from_torch`.

Run it from the checkout's root, as `python -m scripts.check_transformers`. It shrinks every causal,
masked, sequence-to-sequence and image-classification class, runs a padded batch that is split over
the ranks, and compares the loss and all gradients. The exit status is 1 if a model is silently
wrong or ends the job.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.check_transformers import results


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.check_transformers", description=__doc__
    )
    parser.add_argument("names", nargs="*", help="classes or hub names to check (default: all)")
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument(
        "--pretrained",
        action="store_true",
        help="compare the logits and the greedy text of six models of the hub; one needs timm",
    )
    parser.add_argument(
        "--results",
        type=Path,
        help="a file that keeps the results; models that it has do not run again",
    )
    return parser.parse_args()


def run(options: argparse.Namespace, path: Path) -> None:
    """One job checks all the models. If one of them ends it, another job takes the rest."""
    command = [sys.executable, "-m", "distrt_launch", "run", "-n", str(options.ranks)]
    command += ["--timeout", "300", "-m", "scripts.check_transformers.job"]
    command += ["pretrained" if options.pretrained else "shrunk", str(path), *options.names]
    # Some classes ask the hub for kernels when they are built.
    environment = os.environ | ({} if options.pretrained else {"HF_HUB_OFFLINE": "1"})
    done = results.read(path)
    while status := subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        if done == (done := results.read(path)):
            sys.exit(status)


def main() -> int:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        path = options.results or Path(folder, "results.jsonl")
        run(options, path)
        found = results.read(path)
    table = [found[name] for name in options.names or found]
    results.print_table(table)
    return any(each.outcome in (results.WRONG, results.CRASHES) for each in table)


if __name__ == "__main__":
    sys.exit(main())
