"""How much of ZeRO-3's transfer time hides behind compute, over a slow link between two hosts.

python scripts/bench/zero_overlap.py    # as root, with iproute2

The hosts are two network namespaces that this script makes, with one rank each. A step over their
unlimited link gives the compute time. `tc` then slows the link until a step's bytes take as long.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from two_hosts import bytes_sent, run_on_two_hosts

VOCABULARY, LENGTH, ROWS_PER_RANK, ROUNDS = 2048, 128, 12, 5

Step = Callable[[], float]


def limit_link(bytes_per_second: float | None) -> None:
    """Limit what this host sends, or with None, lift the limit."""
    shaper = ["pfifo"]
    if bytes_per_second is not None:
        # A burst passes at once after a pause, so a large one would hide small transfers for free.
        shaper = f"tbf rate {bytes_per_second:.0f}bps burst 16kb latency 1s".split()
    subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", *shaper], check=True)


def measure() -> int:
    # The process that makes the hosts must not start MPI.
    from harness import COMM, Targets, describe_machine, say, use_threads

    import distrt as flow

    everywhere = flow.placement.all("cpu")
    shape = 2 * ROWS_PER_RANK, LENGTH + 1
    tokens = flow.randint(VOCABULARY, shape, placement=everywhere, sbp=flow.sbp.split(0))

    def new_step(is_graph: bool, prefetch_bytes: int | None) -> Step:
        model = flow.models.GPT(VOCABULARY, LENGTH, width=256, layers=12, heads=4, dropout=0.0)
        optimizer = flow.optim.AdamW(flow.distribute(model, everywhere).parameters())
        flow.nn.parallel.enable_zero(model, optimizer, stage=3, prefetch_bytes=prefetch_bytes)

        def forward_backward(ids: flow.Tensor) -> flow.Tensor:
            logits, labels = model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
            loss = flow.nn.functional.cross_entropy(logits, labels)
            loss.backward()
            return loss

        class Train(flow.nn.Graph):
            def __init__(self) -> None:
                super().__init__()
                self.model = model
                self.add_optimizer(optimizer)

            def build(self, ids: flow.Tensor) -> flow.Tensor:
                return forward_backward(ids)

        def eager(ids: flow.Tensor) -> flow.Tensor:
            optimizer.zero_grad()
            loss = forward_backward(ids)
            optimizer.step()
            return loss

        train = Train() if is_graph else eager
        return lambda: float(train(tokens).item())

    def seconds(step: Step, rate: float | None) -> float:
        limit_link(rate)
        COMM.Barrier()
        start = time.perf_counter()
        step()
        return max(COMM.allgather(time.perf_counter() - start))

    use_threads(1)
    say(f"{describe_machine()}; 2 hosts of one rank, one thread each\n")
    targets = Targets()
    for name, is_graph in (("Eager", False), ("Graph", True)):
        prefetching, blocking = new_step(is_graph, None), new_step(is_graph, 0)
        for step in (prefetching, blocking) * 3:
            seconds(step, None)
        before = bytes_sent()
        transfers = statistics.median(seconds(prefetching, None) for _ in range(ROUNDS))
        nbytes = max(COMM.allgather(bytes_sent() - before)) / ROUNDS
        rate = nbytes / transfers
        turns = (prefetching, None), (prefetching, rate), (blocking, rate)
        rounds = [[seconds(*turn) for turn in turns] for _ in range(ROUNDS)]
        compute, *slowed = map(statistics.median, zip(*rounds, strict=True))
        say(f"{name}: compute {compute:.2f} s, and {nbytes / 1e6:.0f} MB take {transfers:.2f} s")
        hidden, without = (1 - (each - compute) / transfers for each in slowed)
        figure = f"{hidden:.0%} hidden, and {without:.0%} with prefetch_bytes=0"
        targets.check(f"{name} step, slow link", figure, "at least 50%", hidden >= 0.5)
    return int(not targets.all_met)


if __name__ == "__main__":
    sys.exit(measure() if "--rank" in sys.argv else run_on_two_hosts(1, __file__, "--rank"))
