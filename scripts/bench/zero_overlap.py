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

VOCABULARY, LENGTH, ROWS_PER_RANK, ROUNDS = 2048, 128, 4, 5

Step = Callable[[], float]


def limit_link(bytes_per_second: float | None) -> None:
    """Limit what this host sends, or with None, lift the limit."""
    shaper = ["pfifo"]
    if bytes_per_second is not None:
        shaper = f"tbf rate {bytes_per_second:.0f}bps burst 128kb latency 1s".split()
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

    def seconds(step: Step) -> float:
        times = []
        for _ in range(ROUNDS):
            COMM.Barrier()
            start = time.perf_counter()
            step()
            times.append(max(COMM.allgather(time.perf_counter() - start)))
        return statistics.median(times)

    use_threads(1)
    say(f"{describe_machine()}; 2 hosts of one rank, one thread each\n")
    targets = Targets()
    for name, is_graph in (("Eager", False), ("Graph", True)):
        prefetching, blocking = new_step(is_graph, None), new_step(is_graph, 0)
        limit_link(None)
        for step in (prefetching, blocking) * 2:
            step()
        before = bytes_sent()
        compute = seconds(prefetching)
        nbytes = max(COMM.allgather(bytes_sent() - before)) / ROUNDS
        limit_link(nbytes / compute)
        overlapped, serial = seconds(prefetching), seconds(blocking)
        say(
            f"{name}: {nbytes / 1e6:.0f} MB a step; compute and transfers take {compute:.2f} s each"
        )
        hidden = 2 - overlapped / compute
        figure = (
            f"{hidden:.0%} hidden: {overlapped:.2f} s, and {serial:.2f} s with prefetch_bytes=0"
        )
        targets.check(f"{name} step, slow link", figure, "at least 50%", hidden >= 0.5)
    return int(not targets.all_met)


if __name__ == "__main__":
    sys.exit(measure() if "--rank" in sys.argv else run_on_two_hosts(1, __file__, "--rank"))
