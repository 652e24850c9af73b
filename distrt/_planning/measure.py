"""Measures the hardware of the job that runs this module, for `distrt doctor --devices`.

All ranks run the same probe at once, as in a training step, and the slowest rank's time counts. The
probes take turns, so that a burst of other work spoils few samples of each, and a probe's time is
its median. Each value is then the one with which `costs` gives that time.
"""

from __future__ import annotations

import datetime
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import psutil

import distrt as flow
from distrt import _transport as transport
from distrt._backends import backend_for
from distrt._backends.cpu.threads import cgroup_folders
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.world import world
from distrt._planning import costs
from distrt._planning.device_file import Measurement
from distrt._planning.devices import entry_name
from distrt.nn import functional

T = TypeVar("T")
#: A key of the entry, its value or None, and what it is.
Row = tuple[str, float | bool | None, str]


class Effort(NamedTuple):
    """The sizes of the probes, which must be large enough to reach the device's peak speeds."""

    #: The side of a square product.
    side: int
    #: The size of a large array. A few of them do not fit in the caches.
    nbytes: int
    #: Rounds of all probes go on for this long.
    seconds: float = 3


EFFORTS = {"cpu": Effort(side=768, nbytes=16 << 20), "cuda": Effort(side=6144, nbytes=256 << 20)}
_LEAST_ROUNDS = 5
#: The percentage of a host's cores that other programs may use without a warning.
_NOTABLE_LOAD = 25
#: The rows of a product whose time goes into reading its weight, and the size of an attention head.
_FEW = 64
_GROUPS = 4
#: The calls in one sample of a latency.
_CALLS = 8
#: About what one kernel of a model passes through the caches.
_KERNEL_BYTES = 1 << 20
_COMPARING = transport.CollectiveDescriptor("doctor: comparing the ranks' measurements")


class _Probe(NamedTuple):
    #: Does some work and returns the seconds that it took.
    run: Callable[[], float]
    flops: int = 0
    nbytes: int = 0


def measure(device: str, effort: Effort, nodes: Sequence[int]) -> Measurement:
    """Measure the "cpu" or "cuda" devices of all ranks. Rank r is on the node `nodes[r]`."""
    by_node = [[rank for rank, own in enumerate(nodes) if own == n] for n in sorted({*nodes})]
    per_node = max(map(len, by_node))
    # Each row of a mesh makes an all-reduce of its own, while the other rows do.
    meshes = {
        "inside_node": [ranks for ranks in by_node if len(ranks) == per_node],
        "between_nodes": [list(ranks) for ranks in zip(*by_node, strict=False)],
    }
    probes = _kernel_probes(device, effort)
    for link, mesh in meshes.items():
        if len(mesh[0]) > 1:
            probes[f"{link} small"] = _between_kernels(_all_reduce(device, mesh, 4))
            probes[f"{link} large"] = _all_reduce(device, mesh, effort.nbytes)
    flow.comm.barrier()
    # The ranks sleep meanwhile, so this is the load of other programs.
    load = max(_of_all_ranks(psutil.cpu_percent(interval=0.2)))
    seconds = _median_seconds(probes, effort.seconds)

    rows: list[Row] = [
        ("gpu", device == "cuda", "whether a planned script finds a GPU"),
        ("default", True, "plans use this device unless they name another"),
        ("gpus_per_node", per_node, "the ranks that shared a node"),
        ("memory_gib", min(_of_all_ranks(memory_bytes(device))) / 2**30, "of one rank"),
        ("efficiency", 1, "these speeds were reached, and are not peaks"),
        *_kernel_rows(probes, seconds),
    ]
    for link, mesh in meshes.items():
        rows += _link_rows(link, len(mesh[0]), probes, seconds)
    gpu = flow.cuda.get_device_name() if device == "cuda" else None
    notes = [
        f"Measured by `distrt doctor` on {datetime.date.today()}. Nodes: {len(by_node)}. Ranks: "
        f"{len(nodes)}. " + (f"GPU: {gpu}." if gpu else f"Threads each: {flow.get_num_threads()}.")
    ]
    if load > _NOTABLE_LOAD:
        notes.append(f"WARNING: other work took {load:.0f}% of a host's cores. Speeds may be low.")
    values = {key: (_rounded(value), meaning) for key, value, meaning in rows}
    return Measurement(entry_name(gpu) if gpu else "cpu", notes, values)


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _of_all_ranks(value: T) -> list[T]:
    return transport.current.gather_objects(transport.world_group(), _COMPARING, value)


def memory_bytes(device: str) -> float:
    """A GPU's memory, or this rank's share of what the host's control groups allow."""
    if device == "cuda":
        return flow.cuda.get_device_properties().total_memory
    names = "memory.max", "memory.limit_in_bytes"
    files = [folder / name for folder in cgroup_folders("memory") for name in names]
    limits = [file.read_text().strip() for file in files if file.exists()]
    host = min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])
    return host / world.local_size


def _median_seconds(probes: dict[str, _Probe], duration: float) -> dict[str, float]:
    def one_round() -> list[float]:
        times = []
        for probe in probes.values():
            flow.comm.barrier()
            times.append(probe.run())
        return [max(each) for each in zip(*_of_all_ranks(times), strict=True)]

    # The first round compiles kernels and opens connections.
    one_round()
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < duration:
        rounds.append(one_round())
    return dict(zip(probes, map(statistics.median, zip(*rounds, strict=True)), strict=True))


# The probes


def _timer(device: str, work: Callable[[], object]) -> Callable[[], float]:
    # On a GPU, later calls hide Python's time behind the earlier ones' kernels.
    calls, wait = 4 if device == "cuda" else 1, backend_for(flow.device(device)).synchronize

    def run() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    return run


def _kernel_probes(device: str, effort: Effort) -> dict[str, _Probe]:
    def ones(dtype: DType, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [flow.ones(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]

    def both_passes(op: Callable[..., Tensor], operands: list[Tensor], flops: int) -> _Probe:
        """Forward touches each tensor once, and backward twice."""
        grad = flow.ones_like(op(*operands))
        run = _timer(device, lambda: flow.autograd.grad(op(*operands), operands, grad))
        return _Probe(run, flops, 3 * sum(each._spec.nbytes for each in (*operands, grad)))

    def linear(dtype: DType, rows: int, inner: int, columns: int) -> _Probe:
        operands = ones(dtype, (rows, inner), (columns, inner))
        return both_passes(functional.linear, operands, 3 * 2 * rows * inner * columns)

    side, is_gpu = effort.side, device == "cuda"
    half = flow.float16 if is_gpu and not flow.cuda.is_bf16_supported(False) else flow.bfloat16
    usual = half if is_gpu else flow.float32
    heads, length, narrow = max(side // _FEW, 1), side // 4, side // 2
    ends = flow.arange(1, _GROUPS + 1, dtype=flow.int32, device=device) * (side // _GROUPS)
    probes = {
        "float32": linear(flow.float32, side, side, side),
        "float64": linear(flow.float64, narrow, narrow, narrow),
        "half": linear(half, side, side, side),
        "attention": both_passes(
            functools.partial(functional.scaled_dot_product_attention, is_causal=True),
            ones(usual, *[(1, heads, length, _FEW)] * 3),
            7 * heads * length**2 * _FEW,
        ),
        "grouped_mm": both_passes(
            functools.partial(functional.grouped_mm, offs=ends),
            ones(usual, (side, narrow), (_GROUPS, narrow, narrow)),
            3 * 2 * side * narrow**2,
        ),
        "memory": _adam(device, effort.nbytes),
        "dispatch": _between_kernels(linear(flow.float32, 2, 2, 2)),
    }
    if is_gpu:
        return probes | {"tf32": _with_tf32(probes["float32"])}
    return probes | {"few rows": linear(flow.float32, _FEW, side, effort.nbytes // (2 * side))}


def _adam(device: str, nbytes: int) -> _Probe:
    """A step reads the parameter, its gradient and two averages, and writes three of them."""
    parameter = flow.ones(nbytes // 4, device=device, requires_grad=True)
    parameter.grad = flow.ones_like(parameter)
    return _Probe(_timer(device, flow.optim.Adam([parameter]).step), nbytes=7 * nbytes)


def _with_tf32(probe: _Probe) -> _Probe:
    def run() -> float:
        flow.set_float32_matmul_precision("high")
        seconds = probe.run()
        flow.set_float32_matmul_precision("highest")
        return seconds

    return probe._replace(run=run)


def _between_kernels(probe: _Probe) -> _Probe:
    """`probe` as in a model, where each kernel pushes Python's code and data out of the caches."""
    filler = flow.ones(_KERNEL_BYTES // 4)

    def once() -> float:
        filler + filler
        return probe.run()

    return probe._replace(run=lambda: statistics.mean(once() for _ in range(_CALLS)))


def _all_reduce(device: str, mesh: list[list[int]], nbytes: int) -> _Probe:
    whole, partial = flow.sbp.broadcast, flow.sbp.partial_sum
    addends = flow.ones(nbytes // 4, placement=flow.placement(device, mesh), sbp=(whole, partial))
    # Addends that are zeros may have no memory of their own until they are copied.
    addends = addends.clone()
    return _Probe(_timer(device, lambda: addends.to_global(sbp=(whole, whole))), nbytes=nbytes)


# From times to values


def _kernel_rows(probes: dict[str, _Probe], seconds: dict[str, float]) -> Iterator[Row]:
    bandwidth = probes["memory"].nbytes / seconds["memory"]
    yield "memory_gb_per_s", bandwidth / 1e9, "a step of Adam on a large tensor"
    yield "dispatch_us", seconds["dispatch"] / 3 * 1e6, "one small op, with Python and autograd"

    per_byte = 0.0
    if few := probes.get("few rows"):
        # Both products take flops / speed + bytes * per_byte, which gives two equations.
        square = probes["float32"]
        share = few.flops / square.flops
        extra = seconds["few rows"] - share * seconds["float32"]
        per_byte = max(extra / (few.nbytes - share * square.nbytes), 1 / bandwidth)
        yield "packing_gb_per_s", 1e-9 / per_byte, "a product's reading of its operands"

    def tflops(name: str) -> float:
        # The bound keeps a noisy `per_byte` from giving an absurd speed.
        arithmetic = max(seconds[name] - probes[name].nbytes * per_byte, seconds[name] / 2)
        return probes[name].flops / arithmetic / 1e12

    for name in ("float32", "float64", "half", "tf32"):
        if name in probes:
            yield f"{name}_tflops", tflops(name), "a linear layer, forward and backward"
    usual = "half" if "tf32" in probes else "float32"
    for name in ("attention", "grouped_mm"):
        share = min(tflops(name) / tflops(usual), 1.0)
        yield f"{name}_efficiency", share, f"its speed as a share of {usual}_tflops"


def _link_rows(
    link: str, ranks: int, probes: dict[str, _Probe], seconds: dict[str, float]
) -> Iterator[Row]:
    speed = latency = None
    meaning = f"all-reduces among {ranks} ranks"
    if ranks == 1:
        meaning = "it takes two " + ("ranks on a node" if link == "inside_node" else "nodes")
    else:
        small, large = seconds[f"{link} small"], seconds[f"{link} large"]
        group, per_node = tuple(range(ranks)), ranks if link == "inside_node" else 1
        nbytes = probes[f"{link} large"].nbytes
        pattern = costs.pattern_of("all_reduce", group, 0, per_node, nbytes)
        speed = nbytes * getattr(pattern, link) / max(large - small, large / 2) / 1e9
        pattern = costs.pattern_of("all_reduce", group, 0, per_node, 4)
        latency = small / getattr(pattern, f"phases_{link}") * 1e6
    yield f"{link}_gb_per_s", speed, meaning
    yield f"{link}_latency_us", latency, meaning


def main(arguments: Sequence[str]) -> None:
    """Prints the measurement as a line of JSON. The argument "cpu" leaves the GPUs out."""
    has_gpus = "cpu" not in arguments and all(_of_all_ranks(flow.cuda.is_available()))
    device = "cuda" if has_gpus else "cpu"
    measured = measure(device, EFFORTS[device], transport.world_group().tree.nodes)
    if world.rank == 0:
        print(json.dumps(measured._asdict()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
