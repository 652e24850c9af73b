"""SmolLM2-135M of transformers through `from_torch`: its step against FSDP2's, and its memory.

    python scripts/bench/huggingface.py [--compiled] [--layers N] [--parts time memory activations]

Each measurement is a job of its own, which this script starts.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

from harness import COMM, RANK, WORLD, Targets, peer_ranks, say, take_turns, use_threads
from speed.resident import peak_resident_bytes

import distrt as flow

# isort: split
import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("time", "memory", "activations")
#: The lengths of the texts, before padding. Both ranks have as many labels, so that FSDP2's mean
#: of their gradients is the whole batch's.
LENGTHS = (128, 72, 88, 112)
LONG_LENGTHS = (512, 288, 352, 448)
LEARNING_RATE = 1e-5

Step = Callable[[], float]


def pretrained(layers: int) -> Any:
    options = {"dtype": torch.float32, "use_cache": False, "num_hidden_layers": layers}
    return AutoModelForCausalLM.from_pretrained(MODEL, **options).train()


def padded(lengths: tuple[int, ...]) -> dict[str, torch.Tensor]:
    ids = torch.randint(49152, (len(lengths), max(lengths)), generator=torch.manual_seed(0))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def backward(model: Any, batch: dict[str, Any]) -> Any:
    loss = model(**batch).loss
    loss.backward()
    return loss


def eager_step(model: Any, optimizer: Any, batch: dict[str, Any]) -> Step:
    def step() -> float:
        optimizer.zero_grad()
        loss = backward(model, batch)
        optimizer.step()
        return float(loss.item())

    return step


class Train(flow.nn.Graph):
    def __init__(self, model: flow.nn.Module, optimizer: flow.optim.Optimizer) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, batch: dict[str, flow.Tensor]) -> Any:
        return backward(self.model, batch)


def our_step(layers: int, *, is_graph: bool) -> Step:
    world = flow.placement.all("cpu")
    model = flow.distribute(flow.from_torch(pretrained(layers)), world)
    optimizer = flow.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    flow.nn.parallel.enable_zero(model, optimizer, stage=3)
    batch = {
        name: flow.distribute(flow.from_torch(each), world, flow.sbp.split(0))
        for name, each in padded(LENGTHS).items()
    }
    if not is_graph:
        return eager_step(model, optimizer, batch)
    graph = Train(model, optimizer)
    return lambda: float(graph(batch).item())


def fsdp2_step(layers: int, *, is_compiled: bool) -> Step:
    model, mesh = pretrained(layers), init_device_mesh("cpu", (WORLD,))
    for block in model.model.layers:
        if is_compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    batch = {name: each.chunk(WORLD)[RANK] for name, each in padded(LENGTHS).items()}
    return eager_step(model, optimizer, batch)


STEPS: dict[str, Callable[[int], Step]] = {
    "eager": lambda layers: our_step(layers, is_graph=False),
    "Graph": lambda layers: our_step(layers, is_graph=True),
    "FSDP2": lambda layers: fsdp2_step(layers, is_compiled=False),
    "compiled": lambda layers: fsdp2_step(layers, is_compiled=True),
}

# The jobs. Each gives a figure for each of `names`.


def seconds(names: list[str], layers: int) -> list[float]:
    steps = {name: STEPS[name](layers) for name in names}
    for _ in range(2):
        # PyTorch's loss is that of this rank's rows.
        losses = [COMM.allreduce(step()) / WORLD for step in steps.values()]
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    times = take_turns(steps, rounds=5, seconds=0, rest=0.01)
    return [statistics.median(times[name]) for name in names]


def resident_mib(names: list[str], layers: int) -> list[float]:
    """How far loading and three steps raise the peak resident memory, on the fullest rank."""
    (name,), before = names, peak_resident_bytes()
    step = STEPS[name](layers)
    for _ in range(3):
        step()
    return [max(COMM.allgather(peak_resident_bytes() - before)) / 2**20]


def activation_mib(names: list[str], layers: int) -> list[float]:
    """The peak beyond the parameters and their gradients, which a first small batch allocates."""
    model, peaks = flow.from_torch(pretrained(layers)), []
    backward(model, padded((32,)))
    for name in names:
        if name == "recomputed":
            model.gradient_checkpointing_enable()
        tracemalloc.start()
        backward(model, padded(LONG_LENGTHS))
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    return peaks


JOBS = {job.__name__: job for job in (seconds, resident_mib, activation_mib)}


def measure(job: Callable[..., Any], ranks: int, names: list[str], layers: int) -> dict[str, float]:
    command = [sys.executable, "-m", "distrt_launch", "run", "-n", str(ranks), __file__]
    command += ["--layers", str(layers), "--job", job.__name__, *names]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(zip(names, json.loads(output.splitlines()[-1]), strict=True))


def report(parts: list[str], peers: list[str], layers: int) -> bool:
    targets, ours = Targets(), {"eager": 1.2, "Graph": 1.3}
    if "time" in parts:
        times = measure(seconds, 2, [*ours, *peers], layers)
        say(", ".join(f"{name} {time:.2f} s" for name, time in times.items()))
        peer = min(peers, key=times.__getitem__)
        for name, target in ours.items():
            targets.speedup(f"ZeRO-3 step, {name}", times[name], peer, times[peer], target)
    if "memory" in parts:
        peaks = {name: measure(resident_mib, 2, [name], layers)[name] for name in [*ours, "FSDP2"]}
        for name in ours:
            share = peaks[name] / peaks["FSDP2"]
            figure = f"{peaks[name]:.0f} MiB, FSDP2 {peaks['FSDP2']:.0f} MiB: {share:.2f}"
            targets.check(f"Peak memory, {name}", figure, "at most 1", share <= 1)
    if "activations" in parts:
        without, peak = measure(activation_mib, 1, ["stored", "recomputed"], layers).values()
        figure = f"{peak:.0f} MiB, {without:.0f} MiB without: {peak / without:.2f}"
        targets.check("Recomputed activations", figure, "at most 1/3", peak <= without / 3)
    return targets.all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="also time compiled blocks")
    parser.add_argument("--layers", type=int, default=30, help="fewer, for a quick look")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job is None:
        peers = ["FSDP2", "compiled"] if options.compiled else ["FSDP2"]
        return int(not report(options.parts, peers, options.layers))
    job, *names = options.job
    use_threads(2 // WORLD)
    with peer_ranks("gloo"):
        say(json.dumps(JOBS[job](names, options.layers)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
