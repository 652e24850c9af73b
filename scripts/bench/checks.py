"""What the divergence checks cost in one step of the demo.

distrt run -n 2 scripts/bench/checks.py

No switch turns the checks off, so the step cannot be timed without them. Their cost is added up
from its parts instead: the handshakes of a step times the measured time of one with both ranks
ready, plus its lineage hashes times the measured time of one, over the step's time. The parts are
timed in a loop, with warm caches. A wait for a late rank is not counted, since the transfer that
follows the handshake would have waited as long.
"""

from __future__ import annotations

import builtins
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import COMM, WORLD, Targets, describe_machine, race, say, use_threads

import distrt as flow
from distrt import _transport as transport
from distrt._backends import cpu_backend
from distrt._transport.collectives.async_work import AsyncWork
from distrt._transport.connection import HANDSHAKE, link

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from demo import Corpus, Trainer
from demo_options import Options

MOST_PERCENT = 5


def count_checks(step: Callable[[], object]) -> Counter[str]:
    """The checks in one call of `step`, on the rank that makes most of each kind."""
    counts: Counter[str] = Counter()

    def counting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            counts[name] += 1
            return function(*arguments)

        return counted

    before = sum(link.sent[HANDSHAKE])
    handshake = counting("bucket handshakes", AsyncWork._shake_hands)
    with (
        mock.patch.object(AsyncWork, "_shake_hands", handshake),
        # Other calls of `hash` are counted too, which can only raise the figure.
        mock.patch.object(builtins, "hash", counting("hashes", hash)),
    ):
        step()
    # Between two ranks, a handshake is one message each way.
    counts["handshakes"] = sum(link.sent[HANDSHAKE]) - before
    most: Counter[str] = Counter()
    for each in COMM.allgather(counts):
        most |= each
    return most


def single_checks() -> dict[str, Callable[[], object]]:
    group, descriptor = transport.world_group(), transport.CollectiveDescriptor("a measurement")
    nothing = np.empty(0, np.float32)
    operands = [flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)] * 3

    def bucket_handshake() -> None:
        transport.current.start_all_reduce(group, descriptor, 1, cpu_backend, nothing).finish()

    def lineage_hash() -> int:
        """As the dispatcher does it, for an op of three tensors."""
        lineages = []
        for operand in operands:
            lineages.append(operand._lineage)
        return hash((descriptor.digest, *lineages))

    return {
        "handshakes": lambda: transport.current.agree(group, descriptor, 1),
        "bucket handshakes": bucket_handshake,
        "hashes": lineage_hash,
    }


def main() -> bool:
    targets = Targets()
    for parallel in ("data", "tensor"):
        options = Options(parallel=parallel)
        trainer = Trainer(options, Corpus(options.read_text()), flow.placement.all("cpu"))
        for _ in range(3):
            trainer.step()
        counts = count_checks(trainer.step)
        # The demo's forward pass is under autocast, where a handshake costs a little more.
        with flow.autocast("cpu"):
            times = race(single_checks())
        step = race({"step": trainer.step})["step"]
        cost = sum(counts[name] * seconds for name, seconds in times.items())
        percent = 100 * cost / step
        figure = f"{cost * 1e3:.2f} ms of a step of {step * 1e3:.1f} ms: {percent:.2f}%"
        target = f"at most {MOST_PERCENT}%"
        targets.check(f"{parallel} parallel", figure, target, percent <= MOST_PERCENT)
        say("  " + ", ".join(f"{counts[n]} {n} of {s * 1e6:.2f} us" for n, s in times.items()))
    return targets.all_met


if __name__ == "__main__":
    if WORLD != 2:
        sys.exit("Run this on two ranks: distrt run -n 2 scripts/bench/checks.py")
    use_threads(1)
    say(f"{describe_machine()}; 2 ranks, one thread each\n")
    sys.exit(0 if main() else 1)
