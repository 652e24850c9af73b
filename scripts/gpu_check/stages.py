"""The list of stages that gpu-check.sh runs, the most basic first."""

from __future__ import annotations

import ast
import math
import sys

from gpu_check.installation import ROOT
from gpu_check.runner import Stage

_HERE = ROOT / "scripts" / "gpu_check"
_CUDA = ROOT / "distrt" / "_backends" / "cuda"
_PROBES = (
    "cupy",
    "capture",
    "cublaslt",
    "cublaslt_epilogues",
    "cublaslt_in_capture",
    "cudnn_device",
    "cudnn_convolution",
    "cudnn_in_capture",
)
#: Test files that test or need the stand-ins for a GPU, and so say nothing about a real one.
_NOT_ABOUT_THE_GPU = ("emulator", "standin", "nvrtc", "cudnn_graphs", "selfcheck")
#: Files whose many tests each wait for CuPy to compile kernels are shared among processes.
_PARTS = {"table_on_cuda": 4}
_BETWEEN_RANKS = ("nccl", "cuda_aware_mpi", "pinned")


def switches() -> tuple[str, ...]:
    """The names for DISTRT_CUDA_OFF. They are parsed from source, in case distrt cannot import."""
    for node in ast.parse((_CUDA / "switches.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "PATHS":
            return ast.literal_eval(node.value)
    raise LookupError("switches.py has no PATHS")


def _stage(name: str, words: list[str], limit: float, ranks: int = 1, **more: bool) -> Stage:
    launcher = ["-m", "distrt_launch", "run", "-n", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, str(_HERE / words[0]), *words[1:]]
    # Other stages have the other cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    return Stage(name, command, limit, ranks, threads, **more)


def probe(name: str, ranks: int = 1) -> Stage:
    return _stage(f"probe {name}", ["probes.py", name], 60, ranks)


def _tests(name: str, ranks: int) -> list[Stage]:
    parts = _PARTS.get(name, 1) if ranks == 1 else (_PARTS.get(name, 1) + 1) // 2
    return [
        _stage(
            f"tests {name}{f' {part + 1}/{parts}' * (parts > 1)}{', 2 ranks' * (ranks > 1)}",
            ["run_tests.py", f"tests/cuda/test_{name}.py", str(part), str(parts)],
            limit=200,
            ranks=ranks,
            trains=name in ("training_on_cuda", "ddp_on_cuda"),
        )
        for part in range(parts)
    ]


def checks() -> list[Stage]:
    """The stages that time nothing, and so may run side by side."""
    stages = [*map(probe, _PROBES), probe("two_ranks", ranks=2)]
    stages.append(_stage("doctor", ["compare.py", "doctor"], 260))
    sources = {
        name: path.read_text()
        for path in sorted((ROOT / "tests" / "cuda").glob("test_*.py"))
        if not (name := path.stem.removeprefix("test_")).startswith(_NOT_ABOUT_THE_GPU)
    }
    families = [name for name in switches() if name in sources]
    stages += [stage for name in families for stage in _tests(name, 1)]
    stages.append(_stage("training resnet and gpt", ["compare.py", "all"], 200, trains=True))
    # The longest start first.
    others = sorted(set(sources) - set(families), key=lambda name: (name not in _PARTS, name))
    stages += [stage for name in others for stage in _tests(name, 1)]
    for name in (*others, *families):
        if "mark.mpi" in sources[name]:
            stages += _tests(name, 2)
    stages.append(_stage("demo, 2 ranks", ["demo.py"], 120, ranks=2, trains=True))
    return stages


def with_each_switch_off(stage: Stage, already_off: str) -> dict[str, Stage]:
    paths = [path for path in switches() if stage.ranks > 1 or path not in _BETWEEN_RANKS]
    return {
        path: Stage(
            f"{stage.name}, with {path} off",
            stage.command,
            stage.limit,
            stage.ranks,
            {**stage.variables, "DISTRT_CUDA_OFF": f"{already_off},{path}"},
            counts=False,
        )
        for path in ("all", *paths)
    }


def speed_table() -> Stage:
    """The benchmark stage. It has no limit of its own, and gets whatever time is left."""
    script = str(ROOT / "scripts" / "bench" / "speed_stats.py")
    return Stage("speed table", [sys.executable, script, "--device", "cuda", "--quick"], math.inf)
