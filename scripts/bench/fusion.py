"""What a Graph's passes save and cost on GPT-2 and Llama: kernels, memory and the first call.

    python scripts/bench/fusion.py

speed_stats.py times the steps themselves.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

_HERE = Path(__file__).resolve().parent
#: The demo has the GPT's sizes, and the tests have PyTorch's models.
sys.path += [str(_HERE.parent / "examples"), str(_HERE.parents[1])]

from harness import Targets, describe_machine  # noqa: E402
from speed import decoders, ours, work  # noqa: E402

import distrt as flow  # noqa: E402
from distrt._graph.passes.fusable import moves_no_data  # noqa: E402

MODELS = ("GPT-2 style", "Llama style")
_PRODUCTS = ("linear", "einsum", "attention")
#: Half of what release 36a8304 took, which stored the logits and their gradient.
_MOST_MIB = {"GPT-2 style": 887, "Llama style": 903}
_FIRST_CALL = """
import importlib, sys, time
from speed import work
side, model, mode = sys.argv[1:]
step = importlib.import_module(f"speed.{side}").step
start = time.perf_counter()
step(work.Case("", model, 4), mode, "cpu")().item()
print(time.perf_counter() - start)
"""


def trained(name: str, sizes: decoders.Sizes, batch: int, casts: bool = False) -> tuple:
    """A Graph that has taken one step, and its arguments."""
    model = work.DECODERS[name](flow, sizes)

    def loss_of(tokens: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        with flow.autocast("cpu", enabled=casts):
            return flow.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    graph = ours.Training(model, flow.optim.AdamW(model.parameters()), loss_of)
    arguments = [flow.randint(sizes.vocabulary, (batch, sizes.length)) for _ in range(2)]
    graph(*arguments)
    return graph, arguments


def kernels(layers: int, casts: bool) -> int:
    """Those of a Llama's forward and backward passes, beside products and attention."""
    graph, _ = trained("Llama style", work.SIZES["Llama style"]._replace(layers=layers), 4, casts)
    return sum(
        not moves_no_data(each) and not any(name in each.task.name for name in _PRODUCTS)
        for program in graph._recordings.latest()._forward_backward.programs
        for each in program.instructions
    )


def peak_mib(name: str) -> float:
    """Beyond the parameters, their gradients and the optimizer's state."""
    graph, arguments = trained(name, work.SIZES[name]._replace(vocabulary=50304, length=1024), 4)
    tracemalloc.start()
    graph(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - sum(4 * each.numel() for each in graph.model.parameters())) / 2**20


def first_call_seconds(side: str, name: str, mode: str) -> float:
    """In a new process with empty caches, from making the model to the first loss."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder)
        environment = os.environ | caches | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", _FIRST_CALL, side, name, mode]
        return float(subprocess.check_output(command, env=environment, timeout=900))


def main() -> int:
    print(describe_machine())
    targets = Targets()
    for casts in False, True:
        count = kernels(2, casts) - kernels(1, casts)
        figure = f"{count} kernels a block{' under autocast' * casts}"
        targets.check("Llama style", figure, "at most 18", count <= 18)
    for name in MODELS:
        peak, most = peak_mib(name), _MOST_MIB[name]
        figure = f"{peak:.0f} MiB of activations for 4,096 tokens of 50,304"
        targets.check(name, figure, f"at most {most}", peak <= most)
    for name in MODELS:
        mine = first_call_seconds("ours", name, work.GRAPH)
        theirs = first_call_seconds("peers", name, work.COMPILED)
        figure = f"first call {mine:.1f} s, torch.compile {theirs:.1f} s: {mine / theirs:.2f}"
        targets.check(name, figure, "at most 1", mine <= theirs)
    return not targets.all_met


if __name__ == "__main__":
    sys.exit(main())
